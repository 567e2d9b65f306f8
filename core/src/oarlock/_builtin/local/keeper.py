"""The keeper: one tiny process per replica, which outlives the driver.

It holds the replica's lock, owns its process tree, writes its log and records its exit.
A launcher reads each gang's plan from standard input, and forks its keepers.
It runs without site-packages, and its memory is every replica's, so it imports little.

Files in a replica's folder:
    lock     held while the keeper lives
    claim    created once, by whoever starts or cancels the replica
    control  a FIFO: T asks for a graceful stop, K for an immediate one
    waiting  the port that it waits for
    process  pid, start time and birth of the command
    exit     wait status, cause, time, and whether the whole tree is gone
    log.N    output, from byte N
"""

from __future__ import annotations

import errno
import fcntl
import marshal
import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any
else:
    import _signal as signal  # `signal` imports enum, which takes longer than all the rest

_PR_SET_CHILD_SUBREAPER = 36
_SEGMENTS = 4
# The driver normally ends a job at its timeout; this later limit is for when there is none.
_DEADLINE_MARGIN = 2.0
_READ_PAUSES_MS = (1, 2, 5, 10, *[50] * 200)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_record(path: str, *fields: object) -> None:
    """Replace the file atomically."""
    temporary = f"{path}.{os.getpid()}"
    with open(temporary, "wb", buffering=0) as file:
        file.write(" ".join(map(str, fields)).encode())
    os.rename(temporary, path)


def _try_record(path: str, *fields: object) -> bool:
    """False if the disk is full."""
    try:
        write_record(path, *fields)
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        return False
    return True


def _insist_on_record(path: str, *fields: object) -> None:
    """Wait for room on the disk: without its record, a run that succeeded would count as lost."""
    while not _try_record(path, *fields):
        time.sleep(0.25)


def _read_proc(name: str) -> bytes:
    try:
        with open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def boot_id() -> str:
    """Empty except on Linux."""
    return _read_proc("sys/kernel/random/boot_id").decode().strip()


def birth(pid: int) -> str:
    """On Linux, tells a process from all others with its pid, however the clock is set."""
    fields = _read_proc(f"{pid}/stat").rpartition(b")")[2].split()
    return f"{boot_id()}/{int(fields[19])}" if len(fields) > 19 else ""


def send(fifo: str, message: bytes) -> bool:
    """Write to a FIFO without blocking. False if nobody is reading it."""
    try:
        fd = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        os.write(fd, message)
    except BlockingIOError:
        pass  # its reader is behind, and will resync
    except BrokenPipeError:
        return False
    finally:
        os.close(fd)
    return True


def _was_read(fifo: str) -> bool:
    """False if its reader goes without emptying it: a killed driver holds it open for a while."""
    import termios

    try:
        fd = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    abandoned = select.poll()
    abandoned.register(fd, 0)  # only errors, which mean that it has no reader
    try:
        for pause_ms in _READ_PAUSES_MS:
            if not any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4))):
                break
            if abandoned.poll(pause_ms):
                return False
    finally:
        os.close(fd)
    return True


