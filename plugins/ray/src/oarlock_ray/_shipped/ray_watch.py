"""A driver on the head. It says when the command may start, and ends if Ray gives a node up."""

import importlib
import json
import os
import socket
import sys
import time
from typing import Any

# What a runtime environment changes for a process, beside its `env_vars`.
ACTIVATED = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")
# Beyond the grace period. A node that knows it has failed says why, and the job is then stopped.
PATIENCE_SECONDS = 5


class Environment:
    """An actor that keeps the runtime environment installed on the head."""

    def describe(self) -> "dict[str, Any]":
        """As `ray job submit` would start the command."""
        context = importlib.import_module("ray").get_runtime_context()
        runtime_env = dict(context.runtime_env)
        names = [*ACTIVATED, *runtime_env.get("env_vars", ())]
        env = {name: os.environ[name] for name in names if name in os.environ}
        env["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(
            {"runtime_env": runtime_env, "metadata": {}}
        )
        return {"cwd": os.getcwd(), "env": {**env, "PWD": os.getcwd()}}


def await_raylet(port: int) -> None:
    """With no limit, since this process is ended if `ray start` fails."""
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port), 5).close()
        except OSError:
            time.sleep(0.1)


def absent(ray: Any, sizes: "dict[str, int]") -> str:
    alive = {node["NodeName"] for node in ray.nodes() if node["Alive"]}
    names = (f"{role}-{index}" for role, size in sizes.items() for index in range(size))
    missing = [name for name in names if name not in alive]
    return ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if missing[5:] else "")


def main() -> None:
    with open(os.path.join(os.path.dirname(__file__), "settings.json"), encoding="utf-8") as file:
        settings = json.load(file)
    ray, sizes = importlib.import_module("ray"), settings["sizes"]
    await_raylet(settings["head_raylet_port"])
    deadline = time.monotonic() + settings["join_timeout"]
    place = {"cwd": ".", "env": {}}
    try:
        ray.init(runtime_env=settings["runtime_env"] or None, log_to_driver=False)
        if settings["runtime_env"]:
            strategies = importlib.import_module("ray.util.scheduling_strategies")
            head = ray.get_runtime_context().get_node_id()
            here = strategies.NodeAffinitySchedulingStrategy(head, soft=False)
            actor = ray.remote(num_cpus=0, scheduling_strategy=here)(Environment).remote()
            place = ray.get(actor.describe.remote())
    except (ValueError, TypeError, ray.exceptions.RuntimeEnvSetupError) as error:
        why = " ".join(str(error).split())
        sys.exit(f"{error}\noarlock: ray: cannot set up options.ray.runtime_env: {why[-400:]}")
    while absent(ray, sizes):
        if time.monotonic() > deadline:
            sys.exit(f"oarlock: ray: {absent(ray, sizes)} did not join within join_timeout")
        time.sleep(0.1)
    ready = os.path.join(os.environ["RAY_TMPDIR"], "ready")
    with open(f"{ready}.partial", "w", encoding="utf-8") as file:
        json.dump(place, file)
    os.rename(f"{ready}.partial", ready)
    while not absent(ray, sizes):
        time.sleep(1)
    lost = absent(ray, sizes)
    time.sleep(settings["grace_period"] + PATIENCE_SECONDS)
    sys.exit(f"oarlock: ray: {lost} stopped answering, and Ray has given it up")


if __name__ == "__main__":
    main()
