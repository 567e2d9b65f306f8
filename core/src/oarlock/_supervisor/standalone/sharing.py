"""Lets a job's replicas share a process, and counts what it forks for one as that replica's own.

$OARLOCK_SUPERVISOR has the supervisor's pid, its PID namespace and a random word. Two abstract
sockets are named after that text. Each answers `+`, and only to the job's own user.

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
from .account import become
from .cgroups import Cgroup
from .files import try_record
from .settings import apply_limits, apply_settings, own_limits

VARIABLE = "OARLOCK_SUPERVISOR"
_DESCRIPTORS = 4


class Sharing:
    """Make it before this process becomes a subreaper, or what it starts would be in the tree."""

    def __init__(
        self, marker: str, folder: str, account: "list[int]", cgroup: "Cgroup | None"
    ) -> None:
        self.address = f"{os.getpid()} {os.readlink('/proc/self/ns/pid')} {os.urandom(8).hex()}"
        self.seconds, self.peak = 0.0, 0
        self._folder = folder
        self._user = account[0] if account else os.geteuid()
        self._cgroup = cgroup
        self._adopted: dict[int, tuple[int, str]] = {}
        requests = _listen(f"start {self.address}", self._user)
        self._starter, theirs = _socket.socketpair()
        middle = os.fork()
        if not middle:
            try:
                if not os.fork():
                    become(account)
                    _serve_starts(requests, theirs.fileno(), marker)
            finally:
                os._exit(0)
        try:
            os.waitpid(middle, 0)
        except ChildProcessError:
            pass  # SIGCHLD is ignored
        requests.close()
        theirs.close()
        self._adoptions = _listen(f"adopt {self.address}", self._user)

    def sources(self) -> "list[int]":
        return [self._adoptions.fileno(), *self._adopted]

    def serve(self, ready: "list[int]") -> None:
        before = dict(self._adopted)
        for fd in before.keys() & ready:
            words = _read(fd).split()
            if len(words) == 2 and b"".join(words).replace(b".", b"", 1).isdigit():
                self.seconds += float(words[0])
                self.peak = max(self.peak, int(words[1]))
            os.close(fd)
            del self._adopted[fd]
        calling = self._adoptions.fileno() in ready
        fd, pid = _accept(self._adoptions, self._user) if calling else (0, 0)
        if pid:
            pid = self._adopt(fd, pid)
        if pid or self._adopted != before:
            processes.adopted[:] = self._adopted.values()
            births = (f"{one}:{birth}" for one, birth in processes.adopted)
            try_record(f"{self._folder}/adopted", *births)
        if pid:
            _confirm(fd)

    def _adopt(self, fd: int, pid: int) -> int:
        """The pid, or 0 if the caller has gone, and another user's process may have its pid."""
        birth = processes.birth(pid)
        owner = processes.read_proc(f"{pid}/status").partition(b"\nUid:")[2].split()[1:2]
        try:
            if owner != [b"%d" % self._user]:
                raise ProcessLookupError
            if self._cgroup:
                self._cgroup.add(pid)
        except OSError:
            os.close(fd)
            return 0
        self._adopted[fd] = (pid, birth)
        return pid

    def close(self) -> None:
        """Once it returns, nothing more is started."""
        self._adoptions.close()
        self._starter.shutdown(_socket.SHUT_WR)
        select.select([self._starter], [], [], 5)


def _listen(name: str, user: int) -> _socket.socket:
    """Callers see it as that user's, and talk to nobody else's."""
    own = os.geteuid()
    listener = _socket.socket(_socket.AF_UNIX)
    listener.bind(f"\0oarlock-{name}")
    os.seteuid(user)
    try:
        listener.listen(1024)
    finally:
        os.seteuid(own)
    return listener


def _accept(listener: _socket.socket, allowed: int) -> "tuple[int, int]":
    """The connection and the caller's pid, which is 0 for a stranger."""
    fd = listener._accept()[0]  # type: ignore[attr-defined]
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
    caller = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, user, _ = memoryview(caller).cast("I")
    if pid and user == allowed:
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
        fd, caller = _accept(requests, os.geteuid())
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
