"""Runs a command beside a replica, or feeds its input, for a host that sends frames."""

import contextlib
import fcntl
import json
import os
import select
import signal
import struct
import sys
import termios
import time

from . import frames, processes
from .account import become
from .cgroups import Cgroup
from .files import send, write_record
from .running import NotRunningError, RunningReplica

_BLOCK = 1 << 16
_MAX_UNWRITTEN = 1 << 20
_TICK_SECONDS = 0.2
_HANGUP_SECONDS = 1.0


def _tell(kind: bytes, data: bytes = b"") -> None:
    sys.stdout.buffer.write(frames.encode(kind, data))
    sys.stdout.buffer.flush()


class _Relay:
    """Passes the host's input to `sink`, and what comes from `sources` to the host."""

    def __init__(self, sink: int, sources: "dict[int, bytes]") -> None:
        self.sink, self.sources = sink, sources
        self._received, self._unwritten, self._closing = bytearray(), bytearray(), False
        for fd in (sink, *sources):
            os.set_blocking(fd, False)

    def resize(self, rows: int, columns: int) -> None:
        raise NotImplementedError

    def close_sink(self) -> None:
        os.close(self.sink)
        self.sink = -1

    def step(self, *others: int) -> bool:
        """False once the host has hung up."""
        hearing = [0] if len(self._unwritten) < _MAX_UNWRITTEN else []
        writing = [self.sink] if self._unwritten else []
        watched = [*hearing, *self.sources, *others]
        readable, writable, _ = select.select(watched, writing, [], _TICK_SECONDS)
        for source in self.sources.keys() & readable:
            self.copy(source)
        if writable:
            try:
                del self._unwritten[: os.write(self.sink, self._unwritten)]
            except BlockingIOError:
                pass
            except OSError:  # it wants no more
                self._unwritten.clear()
        if not hearing:
            _tell(frames.OUTPUT)  # this fails if the host has gone
        elif 0 in readable and not self._hear():
            return False
        if self._closing and not self._unwritten and self.sink >= 0:
            self._closing = False
            self.close_sink()
        return True

    def copy(self, source: int) -> bool:
        try:
            data = os.read(source, _BLOCK)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal ends
            data = b""
        if data:
            _tell(self.sources[source], data)
        else:
            del self.sources[source]
        return bool(data)

    def _hear(self) -> bool:
        received = os.read(0, _BLOCK)
        *lines, self._received = (self._received + received).split(b"\n")
        for kind, data in (frames.decode(bytes(line) + b"\n") for line in lines):
            if kind == frames.INPUT and self.sink >= 0:
                self._unwritten += data
            elif kind == frames.RESIZE:
                self.resize(*map(int, data.split()))
            self._closing |= kind == frames.CLOSE
        return bool(received)


class _Command(_Relay):
    def __init__(self, replica: RunningReplica, words: "list[str]", size: "list[int]") -> None:
        self._replica, self._terminal = replica, bool(size)
        if size:
            screen, device = os.openpty()
            theirs = [device] * 3
            super().__init__(screen, {screen: frames.OUTPUT})
            self.resize(*size)
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            theirs = [stdin[0], stdout[1], stderr[1]]
            super().__init__(stdin[1], {stdout[0]: frames.OUTPUT, stderr[0]: frames.ERRORS})
        self._exits, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        processes.subreaper_switch()(1)
        self._pid = os.fork()
        if not self._pid:
            self._become(words, theirs)
        for fd in set(theirs):
            os.close(fd)

    def _become(self, words: "list[str]", streams: "list[int]") -> None:
        step, code, env = "enter the replica's folder", 126, self._replica.env
        try:
            os.setsid()
            for number, fd in enumerate(streams):
                os.dup2(fd, number)
            if self._terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            for name in ("SIGPIPE", "SIGXFSZ", "SIGQUIT", "SIGTERM", "SIGINT", "SIGHUP"):
                signal.signal(getattr(signal, name), signal.SIG_DFL)
            with contextlib.suppress(OSError, AttributeError):
                os.sched_setaffinity(0, os.sched_getaffinity(self._replica.pid))
            cgroup = Cgroup.recorded(self._replica.folder)
            if cgroup:
                cgroup.add(os.getpid())
            become(self._replica.account)
            os.chdir(env["PWD"])
            step, code = f"run {words[0]}", 127
            os.execvpe(words[0], words, env)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            os.write(2, os.fsencode(f"oarlock: cannot {step}: {why}\n"))
        finally:
            os._exit(code)

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal:
            fcntl.ioctl(self.sink, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def close_sink(self) -> None:
        if not self._terminal:
            return super().close_sink()
        with contextlib.suppress(OSError):
            os.write(self.sink, b"\x04")
        return None

    def run(self) -> None:
        try:
            while self._replica.runs():
                if not self.step(self._exits):
                    return None
                if select.select([self._exits], [], [], 0)[0]:
                    os.read(self._exits, 512)
                pid, status = os.waitpid(self._pid, os.WNOHANG)
                if pid:
                    return self._report(status)
            _tell(frames.REFUSED, b"the replica has ended")
        finally:
            self._end_the_rest()

    def _report(self, status: int) -> None:
        for source in [*self.sources]:
            for _ in range(32):  # not for ever, as a child of it may still be printing
                if not self.copy(source):
                    break
        code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        _tell(frames.EXIT, b"%d" % code)

    def _end_the_rest(self) -> None:
        """Nothing else would, and it could hold the GPUs of the job that comes next."""
        processes.signal_tree(self._pid, signal.SIGHUP)
        patience = time.monotonic() + _HANGUP_SECONDS
        with contextlib.suppress(ChildProcessError):
            while True:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    if time.monotonic() > patience:
                        processes.signal_tree(self._pid, signal.SIGKILL)
                    time.sleep(0.02)


class _Input(_Relay):
    """Writes to the FIFO that the replica's supervisor made for `run -i`."""

    def __init__(self, folder: str, size: "list[int]") -> None:
        self._folder = folder
        try:
            super().__init__(os.open(f"{folder}/input", os.O_WRONLY | os.O_NONBLOCK), {})
        except OSError:
            raise NotRunningError("it is not reading its input") from None
        if size:
            self.resize(*size)
        send(f"{folder}/control", b"A")

    def resize(self, rows: int, columns: int) -> None:
        write_record(f"{self._folder}/size", rows, columns)
        send(f"{self._folder}/control", b"W")

    def close_sink(self) -> None:
        write_record(f"{self._folder}/input-ended")
        super().close_sink()

    def run(self) -> None:
        while send(f"{self._folder}/control", b""):
            if not self.step():
                return
        _tell(frames.EXIT, b"0")


def _request() -> "tuple[list[str], list[int]]":
    """The host sends nothing more until it has an answer, so no input is lost in the buffer."""
    kind, data = frames.decode(sys.stdin.buffer.readline())
    if kind != frames.START:
        sys.exit(0)
    words, size = json.loads(data.decode())
    return [os.fsdecode(word.encode("utf-8", "surrogateescape")) for word in words], size


def main(folder: str, *account: str) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's warnings
        signal.signal(number, lambda *_: None)
    with contextlib.suppress(BrokenPipeError):
        _tell(frames.READY)  # a login shell's start-up files may read standard input
        words, size = _request()
        try:
            replica = RunningReplica(folder, [*map(int, account)]) if words else None
            relay = _Command(replica, words, size) if replica else _Input(folder, size)
        except NotRunningError as error:
            _tell(frames.REFUSED, str(error).encode())
            return
        _tell(frames.READY)
        relay.run()