def open_fifo(path: str) -> int:
    """The reading end, opened so that it never sees end of file."""
    try:
        os.mkfifo(path, 0o600)
    except FileExistsError:
        pass
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def take_claim(folder: str) -> bool:
    """True for exactly one caller, ever."""
    try:
        os.close(os.open(f"{folder}/claim", os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True


class _Log:
    """Keeps the newest `limit` bytes, in a few files."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._segment_size = max(1, limit // _SEGMENTS)
        self._starts: list[int] = []
        self._size = 0
        self._fd = -1

    def write(self, data: bytes) -> None:
        try:
            while data:
                if not self._starts or self._size - self._starts[-1] >= self._segment_size:
                    self._rotate()
                room = self._starts[-1] + self._segment_size - self._size
                written = os.write(self._fd, data[:room])
                self._size += written
                data = data[written:]
        except OSError:
            pass  # a full disk loses output; it must not block or end the training

    def _rotate(self) -> None:
        fd = os.open(f"{self._folder}/log.{self._size}", os.O_WRONLY | os.O_CREAT, 0o600)
        if self._starts:
            os.close(self._fd)
        self._fd = fd
        self._starts.append(self._size)
        if len(self._starts) > _SEGMENTS:
            os.unlink(f"{self._folder}/log.{self._starts.pop(0)}")


class _Keeper:
    def __init__(self, plan: dict[str, Any], replica: dict[str, Any], control: int) -> None:
        self._plan = plan
        self._replica = replica
        self._folder: str = replica["folder"]
        self._control = control
        self._log = _Log(self._folder, plan["log_max_size"])
        self._signals, wakeup = os.pipe()
        self._sources = [self._signals, control]
        self._output = -1
        self._pid = 0
        self._status: int | None = None
        self._exited_at = 0.0
        self._cause = "self"
        self._kill_at: float | None = None
        self._deadline: float | None = None
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def run(self) -> None:
        self._await_ports()
        if self._kill_at is None:
            self._spawn()
            while self._reap() or self._status is None:
                if self._status is not None and self._kill_at is None:
                    # Its children remain, but the verdict need not wait for them.
                    _try_record(*self._exit_record(gone=False))
                    self.notify()
                    self._stop("self")
                self._wait(1.0 if self._kill_at else 3600.0)
        _insist_on_record(*self._exit_record(gone=True))

    def notify(self) -> bool:
        return send(self._plan["events"], f"{self._plan['job']}\n".encode())

    def _await_ports(self) -> None:
        for name, host, port in self._replica["wait_for"]:
            _try_record(f"{self._folder}/waiting", f"waiting for port {port} of {name}")
            self.notify()
            while self._kill_at is None and not _accepts(host, port):
                self._wait(0.05)

    def _spawn(self) -> None:
        self._output, write_end = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            self._become_command(write_end)
        os.close(write_end)
        os.set_blocking(self._output, False)
        self._sources.append(self._output)
        if self._plan["time_left"] is not None:
            self._deadline = time.monotonic() + self._plan["time_left"] + _DEADLINE_MARGIN

    def _become_command(self, output: int) -> None:
        command, step, code = self._replica["command"], "record its start", 126
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            signal.set_wakeup_fd(-1)
            for name in ("SIGPIPE", "SIGXFSZ", "SIGQUIT", "SIGTERM", "SIGINT", "SIGHUP"):
                signal.signal(getattr(signal, name), signal.SIG_DFL)
            os.setsid()
            pid = os.getpid()
            _insist_on_record(f"{self._folder}/process", pid, time.time(), birth(pid))
            self.notify()
            if self._plan["settings"]:
                _apply_settings(*self._plan["settings"])
            step = f"enter the working directory {self._plan['cwd']}"
            os.chdir(self._plan["cwd"])
            step, code = f"run {command[0]}", 127
            os.execvpe(command[0], command, self._plan["env"] | self._replica["env"])
        except OSError as error:
            os.write(2, os.fsencode(f"oarlock: cannot {step}: {error.strerror}\n"))
        finally:
            os._exit(code)

    def _wait(self, timeout: float) -> None:
        now = time.monotonic()
        if self._kill_at is not None:
            if now >= self._kill_at:
                self._signal_tree(signal.SIGKILL)
            timeout = min(timeout, max(0.02, self._kill_at - now))
        elif self._deadline is not None:
            if now >= self._deadline:
                self._stop("deadline")
            timeout = min(timeout, max(0.0, self._deadline - now))
        ready = select.select(self._sources, [], [], timeout)[0]
        if self._output in ready:
            self._copy_output()
        if self._signals in ready and set(os.read(self._signals, 512)) - {signal.SIGCHLD}:
            self._stop("lost")
        if self._control in ready:
            requests = os.read(self._control, 512)
            self._stop("stopped")
            if b"K" in requests:
                self._kill_at = now

    def _copy_output(self) -> bool:
        try:
            data = os.read(self._output, 1 << 20)
        except BlockingIOError:
            return False
        if not data:
            self._sources.remove(self._output)
        self._log.write(data)
        return bool(data)

    def _stop(self, cause: str) -> None:
        if self._kill_at is None:
            self._reap()  # an exit that came first is the replica's own
            if self._status is None:
                self._cause = cause
            self._kill_at = time.monotonic() + self._plan["grace_period"]
            self._signal_tree(signal.SIGTERM, signal.SIGCONT)

    def _reap(self) -> bool:
        """Collect the dead. True while any of the tree remains."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                # Only on Linux do orphans become our children.
                return sys.platform != "linux" and bool(self._pid) and _signal(-self._pid, 0)
            if not pid:
                return True
            if pid == self._pid and self._status is None:
                self._status, self._exited_at = status, time.time()

    def _signal_tree(self, *numbers: int) -> None:
        if self._pid:
            for pid in _descendants() if sys.platform == "linux" else [-self._pid]:
                for number in numbers:
                    _signal(pid, number)

    def _exit_record(self, *, gone: bool) -> tuple[str, object, str, float, int]:
        """Its path and fields, once the log has the command's last words."""
        for _ in range(32):
            if self._output not in self._sources or not self._copy_output():
                break
        status = "-" if self._status is None else self._status
        when = self._exited_at or time.time()
        return f"{self._folder}/exit", status, self._cause, when, int(gone)


def _apply_settings(umask: int, niceness: int, *cpus: int) -> None:
    os.umask(umask)
    try:
        if cpus:
            os.sched_setaffinity(0, cpus)
        os.setpriority(os.PRIO_PROCESS, 0, niceness)
    except OSError:
        pass  # only root can be less nice than the driver


def _accepts(host: str, port: int) -> bool:
    import socket

    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


def _signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _descendants() -> list[int]:
    own = os.getpid()
    # Scanning every process makes stopping a thousand replicas quadratic.
    children = _children if os.path.exists(f"/proc/{own}/task/{own}/children") else _scan()
    tree: dict[int, None] = {}
    # Twice, because a parent that exits meanwhile hands its children to us.
    for _ in range(2):
        found = children(own)
        for pid in found:
            found += children(pid)
        tree |= dict.fromkeys(found)
    return [*tree]


def _children(pid: int) -> list[int]:
    found: list[int] = []
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return found
    for thread in threads:
        found += map(int, _read_proc(f"{pid}/task/{thread}/children").split())
    return found


def _scan() -> Callable[[int], list[int]]:
    """As `_children`, for a kernel that does not list them."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _read_proc(f"{name}/stat").rpartition(b")")[2].split(None, 2):
            children.setdefault(int(fields[1]), []).append(int(name))
    return lambda pid: children.pop(pid, [])


def _subreaper_switch() -> Callable[[int], object]:
    """On Linux, makes orphans of the tree our children, even those that left the session."""
    if sys.platform != "linux":
        return lambda _on: None
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    return lambda on: prctl(_PR_SET_CHILD_SUBREAPER, on, 0, 0, 0)


def _lock_and_claim(folder: str) -> tuple[int, int] | None:
    """The replica's lock and control FIFO, unless it was ever started or cancelled."""
    os.makedirs(folder, exist_ok=True)
    lock = os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
    while not os.path.exists(f"{folder}/claim"):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.001)  # an observer's probe, or a rival launcher about to claim it
            continue
        control = open_fifo(f"{folder}/control")
        if take_claim(folder):
            return lock, control
        os.close(control)
    os.close(lock)
    return None


def _become_keeper(
    plan: dict[str, Any],
    replica: dict[str, Any],
    held: tuple[int, int],
    set_subreaper: Callable[[int], object],
) -> None:
    lock, control = held
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)
        set_subreaper(1)
        keeper = _Keeper(plan, replica, control)
        try:
            keeper.run()
            os.unlink(f"{replica['folder']}/control")
        finally:
            os.close(lock)
            heard = keeper.notify() and _was_read(plan["events"])
            if not heard and plan["driver_command"]:
                set_subreaper(0)
                os.execv(plan["driver_command"][0], plan["driver_command"])
    finally:
        os._exit(0)


def main() -> None:
    import warnings  # noqa: F401  # or execvpe imports it again for every replica

    set_subreaper = _subreaper_switch()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # keepers are never waited for
    while size := int.from_bytes(sys.stdin.buffer.read(8)):
        plan = marshal.loads(sys.stdin.buffer.read(size))
        try:
            for replica in plan["replicas"]:
                if held := _lock_and_claim(replica["folder"]):
                    if not os.fork():
                        _become_keeper(plan, replica, held, set_subreaper)
                    for fd in held:
                        os.close(fd)
        except OSError as error:
            os.write(1, os.fsencode(str(error)))
            break
        os.write(1, b"ok")
    os._exit(0)
