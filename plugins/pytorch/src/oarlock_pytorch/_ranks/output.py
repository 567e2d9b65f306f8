"""Copies the ranks' output to the replica's, a whole line at a time."""

import os
import time

from oarlock_pytorch._ranks.protocol import CHAINED, TRACEBACK

_MAX_UNFINISHED_BYTES = 1 << 20
_UNFINISHED_SECONDS = 1.0
_PROGRESS_BAR_SECONDS = 0.1
_TAIL_BYTES = 1 << 15
_LAST_LINES = 2
_ESCAPES = r"\x1b\[[0-9;?]*[A-Za-z]"
# An exception with more than this after it was handled, and the program went on.
_MAX_AFTER_EXCEPTION = 40


class Log:
    """The replica's output. One writer never continues a line that another has begun."""

    def __init__(self) -> None:
        self.size = 0
        self._writer: object = None  # of the last line, if that is unfinished
        self._redrawn = False

    def write(self, writer: object, data: bytes) -> None:
        # The ranks' progress bars share a line, as they would on a terminal.
        if self._writer not in (None, writer) and not (self._redrawn and data.startswith(b"\r")):
            data = b"\n" + data
        self._writer = None if data.endswith(b"\n") else writer
        self._redrawn = b"\r" in data.rpartition(b"\n")[2]
        self.size += len(data)
        try:
            while data:
                data = data[os.write(1, data) :]
        except OSError:
            pass  # a full disk must not end the training

    def say(self, *lines: str) -> None:
        self.write(self, "".join(line + "\n" for line in lines).encode("utf-8", "replace"))


class Stream:
    """One rank's pipe. An unfinished line, such as a prompt, is shown at the time `due`."""

    def __init__(self, pipe: int, log: Log) -> None:
        os.set_blocking(pipe, False)
        self.pipe = pipe
        self.due = float("inf")
        self._log = log
        self._unfinished = b""
        self._tail = b""

    def copy(self) -> bool:
        """Copy what is there. False once every writer has gone."""
        try:
            data = os.read(self.pipe, _MAX_UNFINISHED_BYTES)
        except BlockingIOError:
            return True
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self._log.write(self, lines + newline)
            self.due = float("inf")
        if not data or len(self._unfinished) > _MAX_UNFINISHED_BYTES:
            self.flush()
        elif self._unfinished:
            wait = _PROGRESS_BAR_SECONDS if b"\r" in self._unfinished else _UNFINISHED_SECONDS
            self.due = min(self.due, time.monotonic() + wait)
        return bool(data)

    def flush(self) -> None:
        if self._unfinished:
            self._log.write(self, self._unfinished)
        self._unfinished, self.due = b"", float("inf")

    def ending(self) -> "list[str]":
        """The traceback that ends the output, with those chained to it; or else the last lines."""
        import re

        text = re.sub(_ESCAPES, "", self._tail.decode("utf-8", "replace"))
        shown = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
        lines = [line for line in shown if line]
        starts = [n for n, line in enumerate(lines) if TRACEBACK in line]
        if not starts or _unindented(lines[starts[-1] :]) > _MAX_AFTER_EXCEPTION:
            return lines[-_LAST_LINES:]
        while len(starts) > 1 and any(words in lines[starts[-1] - 1] for words in CHAINED):
            starts.pop()
        return lines[starts[-1] :]


def _unindented(lines: "list[str]") -> int:
    # torch puts "[rank0]: " before each line of a traceback.
    bare = (line.partition("]: ")[2] if line.startswith("[rank") else line for line in lines)
    return sum(not line.startswith(" ") for line in bare)
