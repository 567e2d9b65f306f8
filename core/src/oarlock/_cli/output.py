"""Results go to standard output, and all else to standard error. Only a terminal gets style."""

import json
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence
from typing import Any, TextIO
from unicodedata import east_asian_width

import click

from oarlock._model.info import JobInfo
from oarlock._model.text import plain

_STYLES: dict[str, dict[str, Any]] = {
    word: style
    for words, style in (
        ("running open ok", {"fg": "green"}),
        ("succeeded", {"fg": "green", "bold": True}),
        ("failed unavailable problem", {"fg": "red", "bold": True}),
        ("queued pending restarting scaling closing", {"fg": "yellow"}),
        ("suspended terminating terminated closed disabled", {"dim": True}),
    )
    for word in words.split()
}
_MIN_WRAPPED = 20


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def say(message: str) -> None:
    print(f"oarlock: {message}", file=sys.stderr, flush=True)


_warned: set[str] = set()


def warn(message: str) -> None:
    _warned.add(message)
    say(message if message.startswith("note: ") else f"warning: {message}")


def has_warned(message: str) -> bool:
    """With or without a file's name before it."""
    return any(earlier.endswith(message) for earlier in _warned)


def print_json(value: object) -> None:
    """Print a value as indented JSON, as the built-in commands do for `--json`."""
    print(json.dumps(plain(value), indent=2))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """The last column may be long. With no `headings`, the first column labels each row."""
    print_wide_table(headings, rows, long=0)


def print_wide_table(headings: Sequence[str], rows: Sequence[Sequence[object]], long: int) -> None:
    """On a terminal that is too narrow, the last `long` columns go on lines below their row."""
    lines = [[*headings]] * bool(headings) + [[*map(_cell, row)] for row in rows]
    widths = [max(map(_width, column)) + 2 for column in zip(*lines, strict=True)]
    terminal = is_terminal(sys.stdout)
    columns = shutil.get_terminal_size().columns if terminal else sys.maxsize
    beside = len(widths)
    while sum(widths[:beside]) - 2 > columns and beside > len(widths) - long:
        beside -= 1
    for number, line in enumerate(lines):
        heading = bool(headings) and not number
        *first, last = line[:beside]
        text, indent = "", sum(widths[: beside - 1])
        for at, cell in enumerate(first):
            bold = heading or not (headings or at)
            text += _styled(cell, bold=bold) + " " * (widths[at] - _width(cell))
        parts = _wrapped(last, columns - indent)
        print(text + f"\n{' ' * indent}".join(_styled(part, bold=heading) for part in parts))
        for cell in [] if heading else line[beside:]:
            for part in _wrapped(cell, columns - 4) if cell != "-" else ():
                print(f"    {_styled(part, dim=True)}")


def _cell(value: object) -> str:
    text = "" if value is None else str(value)
    return (
        text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
    ) or "-"


def _width(text: str) -> int:
    return len(text) + (0 if text.isascii() else sum(east_asian_width(c) in "WF" for c in text))


def _wrapped(text: str, width: int) -> list[str]:
    if len(text) <= width or width < _MIN_WRAPPED:
        return [text.rstrip()]
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def _styled(text: str, **style: Any) -> str:
    style = {key: value for key, value in style.items() if value} or _STYLES.get(text, {})
    bare = not style or not is_terminal(sys.stdout) or os.environ.get("NO_COLOR")
    return text if bare else click.style(text, **style)


def moment(timestamp: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp)) if timestamp else ""


def jobs(count: int) -> str:
    return f"{count:,} job{'s' * (count != 1)}"


def span(start: float | None, end: float | None = None) -> str:
    """From `start` until `end` or now, roughly."""
    return "" if start is None else length(max(0.0, (end or time.time()) - start))


def duration(job: JobInfo) -> str:
    if job.ran_for is None:  # an older server does not say
        return span(job.started_at, job.finished_at)
    return length(job.ran_for)


def size(amount: int) -> str:
    """Rounded up, so that it will do as a request."""
    mebibytes = -(-amount >> 20)
    return f"{mebibytes}Mi" if mebibytes < 1024 else f"{-(-mebibytes * 10 >> 10) / 10:g}Gi"


def length(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86400)
    if days:
        return f"{days}d{hours % 24}h"
    return f"{hours}h{minutes % 60}m" if hours else f"{minutes}m{int(seconds % 60)}s"
