"""Prints the output of one replica as it is, and of several as whole, labelled lines."""

import codecs
import os
import re
import shutil
from typing import TextIO

from oarlock._cli.output import is_terminal, say
from oarlock._client.logs import LogChunk
from oarlock._model.quantity import format_size

_COLOURS = (36, 33, 35, 32, 34, 96, 93, 95, 92, 94)
_LONGEST_LINE = 1 << 20
_ERASE_LINE = "\r\x1b[K"
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogPrinter:
    """Among several replicas, a progress bar leaves only its last state.

    On a terminal the newest unfinished line is also shown live, below the rest.
    """

    def __init__(self, stream: TextIO, *, labelled: bool) -> None:
        self._stream = stream
        self._labelled = labelled
        self._terminal = is_terminal(stream)
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self._labels: dict[str, str] = {}
        self._unfinished: dict[str, str] = {}
        self._attempt = 0
        self._line_open = False

    def write(self, chunk: LogChunk) -> None:
        name = chunk.replica
        if chunk.attempt != self._attempt:
            self.finish()
            self._attempt = chunk.attempt
        if chunk.dropped:
            self.say(f"{name}: {format_size(chunk.dropped)} of earlier output was rotated away")
        if name not in self._decoders:
            self._decoders[name] = codecs.getincrementaldecoder("utf-8")("replace")
        self._put(name, self._decoders[name].decode(chunk.data))
        self._stream.flush()

    def say(self, message: str) -> None:
        """Print a message of our own, on a line of its own."""
        if self._terminal and self._line_open:
            self._stream.write(_ERASE_LINE if self._labelled else "\n")
            self._stream.flush()
            self._line_open = False
        say(message)

    def finish(self) -> None:
        """Print the lines that never got their newline."""
        for name, decoder in self._decoders.items():
            self._put(name, decoder.decode(b"", final=True))
            if self._unfinished.get(name):
                self._put(name, "\n")
        if self._line_open and not self._labelled:
            self._stream.write("\n")
        self._line_open = False
        self._decoders.clear()
        self._stream.flush()

    def _put(self, name: str, text: str) -> None:
        if not self._labelled:
            self._stream.write(text)
            self._line_open = not text.endswith("\n") if text else self._line_open
            return
        whole, newline, rest = (self._unfinished.get(name, "") + text).rpartition("\n")
        rest = _last_state(rest) + ("\r" if rest.endswith("\r") else "")
        label = self._label(name)
        out = _ERASE_LINE if self._line_open else ""
        if newline:
            if "\r" in whole:
                whole = "\n".join(map(_last_state, whole.split("\n")))
            out += label + whole.replace("\n", f"\n{label}") + "\n"
        if len(rest) > _LONGEST_LINE:
            out, rest = f"{out}{label}{rest}\n", ""
        self._unfinished[name] = rest
        self._line_open = self._terminal and bool(rest)
        if self._line_open:
            room = max(0, shutil.get_terminal_size().columns - len(name) - 4)
            out += label + _ESCAPES.sub("", rest[:4096].rstrip("\r")).expandtabs()[:room]
        self._stream.write(out)

    def _label(self, name: str) -> str:
        if name not in self._labels:
            label = f"[{name}]"
            if self._terminal and not os.environ.get("NO_COLOR"):
                label = f"\x1b[{_COLOURS[len(self._labels) % len(_COLOURS)]}m{label}\x1b[0m"
            self._labels[name] = f"{label} "
        return self._labels[name]


def _last_state(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]
