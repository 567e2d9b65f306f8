"""Usage totals, as a table and as CSV."""

import csv
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock import print_table

_NAMES, _HOURS = ("user", "queue"), ("gpu_hours", "cpu_hours")


def print_text(totals: Sequence[Mapping[str, Any]]) -> None:
    rows = [[total[key] for key in (*_NAMES, *_HOURS)] for total in totals]
    if len(rows) > 1:
        rows.append(["(all)", "(all)", *(sum(total[key] for total in totals) for key in _HOURS)])
    if rows:
        shown = [[user, queue, *map(_hours, hours)] for user, queue, *hours in rows]
        print_table(["USER", "QUEUE", "GPU-HOURS", "CPU-HOURS"], shown)


def _hours(hours: float) -> str:
    return "<0.01" if 0 < hours < 0.005 else f"{hours:,.2f}"


def print_csv(totals: Sequence[Mapping[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\r\n")
    writer.writerow([*_NAMES, *_HOURS])
    for total in totals:
        names = (_as_text(total[key]) for key in _NAMES)
        writer.writerow([*names, *(f"{total[key]:.7f}" for key in _HOURS)])


def _as_text(name: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless a ' comes first."""
    return f"'{name}" if name.startswith((*"=+-@", *" \t\r\n")) else name
