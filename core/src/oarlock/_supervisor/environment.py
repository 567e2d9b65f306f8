"""What a local job keeps of the shell that submits it."""

import contextlib
import json
import os
import threading
import zlib
from collections.abc import Mapping
from typing import Any

from oarlock._contracts.python_startup import STARTUP_DIR
from oarlock._supervisor.standalone.settings import own_limits

_SETTINGS = "OARLOCK_PROCESS_SETTINGS"
_LIMITS = "OARLOCK_PROCESS_LIMITS"
# In a replica: for each variable that Oarlock set, a checksum of it and what it had been.
_REPLACED = "OARLOCK_REPLACED"
# The umask is read by changing it, so a second thread could read, and restore, the wrong one.
_READING_UMASK = threading.Lock()


def capture() -> dict[str, str]:
    """With this process's umask, niceness, CPUs and limits."""
    with _READING_UMASK:
        umask = os.umask(0o077)
        os.umask(umask)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    settings = " ".join(map(str, [umask, os.nice(0), *cpus]))
    return {**submitting_shell(), _SETTINGS: settings, _LIMITS: json.dumps(own_limits())}


def split_settings(captured: Mapping[str, str]) -> dict[str, Any]:
    """As the keys of a supervisor's plan."""
    env = dict(captured)
    settings = [int(word) for word in env.pop(_SETTINGS, "").split()]
    return {"settings": settings, "limits": json.loads(env.pop(_LIMITS, "{}")), "env": env}


def submitting_shell() -> dict[str, str]:
    """This process's variables. In a replica, without what Oarlock gave it, such as its GPUs."""
    env = dict(os.environ)
    if STARTUP_DIR in env and "PYTHONPATH" in env:
        given = env.pop("PYTHONPATH").split(os.pathsep)
        if paths := [path for path in given if path != env[STARTUP_DIR]]:
            env["PYTHONPATH"] = os.pathsep.join(paths)
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # anyone can set a variable
        for name, (checksum, before) in json.loads(env.pop(_REPLACED, "{}")).items():
            if _checksum(env.get(name)) == checksum:  # else the replica's own script chose it
                env.pop(name, None)
                env |= {} if before is None else {name: before}
    return env


def replaced(shell: Mapping[str, str], given: Mapping[str, str | None]) -> dict[str, str]:
    """The variable from which `submitting_shell` can undo what was `given`, or unset."""
    before = {name: (_checksum(value), shell.get(name)) for name, value in given.items()}
    return {_REPLACED: json.dumps(before, separators=(",", ":"))}


def _checksum(value: str | None) -> int | None:
    return None if value is None else zlib.crc32(os.fsencode(value))
