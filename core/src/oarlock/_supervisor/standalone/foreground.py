"""Runs one replica from a JSON plan. `ReplicaSupervisor.archive` is its reference."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from typing import Any

from .files import write_files
from .forking import lock_and_claim
from .processes import subreaper_switch
from .supervising import Supervisor

_NO_VERDICT = 125


def main() -> None:
    if sys.argv[1:2] == ["--enter"]:
        from . import entering

        return entering.main(sys.argv[2])
    if sys.argv[1:2] == ["--script"]:
        return _run_script(sys.argv[2], float(sys.argv[3]))
    try:
        code = _run(*_read_plan())
    except Exception as error:  # a traceback's status of 1 would pass for the command's
        why = error if isinstance(error, (OSError, ValueError)) else repr(error)
        os.write(2, f"oarlock: cannot run the replica: {why}\n".encode("utf-8", "surrogateescape"))
        code = _NO_VERDICT
    sys.exit(code)


def _run_script(folder: str, timeout: float) -> None:
    from .running import NotRunningError, RunningReplica

    try:
        printed = RunningReplica(folder).run_script(os.fsdecode(sys.stdin.buffer.read()), timeout)
    except NotRunningError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(printed.encode())


def _read_plan() -> "tuple[dict[str, Any], dict[str, str]]":
    if len(sys.argv) != 3:
        raise ValueError("give two JSON files: its plan, and the values of its placeholders")
    plan, values = map(_read_json, sys.argv[1:])
    if not (isinstance(plan, dict) and "command" in plan):
        raise ValueError(f"{sys.argv[1]} is not a plan")
    if not plan["command"]:
        raise ValueError("its plan has no command")
    if not (isinstance(values, dict) and all(isinstance(text, str) for text in values.values())):
        raise ValueError(f"{sys.argv[2]} must be an object with a text for each placeholder")
    return plan, values


def _read_json(path: str) -> Any:
    with open(path, encoding="utf-8") as file:
        try:
            return json.load(file)
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from None


def _each_text(value: Any, change: "Callable[[str], str]") -> Any:
    if isinstance(value, dict):
        return {change(key): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _filled(plan: "dict[str, Any]", values: "dict[str, str]") -> Any:
    pattern = re.compile(re.escape(str(plan["job"])) + r"\.([\w-]+)\.invalid")

    def fill(text: str) -> str:
        try:
            return pattern.sub(lambda match: values[match.group(1)], text)
        except KeyError as name:
            raise ValueError(f"no value was given for the placeholder {name}") from None

    values["files"] = fill(plan["folder"]) + "/files"
    return _each_text(plan, fill)


def _for_the_system(text: str) -> str:
    """Without a locale, Python 3.6 takes paths, arguments and variables to be ASCII."""
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def _run(plan: "dict[str, Any]", values: "dict[str, str]") -> int:
    plan = _filled(plan, values)
    for key in ("folder", "cwd", "command", "env", "default_env"):
        plan[key] = _each_text(plan[key], _for_the_system)
    folder, env = plan["folder"], plan["env"]
    held = lock_and_claim(folder, None)
    if not held:
        raise ValueError(f"the one in {folder} has been started before")
    inherited = {**plan["default_env"], **os.environ, "PWD": plan["cwd"]}
    if plan["sitecustomize"]:
        startup = f"{folder}/python"
        write_files(startup, {"sitecustomize.py": plan["sitecustomize"]})
        paths = [startup, {**inherited, **env}.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        env.update(OARLOCK_STARTUP_DIR=startup, OARLOCK_REPORT_FILE=f"{folder}/report")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    supervisor = Supervisor({**plan, "env": inherited, "settings": [], "events": ""}, plan, held)
    subreaper_switch()(1)
    try:
        status, cause = supervisor.run()
    finally:
        shutil.rmtree(f"{folder}/files", ignore_errors=True)
        supervisor.close()
    if status is None or (not status and cause != "self"):
        return _NO_VERDICT
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
