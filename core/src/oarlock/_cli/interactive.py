"""`run -i`: connects this command's standard input to the job's first replica."""

import contextlib
import io
import os
import select
import signal
import sys
import termios
import threading
from collections.abc import Iterator
from typing import Any, TextIO

from oarlock._cli.log_printer import LogPrinter
from oarlock._cli.output import say
from oarlock._client.client import Client
from oarlock._model.errors import OarlockError
from oarlock._model.log import LogChunk
from oarlock._supervisor.replica import LocalReplica
from oarlock._supervisor.standalone.files import send, write_record

_PAUSE_SECONDS = 0.05
_BLOCK = 1 << 16
_MAX_REPLAYED = 64 << 20


def stdin_kind(stream: TextIO) -> str:
    """For a job whose output goes to `stream`."""
    return "terminal" if os.isatty(0) and stream.isatty() else "pipe"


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
        self._spool = io.BytesIO()
        self._replayable = True
        self.done = threading.Event()

    def run(self) -> None:
        fed = 0
        while not self.done.wait(_PAUSE_SECONDS):
            with contextlib.suppress(OarlockError, OSError):  # it has not started, or has ended
                host = self._client._connection.host
                job = host.store.find(self._job_id)
                if job.attempt > fed and not self._replayable:
                    say("stopping the job: it has read over 64 MiB, which cannot be given again")
                    self._client.stop(job.id, wait=False)
                    return
                if job.attempt > fed and job.open:
                    attempt = host.attempt(job)
                    folder = host.home.runtime_folder(job.runtime)
                    self._replica = LocalReplica(folder, attempt, *attempt.members()[0])
                    keys = os.open(f"{self._replica.folder}/input", os.O_WRONLY | os.O_NONBLOCK)
                    fed = job.attempt
                    try:
                        with _raw_mode() if self._terminal else contextlib.nullcontext():
                            self.resize(b"A")
                            self._copy(keys, self._replica.folder)
                    finally:
                        os.close(keys)

    def resize(self, request: bytes) -> None:
        if replica := self._replica:
            with contextlib.suppress(OSError):
                if self._terminal:
                    columns, rows = os.get_terminal_size(0)
                    write_record(f"{replica.folder}/size", rows, columns)
            send(replica.control, request)

    def _copy(self, keys: int, folder: str) -> None:
        """Until the input ends, or the replica does. Piped input is given again to each attempt."""
        unread = b""
        self._spool.seek(0)
        while not self.done.is_set():
            unread = unread or self._spool.read(_BLOCK)
            # A FIFO's writing end counts as readable once its reader has gone.
            watched = ([keys], [keys]) if unread else ([0, keys], [])
            readable, writable, _ = select.select(*watched, [], _PAUSE_SECONDS)
            if keys in readable:
                return
            if writable:
                with contextlib.suppress(BlockingIOError):
                    unread = unread[os.write(keys, unread) :]
            elif readable:
                if not (unread := os.read(0, _BLOCK)):
                    write_record(f"{folder}/input-ended")
                    return
                if not self._terminal:
                    self._replayable &= self._spool.tell() + len(unread) <= _MAX_REPLAYED
                    self._spool.write(unread * self._replayable)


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
