"""Puts a replica's end into words: its exit, and the error at the end of its log."""

import re
import signal
from collections.abc import Sequence

from oarlock._model.job import ReplicaState

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TRACEBACK = "Traceback (most recent call last):"
_BAR_AFTER_HEADING = re.compile(rf"(?<={re.escape(_TRACEBACK)}).*")
_MAX_LINES = 4
_MAX_CHARACTERS = 600
# An exception with more than this after it was handled, and the program went on.
_MAX_AFTER_EXCEPTION = 40


def readable_lines(data: bytes) -> list[str]:
    """Lines as a terminal would leave them: no colours, and only a progress bar's last state."""
    from oarlock._files.screen import shown_lines

    shown = (_ESCAPES.sub("", line).rstrip() for line in shown_lines(data.decode(errors="replace")))
    # A traceback that begins on top of a progress bar leaves the bar's end beside its heading.
    return [_BAR_AFTER_HEADING.sub("", line) for line in shown if line.strip()]


def last_exception(lines: Sequence[str]) -> str | None:
    """The message of the Python traceback that ends the log, with or without line prefixes."""
    start = next((n for n in reversed(range(len(lines))) if lines[n].endswith(_TRACEBACK)), None)
    if start is None:
        return None
    prefix = lines[start].removesuffix(_TRACEBACK)
    if not all(line.startswith(prefix) for line in lines[start + 1 : start + 2]):
        prefix = ""  # it was an unfinished progress bar
    body = [line.removeprefix(prefix) for line in lines[start + 1 :] if line.startswith(prefix)]
    first = next((n for n, line in enumerate(body) if not line[:1].isspace()), None)
    if first is None or len(body) - first > _MAX_AFTER_EXCEPTION:
        return None
    return _join(body[first : first + _MAX_LINES])


def last_lines(lines: Sequence[str]) -> str:
    return _join([line[-_MAX_CHARACTERS // _MAX_LINES :] for line in lines[-_MAX_LINES:]])


def describe_exit(replica: ReplicaState) -> str:
    code = replica.exit_code
    if code is None:
        return replica.reason or "failed"
    text = f"exited with code {code}"
    if replica.signal:
        text = f"was killed by {replica.signal} (exit code {code})"
    elif code - 128 in range(1, 16):  # how a shell reports its child's signal
        text += f" ({signal.Signals(code - 128).name})"
    return f"{text}, {replica.reason}" if replica.reason else text


def _join(lines: Sequence[str]) -> str:
    text = " | ".join(line.strip() for line in lines)
    return text if len(text) <= _MAX_CHARACTERS + 20 else f"{text[:_MAX_CHARACTERS]}..."
