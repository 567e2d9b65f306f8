"""What the shipped scripts are told about their replica."""

import functools
import json
import math
import re
from pathlib import Path

from oarlock import InputError, JobSpec, Replica
from oarlock_ray._options import RayOptions, RayRoleOptions
from oarlock_ray._roles import NODE_PORTS, head_role

# These keep the cluster private, or would clash with another job's on the same machine.
_OWN_PARAMS = re.compile(
    r"head|block|address|node-ip-address|node-name|temp-dir|dashboard-host|disable-usage-stats"
    r"|(.*-)?port(s|-list)?|ray-debugger-external|autoscaling-config|redis-.*"
)
_HEAD_PARAMS = ("include-dashboard", "system-config")
# They take true or false as a value. For other flags, true means present.
_BOOLEAN_VALUES = ("include-dashboard", "include-log-monitor", "log-color")
# Inherited from a shell, these would lead to another cluster or change a node's resources.
_OTHER_CLUSTER = (
    *("RAY_API_SERVER_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR"),
    "RAY_OVERRIDE_RESOURCES",
)
_PYTHON = re.compile(r"([\w./+-]*/)?python[0-9.]*")


def files(replica: Replica) -> dict[str, str]:
    job, spec = replica.job, replica.job.spec
    options, head = RayOptions.of(spec), head_role(spec)
    is_head = (replica.role, replica.index) == (head, 0)
    written = {*spec.env, *replica.spec.env}
    settings = {
        "name": replica.name,
        "is_head": is_head,
        "sizes": dict(job.sizes),
        "head_raylet_port": replica.peers[head][0].ports["raylet"],
        "params": _params(replica, is_head=is_head),
        "runtime_env": options.runtime_env if is_head else {},
        "join_timeout": options.join_timeout,
        "grace_period": spec.grace_period,
        "unset": [name for name in _OTHER_CLUSTER if name not in written],
        "keep_threads": "OMP_NUM_THREADS" in {*written, *job.shell_env},
    }
    return {**_scripts(), "settings.json": json.dumps(settings)}


def _first_word(spec: JobSpec) -> str:
    command = spec.roles[head_role(spec)].command or ""
    return next(iter(command.split() if isinstance(command, str) else command), "")


def check_python(spec: JobSpec) -> None:
    first = _first_word(spec)
    relative = _PYTHON.fullmatch(first) and "/" in first and not first.startswith("/")
    if relative and RayOptions.of(spec).runtime_env.get("working_dir"):
        message = f"the command starts in Ray's copy of it, which has no {first}"
        fix = "give that Python's full path, or put its folder on the PATH"
        raise InputError(f"{message}; {fix}", field="options.ray.runtime_env.working_dir")


def python(spec: JobSpec) -> str:
    """Ray refuses a driver whose Python is not the cluster's, so that is the command's if known."""
    first = _first_word(spec)
    return RayOptions.of(spec).python or (first if _PYTHON.fullmatch(first) else "python3")


def ignored_params(spec: JobSpec) -> list[str]:
    """A warning for each."""
    head, warnings = head_role(spec), []
    for name, role in spec.roles.items():
        for key in RayRoleOptions.of(role).start_params:
            where = f"roles.{name}.options.ray.start_params.{key}"
            if _OWN_PARAMS.fullmatch(key):
                warnings.append(f"{where}: is ignored, as Oarlock sets up that part of the cluster")
            elif key in _HEAD_PARAMS and name != head:
                warnings.append(f"{where}: is ignored, as only the head takes it")
    return warnings


def _params(replica: Replica, *, is_head: bool) -> dict[str, str | None]:
    """Flags of `ray start`. One that takes no value has None."""
    resources, ports = replica.spec.resources, replica.ports
    params: dict[str, str | None] = {}
    if resources.cpu:
        params["num-cpus"] = str(math.ceil(resources.cpu))
    if memory := resources.get("memory"):
        params["memory"] = str(int(memory))
    if resources.gpu or "CUDA_VISIBLE_DEVICES" not in {**replica.job.spec.env, **replica.spec.env}:
        params["num-gpus"] = str(resources.gpu)
    for key, value in RayRoleOptions.of(replica.spec).start_params.items():
        if _OWN_PARAMS.fullmatch(key) or (key in _HEAD_PARAMS and not is_head):
            continue
        if key in _BOOLEAN_VALUES or value.lower() not in ("true", "false"):
            params[key] = value
        elif value.lower() == "true":
            params[key] = None
    params |= {flag: str(ports[name]) for name, flag in NODE_PORTS.items()}
    # Ray's default is a fixed range; with 0 the system chooses free ports.
    params |= {"min-worker-port": "0", "max-worker-port": "0"}
    params |= {"node-name": replica.name, "block": None}
    if is_head:
        params |= {
            "head": None,
            "port": str(ports["gcs"]),
            "dashboard-port": str(ports["dashboard"]),
        }
    return params


@functools.cache
def _scripts() -> dict[str, str]:
    paths = sorted(Path(__file__).with_name("_shipped").glob("ray_*.py"))
    return {path.name: path.read_text("utf-8") for path in paths}
