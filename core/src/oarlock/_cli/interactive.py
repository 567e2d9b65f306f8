"""`run -i`: connects this command's standard input to the job's first replica."""

import contextlib
import functools
import io
import os
import select
import signal
import socket
import sys
import termios
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from oarlock._cli.log_printer import LogPrinter
from oarlock._cli.output import say
from oarlock._client.client import Client
from oarlock._client.remote import RemoteClient
from oarlock._contracts.inspector import Inspector
from oarlock._contracts.pod_process import PodProcess
from oarlock._model.errors import InputError, OarlockError
from oarlock._model.log import LogChunk
from oarlock._plugins.names import how_to_install
from oarlock._supervisor.replica import LocalReplica
from oarlock._supervisor.standalone.files import send, write_record

_PAUSE_SECONDS = 0.05
_REMOTE_PAUSE_SECONDS = 0.5
_LOST_SECONDS = 5.0
_BLOCK = 1 << 16
_MAX_REPLAYED = 64 << 20


def stdin_kind(stream: TextIO) -> str:
    """For a job whose output goes to `stream`."""
    return "terminal" if os.isatty(0) and stream.isatty() else "pipe"


def check_plugin(client: Client) -> None:
    """A server checks only its own plugins."""
    if isinstance(client, RemoteClient) and not client._connection.load_plugins().inspectors:
        message = f"needs the inspect plugin: {how_to_install('plugin', 'inspect')}"
        raise InputError(message, field="-i")


