"""Results go to standard output, and all else to standard error. Only a terminal gets style."""

import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from typing import TextIO

from oarlock._model.text import plain

_STYLES = {
    **dict.fromkeys(("running", "open", "ok"), "green"),
    "succeeded": "bold green",
    **dict.fromkeys(("failed", "unavailable", "problem"), "bold red"),
    **dict.fromkeys(("queued", "pending", "restarting", "scaling", "closing"), "yellow"),
    **dict.fromkeys(("suspended", "terminating", "terminated", "closed", "disabled"), "dim"),
}


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def say(message: str) -> None:
    print(f"oarlock: {message}", file=sys.stderr, flush=True)


_warned: set[str] = set()


def warn(message: str) -> None:
    _warned.add(message)
    say(f"warning: {message}")


def has_warned(message: str) -> bool:
    """With or without a file's name before it."""
    return any(earlier.endswith(message) for earlier in _warned)


def print_json(value: object) -> None:
    print(json.dumps(plain(value), indent=2))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """The last column may be long. With no `headings`, the first column labels each row."""
    cells = [[_cell(value) for value in row] for row in rows]
    if is_terminal(sys.stdout):
        _print_styled(headings, cells)
        return
    lines = [[*headings], *cells] if headings else cells
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_wide_table(headings: Sequence[str], rows: Sequence[Sequence[object]], long: int) -> None:
    """On a terminal that is too narrow, the last `long` columns go on lines below their row."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(headings, *cells, strict=True)]
    room = shutil.get_terminal_size().columns + 2
    beside = len(headings)
    while is_terminal(sys.stdout) and sum(widths[:beside]) > room and beside > len(headings) - long:
        beside -= 1
    if beside == len(headings):
        print_table(headings, rows)
        return
    from rich.console import Console
    from rich.padding import Padding
    from rich.text import Text

    console = Console(highlight=False)
    console.print(Text("".join(map(str.ljust, headings[:beside], widths)).rstrip(), "bold"))
    for row in cells:
        padded = zip(row[:beside], widths, strict=False)
        console.print(Text.assemble(*((c.ljust(n), _STYLES.get(c, "")) for c, n in padded)))
        for cell in row[beside:]:
            if cell != "-":
                console.print(Padding(Text(cell, "dim"), (0, 0, 0, 4), expand=False))


def _cell(value: object) -> str:
    text = "" if value is None else str(value)
    return "".join(c if c.isprintable() else " " for c in text) or "-"


def _print_styled(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=bool(headings), header_style="bold")
    for position, heading in enumerate(headings or ("", "")):
        style = "" if headings or position else "bold"
        table.add_column(heading, no_wrap=position == 0, overflow="fold", style=style)
    for row in rows:
        table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
    Console(highlight=False).print(table)


def moment(timestamp: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp)) if timestamp else ""


def span(start: float | None, end: float | None = None) -> str:
    """From `start` until `end` or now, roughly."""
    if start is None:
        return ""
    seconds = max(0.0, (end or time.time()) - start)
    if seconds < 60:
        return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86400)
    if days:
        return f"{days}d{hours % 24}h"
    return f"{hours}h{minutes % 60}m" if hours else f"{minutes}m{int(seconds % 60)}s"
