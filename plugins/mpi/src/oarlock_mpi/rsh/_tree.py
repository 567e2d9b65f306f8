"""Ends what a command has started."""

import contextlib
import os
import signal


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, number)


def kill_tree(leader: int) -> None:
    """Its session and all their descendants. Without Linux's /proc, only its process group."""
    found: set[int] = set()
    while True:
        new = _family(leader, found) - found
        if not new:
            break
        found |= new
        _signal_each(new, signal.SIGSTOP)  # so that none forks, or orphans its children, unseen
    signal_group(leader, signal.SIGKILL)
    _signal_each(found, signal.SIGKILL)


def _signal_each(pids: "set[int]", number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _family(session: int, parents: "set[int]") -> "set[int]":
    members = set()
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if int(fields[3]) == session or int(fields[1]) in parents:
                members.add(int(name))
    return members


def shell_status(code: int) -> int:
    """As a shell reports a `returncode`."""
    return 128 - code if code < 0 else code
