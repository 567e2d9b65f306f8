"""Looks after one forked rank's tree, for the stub and for the replica's supervisor."""

import _socket
import ctypes
import os
import resource
import select
from typing import Any, NoReturn

from oarlock_inspect._preload.messages import connect, receive, receive_request, tell
from oarlock_inspect._preload.rank import show_in_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

libc = ctypes.CDLL(None)
SET_PDEATHSIG, SET_CHILD_SUBREAPER = 1, 36
EVERY_SIGNAL = set(range(1, signal.NSIG)) - {signal.SIGKILL, signal.SIGSTOP, 32, 33}


def fork_rank(
    stub: _socket.socket, spare: int, import_seconds: float
) -> "tuple[dict[str, Any], list[int]]":
    """In a new child of the parent. Returns only in the rank, with its request and descriptors."""
    try:
        os.setsid()
        libc.prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, EVERY_SIGNAL)
        request, fds = receive_request(stub)
        show_in_proc(request, spare)
        supervisor = connect(f"adopt {request['supervisor']}") if request["supervisor"] else None
        if request["supervisor"] and not (supervisor and receive(supervisor)):
            os._exit(0)
        tell(stub, b"+")
        if not receive(stub, 1):
            os._exit(0)
        reaper, rank = os.getpid(), os.fork()
        if not rank:
            libc.prctl(SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            if os.getppid() != reaper:
                os._exit(0)
            for connection in filter(None, (stub, supervisor)):
                connection.close()
            return request, fds
        for fd in fds:
            os.close(fd)
        Reaper(rank, stub, supervisor, import_seconds).run()
    except BaseException:
        os._exit(1)


class Reaper:
    def __init__(
        self, rank: int, stub: _socket.socket, supervisor: "_socket.socket | None", seconds: float
    ) -> None:
        self._rank, self._stub, self._supervisor, self._seconds = rank, stub, supervisor, seconds
        self._status: int | None = None
        self._wakeups = wake_on_children()

    def run(self) -> NoReturn:
        abandoned = False
        while self._reap() and self._status is None and not abandoned:
            if self._wait(self._stub):
                numbers = receive(self._stub)
                abandoned = not numbers
                for number in numbers:
                    os.kill(self._rank, number)
        if not abandoned and self._reap():
            # What the rank leaves is the replica's, and is stopped in the usual way at its end.
            self._tell_stub()
            if not self._supervisor:
                os._exit(0)
            while self._reap() and not self._wait(self._supervisor):
                pass
        while self._reap():  # their children become ours, and are next
            kill_children(spare=set())
            select.select([], [], [], 0.005)
        if self._supervisor:  # first, so that the replica is gone as soon as its command is
            used = resource.getrusage(resource.RUSAGE_CHILDREN)
            seconds = self._seconds + used.ru_utime + used.ru_stime
            tell(self._supervisor, f"{seconds} {used.ru_maxrss * 1024}".encode())
        self._tell_stub()
        os._exit(0)

    def _tell_stub(self) -> None:
        tell(self._stub, str(self._status).encode())
        self._stub.close()

    def _wait(self, connection: _socket.socket) -> bool:
        return wait_for(connection, self._wakeups, None)

    def _reap(self) -> bool:
        """Collect the dead. True while any of the tree remains."""
        try:
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == self._rank and self._status is None:
                    self._status = status
        except ChildProcessError:
            return False
        return True


def wake_on_children() -> "tuple[int, int]":
    """A pipe that gets a byte when a child ends."""
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(ends[1])
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return ends


def wait_for(
    connection: _socket.socket, wakeups: "tuple[int, int]", seconds: "float | None"
) -> bool:
    """Whether it can be read. A child's end cuts the wait short."""
    poll = select.poll()
    for fd in (connection.fileno(), wakeups[0]):
        poll.register(fd, select.POLLIN)
    ready = dict(poll.poll(None if seconds is None else min(seconds, 86400) * 1000))
    if wakeups[0] in ready:
        os.read(wakeups[0], 4096)
    return connection.fileno() in ready


def children() -> "set[int]":
    found, own = set(), str(os.getpid()).encode()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                if file.readall().rpartition(b")")[2].split()[1:2] == [own]:
                    found.add(int(pid))
        except OSError:
            pass
    return found


def kill_children(spare: "set[int]") -> None:
    for pid in children() - spare:
        try:
            os.kill(pid, signal.SIGKILL)
        except OSError:
            pass
