"""The ranks and all that they start, and the order in which those are asked to stop."""

import os
import time

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
SIGKILL, SIGTERM = 9, 15
_QUIT_BIT = 1 << 2
_DRAIN_SECONDS = 1.0
_TRAP_SECONDS = 3.0
_SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "ash", "busybox")


class Tree:
    """Each process gets TERM once, when its parent has ended, as under a replica's supervisor.

    A rank that saves on TERM needs its helpers, such as a DataLoader's workers, until it is done.
    On Linux, orphans become our children. Elsewhere only the ranks' process groups are known.
    """

    def __init__(self) -> None:
        self._signalled: set[int] = set()
        self._shells: dict[int, float] = {}  # with when their traps have had their turn
        self._spared: dict[int, float] = {}
        self._detached: set[int] | None = None
        try:
            import ctypes

            self._prctl = ctypes.CDLL(None).prctl
            self.adopts: bool = self._prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        except (ImportError, AttributeError):
            self.adopts = False

    def bind_rank(self) -> None:
        """In a rank: die with the launcher, which a runtime may kill without the ranks."""
        if self.adopts:
            self._prctl(_PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0)

    def terminate(self, running: "list[int]", ended: "list[int]") -> None:
        """Call it again whenever a process may have ended."""
        if not self.adopts:
            for pid in [*running, *(-pid for pid in ended)]:
                self._terminate(pid)
            return
        children = _children()
        roots = children.get(os.getpid(), [])
        if self._detached is None:  # a rank may need its daemon to save, so those come last
            self._detached = set(roots) - set(running)
        self._visit([pid for pid in roots if pid not in self._detached] or roots, children)
        # What a script put in the background is left to its trap, unless the script stays.
        for shell, until in [*self._shells.items()]:
            left = children.get(shell, [])
            if time.monotonic() >= until and self._signalled.isdisjoint(left):
                del self._shells[shell]
                self._visit([child for child in left if _in_background(child)], children)

    def kill(self, ranks: "list[int]") -> None:
        found = _children().get(os.getpid(), []) if self.adopts else [-pid for pid in ranks]
        for pid in found:  # their children become ours, and are next
            send(pid, SIGKILL)

    def _visit(self, siblings: "list[int]", children: "dict[int, list[int]]") -> None:
        outputs = {_link(pid, "fd/1") for pid in siblings}
        for pid in siblings:
            # The `tee` of a pipeline ends with its input, and must pass on the last lines.
            source = _link(pid, "fd/0")
            if source.startswith("pipe:") and source in outputs:
                self._spared[pid] = time.monotonic() + _DRAIN_SECONDS
            if pid in self._signalled or time.monotonic() < self._spared.get(pid, 0):
                continue
            # A shell runs its trap only once the command in its foreground has ended.
            foreground = []
            if _is_shell(pid):
                self._shells[pid] = time.monotonic() + _TRAP_SECONDS
                foreground = [c for c in children.get(pid, []) if not _in_background(c)]
            self._terminate(pid)
            self._visit(foreground, children)

    def _terminate(self, pid: int) -> None:
        if pid not in self._signalled:
            self._signalled.add(pid)
            send(pid, SIGTERM)


def send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _children() -> "dict[int, list[int]]":
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        for parent in _read(pid, "stat").rpartition(b")")[2].split()[1:2]:
            children.setdefault(int(parent), []).append(pid)
    return children


def _is_shell(pid: int) -> bool:
    return os.path.basename(_link(pid, "exe")) in _SHELLS


def _in_background(pid: int) -> bool:
    """A script's `&` makes a command ignore QUIT."""
    masks = _read(pid, "status").partition(b"SigIgn:")[2].split()[:1]
    return any(int(mask, 16) & _QUIT_BIT for mask in masks)


def _link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""
