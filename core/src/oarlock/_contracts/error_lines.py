"""Finds the error at the end of a log."""

import re
from collections.abc import Sequence

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TRACEBACK = "Traceback (most recent call last):"
_MOST_LINES = 4
_MOST_CHARACTERS = 600
# An exception with more than this after it was handled, and the program went on.
_MOST_AFTER_EXCEPTION = 40


def readable_lines(data: bytes) -> list[str]:
    """Lines as a terminal would leave them: no colours, and only a progress bar's last state."""
    lines = data.decode(errors="replace").split("\n")
    shown = (_ESCAPES.sub("", line.rstrip().rpartition("\r")[2]) for line in lines)
    return [line for line in shown if line.strip()]


def last_exception(lines: Sequence[str]) -> str | None:
    """The message of the Python traceback that ends the log, with or without line prefixes."""
    start = next((n for n in reversed(range(len(lines))) if lines[n].endswith(_TRACEBACK)), None)
    if start is None:
        return None
    prefix = lines[start].removesuffix(_TRACEBACK)
    body = [line.removeprefix(prefix) for line in lines[start + 1 :] if line.startswith(prefix)]
    first = next((n for n, line in enumerate(body) if not line[:1].isspace()), None)
    if first is None or len(body) - first > _MOST_AFTER_EXCEPTION:
        return None
    return _join(body[first : first + _MOST_LINES])


def last_lines(lines: Sequence[str]) -> str:
    return _join([line[-_MOST_CHARACTERS // _MOST_LINES :] for line in lines[-_MOST_LINES:]])


def _join(lines: Sequence[str]) -> str:
    text = " | ".join(line.strip() for line in lines)
    return text if len(text) <= _MOST_CHARACTERS + 20 else f"{text[:_MOST_CHARACTERS]}..."
