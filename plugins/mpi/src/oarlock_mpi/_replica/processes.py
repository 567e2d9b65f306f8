"""Asks a command to stop, as Oarlock would if it had started it."""

import contextlib
import os
import signal

SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "ash", "busybox")


def terminate(pid: int) -> None:
    """Its helpers are spared while it saves. A shell waits for its children, so they are told."""
    children: list[str] = []
    with contextlib.suppress(OSError):
        if os.path.basename(os.readlink(f"/proc/{pid}/exe")) in SHELLS:
            children = [name for name in os.listdir("/proc") if _parent(name) == pid]
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGTERM)
    for child in children:
        if not _reads_a_sibling(child, children):  # the tee of a pipeline ends by itself
            terminate(int(child))


def _parent(name: str) -> int:
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[1]) if name.isdigit() else 0
    return 0


def _reads_a_sibling(pid: str, siblings: "list[str]") -> bool:
    with contextlib.suppress(OSError):
        source = os.readlink(f"/proc/{pid}/fd/0")
        outputs = (os.readlink(f"/proc/{other}/fd/1") for other in siblings)
        return source.startswith("pipe:") and source in outputs
    return False
