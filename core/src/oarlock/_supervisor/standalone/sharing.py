"""Lets a job's replicas share a process, and counts what it forks for one as that replica's own.

$OARLOCK_SUPERVISOR has the supervisor's pid, its PID namespace and a random word. Two abstract
sockets are named after that text. Each answers `+`, and only to the supervisor's own user.

    oarlock-start TEXT  takes four descriptors, for 0 to 3, and then a marshalled working directory,
                        umask, command and environment. It starts that outside the replica's tree,
                        with the caller's limits, niceness and CPUs. `release` ends it.
    oarlock-adopt TEXT  makes the caller's descendants the replica's, until the caller hangs up.
                        Its last words are their CPU seconds and peak memory.
"""

import _socket
import fcntl
import marshal
import os
import resource
import select
import sys

from . import processes
from .files import try_record
from .settings import apply_limits, apply_settings, own_limits

VARIABLE = "OARLOCK_SUPERVISOR"
_DESCRIPTORS = 4


class Sharing:
    """Make it before this process becomes a subreaper, or what it starts would be in the tree."""

    def __init__(self, marker: str, folder: str) -> None:
        self.address = f"{os.getpid()} {os.readlink('/proc/self/ns/pid')} {os.urandom(8).hex()}"
        self.seconds, self.peak = 0.0, 0
        self._folder = folder
        self._adopted: dict[int, int] = {}
        requests = _listen(f"start {self.address}")
        self._starter, theirs = _socket.socketpair()
        middle = os.fork()
        if not middle:
            try:
                if not os.fork():
                    _serve_starts(requests, theirs.fileno(), marker)
            finally:
                os._exit(0)
        try:
            os.waitpid(middle, 0)
        except ChildProcessError:
            pass  # SIGCHLD is ignored
        requests.close()
        theirs.close()
        self._adoptions = _listen(f"adopt {self.address}")

    def sources(self) -> "list[int]":
        return [self._adoptions.fileno(), *self._adopted]

    def serve(self, ready: "list[int]") -> None:
        before = dict(self._adopted)
        for fd in before.keys() & ready:
            words = _read(fd).split()
            if len(words) == 2:
                self.seconds += float(words[0])
                self.peak = max(self.peak, int(words[1]))
            os.close(fd)
            del self._adopted[fd]
        fd, pid = _accept(self._adoptions) if self._adoptions.fileno() in ready else (0, 0)
        if pid:
            self._adopted[fd] = pid
        if pid or self._adopted != before:
            processes.adopted[:] = self._adopted.values()
            births = (f"{one}:{processes.birth(one)}" for one in processes.adopted)
            try_record(f"{self._folder}/adopted", *births)
        if pid:
            _confirm(fd)

    def close(self) -> None:
        """Once it returns, nothing more is started."""
        self._adoptions.close()
        self._starter.shutdown(_socket.SHUT_WR)
        select.select([self._starter], [], [], 5)


def _listen(name: str) -> _socket.socket:
    listener = _socket.socket(_socket.AF_UNIX)
    listener.bind(f"\0oarlock-{name}")
    listener.listen(1024)
    return listener


def _accept(listener: _socket.socket) -> "tuple[int, int]":
    """The connection and the caller's pid, which is 0 for a stranger."""
    fd = listener._accept()[0]  # type: ignore[attr-defined]
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
    caller = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, user, _ = memoryview(caller).cast("I")
    if pid and user == os.geteuid():
        return connection.detach(), pid
    connection.close()
    return 0, 0


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, 1 << 16)
    except OSError:
        return b""


def _confirm(fd: int) -> None:
    try:
        os.write(fd, b"+")
    except OSError:
        pass


def _serve_starts(requests: _socket.socket, supervisor: int, marker: str) -> None:
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd < 3:
            os.dup2(null, fd)
        elif fd not in (requests.fileno(), supervisor, null):
            os.closerange(fd, fd + 1)
    while supervisor not in select.select([requests.fileno(), supervisor], [], [])[0]:
        fd, caller = _accept(requests)
        if not caller:
            continue
        started, done = os.pipe()
        if not os.fork():
            _become_shared(fd, caller, done, marker)
        os.close(fd)
        os.close(done)
        os.read(started, 1)  # until its exec, it lacks the marker by which it is found
        os.close(started)


def _limits_of(pid: int) -> "dict[str, list[int]]":
    """A Python that was built on an old system lacks `prlimit`. The rows go by their numbers."""
    rows = [row[26:].split()[:2] for row in processes.read_proc(f"{pid}/limits").splitlines()[1:]]
    pairs = [[int(n) if n.isdigit() else resource.RLIM_INFINITY for n in row] for row in rows]
    numbers = {name: getattr(resource, f"RLIMIT_{name}") for name in own_limits()}
    return {name: pairs[number] for name, number in numbers.items() if number < len(pairs)}


def _become_shared(fd: int, caller: int, done: int, marker: str) -> None:
    try:
        os.setsid()
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
        rights = connection.recvmsg(1, _socket.CMSG_SPACE(4 * _DESCRIPTORS))[1][0][2]
        cwd, umask, command, env = marshal.loads(b"".join(iter(lambda: _read(fd), b"")))
        _confirm(fd)
        given = [*memoryview(rights).cast("i")]
        moved = [fcntl.fcntl(one, fcntl.F_DUPFD_CLOEXEC, _DESCRIPTORS) for one in (*given, done)]
        for one in given:
            os.close(one)
        for number in range(_DESCRIPTORS):
            os.dup2(moved[number], number)
        if sys.platform == "linux":
            niceness = os.getpriority(os.PRIO_PROCESS, caller)
            apply_settings(umask, niceness, *os.sched_getaffinity(caller))
            apply_limits(_limits_of(caller))
        os.chdir(cwd)
        os.execve(command[0], command, {processes.MARKER.encode(): marker.encode(), **env})
    except Exception as error:
        os.write(2, os.fsencode(f"oarlock: cannot start the job's shared process: {error}\n"))
    finally:
        os._exit(127)
