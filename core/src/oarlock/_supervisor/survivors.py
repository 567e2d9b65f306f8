"""Ends the processes of replicas whose supervisor was lost, and those that replicas shared.

A controller of the first release may import this beside its own modules, and pass its own replicas.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import psutil

from oarlock._supervisor.standalone import processes

if TYPE_CHECKING:
    from oarlock._supervisor.replica import LocalReplica

# psutil derives start times from the boot time, which it knows only to the second.
_START_TOLERANCE = 2.0


def end_survivors(replicas: Sequence[LocalReplica], home: str = "") -> None:
    """Kill what is left of them. Each is recorded as gone only when a search finds nothing."""
    markers = {replica.marker for replica in replicas}
    sessions = {start[0] for replica in replicas if (start := replica.started()) and _runs(*start)}
    if end_marked(markers, sessions, home):
        for replica in replicas:
            replica.record_gone()


def end_marked(markers: Collection[str], sessions: Collection[int] = (), home: str = "") -> bool:
    """Kill them and their descendants. True once a search finds nothing.

    Those of another `home` are spared, as a restored backup has the same markers as its original.
    """
    for _ in range(3):
        survivors = _find(markers, sessions, home)
        if not survivors:
            return True
        for process in survivors:
            with contextlib.suppress(psutil.Error):
                process.kill()
        # Not psutil's wait, as a zombie is gone enough, and some inits are slow to collect them.
        deadline = time.monotonic() + 0.1
        while any(map(_lives, survivors)) and time.monotonic() < deadline:
            time.sleep(0.002)
    return False


def _lives(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _find(markers: Collection[str], sessions: Collection[int], home: str) -> list[psutil.Process]:
    found = set()
    children: dict[int, list[psutil.Process]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE or pid == os.getpid():
                continue
            children.setdefault(process.ppid(), []).append(process)
            if os.getsid(pid) in sessions or _is_marked(process.environ(), markers, home):
                found.add(process)
    tree = list(found)
    for process in tree:
        tree.extend(children.pop(process.pid, ()))
    return tree


def _is_marked(env: Mapping[str, str], markers: Collection[str], home: str) -> bool:
    return env.get(processes.MARKER) in markers and home in (
        "",
        env.get(processes.HOME_MARKER, home),
    )


def _runs(pid: int, started_at: float, birth: str) -> bool:
    """Whether `pid` is still the process that started then, and not a stranger."""
    if birth:
        return processes.birth(pid) == birth
    try:
        return abs(psutil.Process(pid).create_time() - started_at) < _START_TOLERANCE
    except psutil.Error:
        return False
