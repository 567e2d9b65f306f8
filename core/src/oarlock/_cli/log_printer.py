"""Prints the output of one replica as it is, and of several as whole, labelled lines."""

import codecs
import contextlib
import os
import threading
import time
from typing import TextIO

from oarlock._cli.live_rows import LiveRows
from oarlock._cli.output import is_terminal, say
from oarlock._files.screen import Screen
from oarlock._model.log import LogChunk
from oarlock._model.quantity import format_size

_COLOURS = (36, 33, 35, 32, 34, 96, 93, 95, 92, 94)
_TICK_SECONDS = 0.25
# Rows that a terminal already shows in full can wait much longer for a slow redraw.
_SHOWN_SECONDS = 60.0


class LogPrinter:
    """Among several replicas, progress bars leave only their last state.

    On a terminal the rows that may still change are also shown live, below the rest.
    `in_turn` says that each replica's output comes whole, before the next one's.
    """

    def __init__(self, stream: TextIO, *, labelled: bool, in_turn: bool = False) -> None:
        self._stream = stream
        self._labelled = labelled
        self._in_turn = in_turn
        self._terminal = is_terminal(stream)
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self._labels: dict[str, str] = {}
        self._screens: dict[str, Screen] = {}
        self._live = LiveRows()
        self._attempt = 0
        self._line_open = False
        # A held line must come out even if the replica never writes again, so a timer prints it.
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def write(self, chunk: LogChunk) -> None:
        name = chunk.replica
        with self._lock:
            if chunk.attempt != self._attempt or (self._in_turn and name not in self._decoders):
                self.finish()
                self._attempt = chunk.attempt
            if chunk.dropped:
                self.say(f"{name}: {format_size(chunk.dropped)} of earlier output was rotated away")
            if name not in self._decoders:
                self._decoders[name] = codecs.getincrementaldecoder("utf-8")("replace")
                self._screens[name] = Screen()
            self._put(name, self._decoders[name].decode(chunk.data))
            self._stream.flush()

    def say(self, message: str) -> None:
        """Print a message of our own, on a line of its own."""
        with self._lock:
            self._stream.write("\n" if self._terminal and self._line_open else self._live.erase())
            self._stream.flush()
            self._line_open = self._line_open and not self._terminal
            say(message)
            self._stream.write(self._live.draw())
            self._stream.flush()

    def finish(self) -> None:
        """Print the rows that were held, and the lines that never got their newline."""
        with self._lock:
            for name, decoder in self._decoders.items():
                self._put(name, decoder.decode(b"", final=True))
                if self._labelled:
                    self._print(name, self._screens[name].finish())
            if self._line_open:
                self._stream.write("\n")
            self._line_open = False
            self._decoders.clear()
            self._screens.clear()
            if self._timer:
                self._timer.cancel()
                self._timer = None
            self._stream.flush()

    def _put(self, name: str, text: str) -> None:
        if not self._labelled:
            self._stream.write(text)
            self._line_open = not text.endswith("\n") if text else self._line_open
            return
        screen = self._screens[name]
        self._print(name, screen.write(text, 0 if self._in_turn else time.monotonic()))
        if not (self._in_turn or self._timer or screen.due is None):
            self._start_timer()

    def _print(self, name: str, lines: str) -> None:
        label = self._label(name)
        if lines:
            lines = label + lines.replace("\n", f"\n{label}").removesuffix(label)
        if self._terminal:
            self._live.set(label, self._screens[name].held)
            lines = self._live.erase() + lines + self._live.draw()
        self._stream.write(lines)

    def _start_timer(self) -> None:
        self._timer = threading.Timer(_TICK_SECONDS, self._print_due)
        self._timer.daemon = True
        self._timer.start()

    def _print_due(self) -> None:
        # If the output is closed, the next `write` reports it.
        with self._lock, contextlib.suppress(OSError):
            if self._timer is not threading.current_thread():
                return  # cancelled while it waited for the lock
            self._timer = None
            now = time.monotonic()
            for name, screen in self._screens.items():
                shown = self._terminal and self._live.shows_all(self._label(name))
                if lines := screen.release_due(now - _SHOWN_SECONDS if shown else now):
                    self._print(name, lines)
            self._stream.flush()
            if any(screen.due is not None for screen in self._screens.values()):
                self._start_timer()

    def _label(self, name: str) -> str:
        if name not in self._labels:
            label = f"[{name}]"
            if self._terminal and not os.environ.get("NO_COLOR"):
                label = f"\x1b[{_COLOURS[len(self._labels) % len(_COLOURS)]}m{label}\x1b[0m"
            self._labels[name] = f"{label} "
        return self._labels[name]
