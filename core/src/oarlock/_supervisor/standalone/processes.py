"""A replica's process tree, and the order in which it is asked to stop."""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
else:
    import _signal as signal  # `signal` imports enum, which takes longer than all the rest

MARKER = "OARLOCK_REPLICA_ID"  # finds a replica's processes once its supervisor is lost
HOME_MARKER = "OARLOCK_HOME_ID"
_PR_SET_CHILD_SUBREAPER = 36
_DRAIN_SECONDS = 1.0
_TRAP_SECONDS = 3.0
_SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "ash", "busybox")

# In a supervisor: the pid and birth of each outsider whose descendants are the replica's.
adopted: "list[tuple[int, str]]" = []


class Termination:
    """Gives each process TERM once, and only when the one that started it has ended.

    A rank that saves on TERM needs its helpers, such as a DataLoader's workers, until it is done.
    Helpers that left the tree before the stop began come last. What a script put in the
    background is left to its trap at first, but gets TERM a little later if the script stays.
    """

    def __init__(self, command: int, grace_period: float) -> None:
        self._shells: set[int] = set()
        self._background_at = time.monotonic() + min(_TRAP_SECONDS, grace_period / 2)
        self._command = command
        self._signalled: set[int] = set()
        self._spared: dict[int, float] = {}
        self._detached = set(_children_lookup()(os.getpid())) - {command}
        signal_tree(command, signal.SIGCONT)

    def advance(self, *, command_ended: bool) -> None:
        """Call it whenever a process may have ended."""
        if sys.platform != "linux":  # orphans are not our children, and only the group is known
            self._terminate(-self._command if command_ended else self._command)
            return
        children = _children_lookup()
        # An adopted tree is stopped through its stand-in here, so only what is left needs TERM.
        roots = children(os.getpid()) or [pid for root in _outsiders() for pid in children(root)]
        self._visit([pid for pid in roots if pid not in self._detached] or roots, children)
        if time.monotonic() >= self._background_at:
            for shell in [*self._shells]:
                left = children(shell)
                if self._signalled.isdisjoint(left):
                    self._shells.remove(shell)
                    self._visit([child for child in left if _in_background(child)], children)

    def _visit(self, siblings: "list[int]", children: "Callable[[int], list[int]]") -> None:
        outputs = (_link(f"{pid}/fd/1") for pid in siblings)
        pipes = {link for link in outputs if link.startswith("pipe:")}
        for pid in siblings:
            # The `tee` of a pipeline ends with its input, and must pass on the last words.
            if _link(f"{pid}/fd/0") in pipes:
                self._spared[pid] = time.monotonic() + _DRAIN_SECONDS
            if pid in self._signalled or time.monotonic() < self._spared.get(pid, 0):
                continue
            # A shell runs its trap only once the command in its foreground has ended.
            shell = is_shell(pid)
            foreground = [child for child in children(pid) if shell and not _in_background(child)]
            self._shells |= {pid} if shell else set()
            self._terminate(pid)
            self._visit(foreground, children)

    def _terminate(self, pid: int) -> None:
        if pid not in self._signalled:
            self._signalled.add(pid)
            send_signal(pid, signal.SIGTERM)


def signal_tree(command: int, number: int) -> None:
    for pid in descendants() if sys.platform == "linux" else [-command]:
        send_signal(pid, number)


def _link(name: str) -> str:
    try:
        return os.readlink(f"/proc/{name}")
    except OSError:
        return ""


def _in_background(pid: int) -> bool:
    """A script's `&` makes a command ignore QUIT."""
    return in_signal_set(pid, b"SigIgn", signal.SIGQUIT)


def is_shell(pid: int) -> bool:
    return os.path.basename(_link(f"{pid}/exe")) in _SHELLS


def in_signal_set(pid: int, name: bytes, number: int) -> bool:
    mask = read_proc(f"{pid}/status").partition(name + b":")[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def stat(pid: int) -> "list[bytes]":
    """The fields after its name: its state, its parent and so on. Empty if it has gone."""
    return read_proc(f"{pid}/stat").rpartition(b")")[2].split()


def read_proc(name: str) -> bytes:
    try:
        with open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def boot_id() -> str:
    """Empty except on Linux."""
    return read_proc("sys/kernel/random/boot_id").decode().strip()


def birth(pid: int) -> str:
    """On Linux, tells a process from all others with its pid, however the clock is set."""
    fields = stat(pid)
    return f"{boot_id()}/{int(fields[19])}" if len(fields) > 19 else ""


def send_signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def descendants(*roots: int) -> "list[int]":
    """Of those processes, or else the replica's. Parents come before their children."""
    roots, children = roots or (os.getpid(), *_outsiders()), _children_lookup()
    tree: dict[int, None] = {}
    # Twice, because a parent that exits meanwhile hands its children to us.
    for _ in range(2):
        found = [pid for root in roots for pid in children(root)]
        for pid in found:
            found += children(pid)
        tree.update(dict.fromkeys(found))
    return [*tree]


def _outsiders() -> "list[int]":
    return [pid for pid, born in adopted if birth(pid) == born]


def _children_lookup() -> "Callable[[int], list[int]]":
    # Scanning every process makes stopping a thousand replicas quadratic.
    return _children if lists_children() else _scan()


def lists_children() -> bool:
    own = os.getpid()
    return os.path.exists(f"/proc/{own}/task/{own}/children")


def _children(pid: int) -> "list[int]":
    found: list[int] = []
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return found
    for thread in threads:
        found += map(int, read_proc(f"{pid}/task/{thread}/children").split())
    return found


def _scan() -> "Callable[[int], list[int]]":
    """As `_children`, for a kernel that does not list them."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        fields = read_proc(f"{name}/stat").rpartition(b")")[2].split(None, 2)
        if fields:
            children.setdefault(int(fields[1]), []).append(int(name))
    return lambda pid: children.pop(pid, [])


def subreaper_switch() -> "Callable[[int], object]":
    """On Linux, makes orphans of the tree our children, even those that left the session."""
    if sys.platform != "linux":
        return lambda _on: None
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    return lambda on: prctl(_PR_SET_CHILD_SUBREAPER, on, 0, 0, 0)