class _Plain(io.TextIOBase):
    """A stream that does not admit to being a terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()


class TerminalPrinter(LogPrinter):
    """The `first` replica draws on the terminal itself. The others get whole, labelled lines."""

    def __init__(self, stream: TextIO, first: str) -> None:
        super().__init__(stream, labelled=False)
        plain: Any = _Plain(stream)
        self._first, self._others = first, LogPrinter(plain, labelled=True)

    def write(self, chunk: LogChunk) -> None:
        if chunk.replica == self._first:
            super().write(chunk)
        else:
            self._others.write(chunk)

    def finish(self) -> None:
        super().finish()
        self._others.finish()


@contextlib.contextmanager
def attached(client: Client, job_id: str, kind: str) -> Iterator[None]:
    """Meanwhile, each attempt of the job reads what this command is given."""
    feeder = _Feeder(client, job_id, terminal=kind == "terminal")
    thread = threading.Thread(target=feeder.run, daemon=True)
    if kind == "terminal":
        signal.signal(signal.SIGWINCH, lambda *_: feeder.resize(b"W"))
        for number in (signal.SIGTERM, signal.SIGHUP):  # so that the terminal is put back
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    thread.start()
    try:
        yield
    finally:
        feeder.done.set()
        thread.join()


class _Feeder:
    def __init__(self, client: Client, job_id: str, *, terminal: bool) -> None:
        self._client = client
        self._job_id = job_id
        self._terminal = terminal
        self._replica: LocalReplica | None = None
        self._process: PodProcess | None = None
        self._spool = io.BytesIO()
        self._replayable = True
        self.done = threading.Event()

    def run(self) -> None:
        fed, pause = 0, _PAUSE_SECONDS
        while not self.done.wait(pause):
            with contextlib.suppress(OarlockError, OSError):  # it has not started, or has ended
                job = self._client.status(self._job_id)
                pause = _PAUSE_SECONDS if self._is_local else _REMOTE_PAUSE_SECONDS
                if job.attempt > fed and not self._replayable:
                    say("stopping the job: it has read over 64 MiB, which cannot be given again")
                    self._client.stop(job.id, wait=False)
                    return
                if job.attempt > fed and job.status in ("pending", "running"):
                    with self._local() if self._is_local else self._remote() as (keys, end):
                        fed = job.attempt
                        with _raw_mode() if self._terminal else contextlib.nullcontext():
                            self.resize(b"A")
                            if self._copy(keys):
                                end()

    @functools.cached_property
    def _is_local(self) -> bool:
        if isinstance(self._client, RemoteClient):
            return False
        job = self._client._connection.host.store.find(self._job_id)
        return job.binding.runtime_type == "local"

    @contextlib.contextmanager
    def _local(self) -> Iterator[tuple[int, Callable[[], None]]]:
        """Where to write, and how to say that the input is whole."""
        host = self._client._connection.host
        job = host.store.find(self._job_id)
        attempt, folder = host.attempt(job), host.home.runtime_folder(job.runtime)
        replica = self._replica = LocalReplica(folder, attempt, *attempt.members()[0])
        keys = os.open(f"{replica.folder}/input", os.O_WRONLY | os.O_NONBLOCK)
        try:
            yield keys, lambda: write_record(f"{replica.folder}/input-ended")
        finally:
            os.close(keys)

    @functools.cached_property
    def _inspector(self) -> type[Inspector]:
        return next(iter(self._client._connection.load_plugins().inspectors.values()))

    @contextlib.contextmanager
    def _remote(self) -> Iterator[tuple[int, Callable[[], None]]]:
        process = self._process = self._inspector.attach(self._client, self._job_id, self._size())
        pump = _Pump(process)
        try:
            yield pump.keys, lambda: pump.finish(self.done)
        finally:
            pump.close()
        if pump.problem and not self.done.wait(_LOST_SECONDS):
            say(f"the job gets no more input: {pump.problem}")

    def _size(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(0)
            return (rows, columns) if self._terminal else None
        return None

    def resize(self, request: bytes) -> None:
        size = self._size()
        if self._process and size and request == b"W":
            threading.Thread(target=self._process.resize, args=size, daemon=True).start()
        if replica := self._replica:
            with contextlib.suppress(OSError):
                if size:
                    write_record(f"{replica.folder}/size", *size)
            send(replica.control, request)

    def _copy(self, keys: int) -> bool:
        """True if the input ends before the replica. Piped input is given again to each attempt."""
        unread = b""
        self._spool.seek(0)
        while not self.done.is_set():
            unread = unread or self._spool.read(_BLOCK)
            # A FIFO's writing end counts as readable once its reader has gone.
            watched = ([keys], [keys]) if unread else ([0, keys], [])
            readable, writable, _ = select.select(*watched, [], _PAUSE_SECONDS)
            if keys in readable:
                return False
            if writable:
                with contextlib.suppress(BlockingIOError):
                    unread = unread[os.write(keys, unread) :]
            elif readable:
                if not (unread := os.read(0, _BLOCK)):
                    return True
                if not self._terminal:
                    self._replayable &= self._spool.tell() + len(unread) <= _MAX_REPLAYED
                    self._spool.write(unread * self._replayable)
        return False


class _Pump:
    """Makes a replica on another machine look like a FIFO, whose writing end is `keys`."""

    def __init__(self, process: PodProcess) -> None:
        self._process, self.problem = process, ""
        self._ours, self._theirs = socket.socketpair()
        self._ours.setblocking(False)
        self.keys = self._ours.fileno()
        self._ended, self._whole = threading.Event(), False
        for work in (self._feed, self._watch):
            threading.Thread(target=work, daemon=True).start()

    def finish(self, done: threading.Event) -> None:
        """To hang up before the replica has ended could lose what is still on its way."""
        self._whole = True
        self._ours.shutdown(socket.SHUT_WR)
        while not (self._ended.wait(_PAUSE_SECONDS) or done.is_set()):
            pass

    def close(self) -> None:
        self._ours.close()
        self._process.close()

    def _feed(self) -> None:
        with self._theirs, contextlib.suppress(OarlockError, OSError):
            while data := self._theirs.recv(_BLOCK):
                self._process.write(data)
            if self._whole:
                self._process.close_input()
                self._ended.wait()

    def _watch(self) -> None:
        try:
            while self._process.read():
                pass
        except OarlockError as error:
            self.problem = str(error)
        self._ended.set()
        with contextlib.suppress(OSError):
            self._theirs.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    """Every key, Ctrl-C too, goes to the replica's terminal, which echoes it."""
    before, raw = termios.tcgetattr(0), termios.tcgetattr(0)
    raw[0] &= ~(termios.ICRNL | termios.IXON)
    raw[3] &= ~(termios.ECHO | termios.ICANON | termios.ISIG | termios.IEXTEN)
    raw[6][termios.VMIN], raw[6][termios.VTIME] = 1, 0
    termios.tcsetattr(0, termios.TCSADRAIN, raw)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # it may have been closed
            termios.tcsetattr(0, termios.TCSADRAIN, before)
