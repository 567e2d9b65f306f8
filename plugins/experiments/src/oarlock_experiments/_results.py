"""A row for each job: its parameters, status, duration and metrics."""

import csv
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from oarlock import Client, InputError, JobInfo, OarlockError, print_table
from oarlock_experiments import _metrics

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?\b(?i:nan|inf)\b", re.ASCII)
_MAX_LINE = 1 << 16
_OWN = ("id", "name", "status", "duration")


@dataclass(kw_only=True)
class Row:
    id: str
    name: str
    status: str
    duration: float | None
    parameters: Mapping[str, str]
    metrics: _metrics.Numbers


def _row(job: JobInfo, metrics: _metrics.Numbers) -> Row:
    took = job.ran_for
    if took is None and job.started_at:  # from an older server
        took = (job.finished_at or time.time()) - job.started_at
    values = job.point.parameters if job.point else {}
    return Row(
        id=job.id,
        name=job.name,
        status=job.status,
        duration=took and round(took, 3),
        parameters=values,
        metrics=metrics,
    )


def write_results(folder: Path, points: Sequence[JobInfo]) -> None:
    """`results.json`, from the points' outputs in `folder`."""
    rows = []
    for job in points:
        path = folder / job.name.replace("/", "_") / _metrics.FILE
        try:
            if not path.resolve().is_relative_to(folder.resolve()):
                raise OarlockError("it is a link to another's file")
            with path.open("rb") as file:
                metrics = _metrics.parse(file.read(_metrics.MAX_BYTES + 1))
        except (OSError, OarlockError):  # the job that reads this finds the cause in the folder
            metrics = {}
        rows.append(asdict(_row(job, metrics)))
    (folder / "results.json").write_text(json.dumps(rows, indent=2), "utf-8")


def collect(
    client: Client,
    jobs: Sequence[JobInfo],
    patterns: Mapping[str, re.Pattern[str]],
    warn: Callable[[str], None],
) -> list[Row]:
    started = [job.id for job in jobs if job.attempt]
    found: dict[str, Any] = {}
    for at in range(0, len(started), _metrics.MAX_JOBS):
        found |= client.call("metrics", jobs=started[at : at + _metrics.MAX_JOBS])
    rows, problems = [], dict[str, list[str]]()
    for job in jobs:
        metrics = found.get(job.id, {}).get("metrics", {})
        if problem := found.get(job.id, {}).get("problem"):
            problems.setdefault(problem, []).append(job.name)
        if patterns and job.attempt:
            metrics |= _from_logs(client, job, patterns, problems)
        rows.append(_row(job, metrics))
    for problem, (first, *others) in [*problems.items()][:10]:
        warn(f"{first}{f' and {len(others):,} more' if others else ''}: {problem}")
    for key in patterns:
        if started and not any(key in row.metrics for row in rows):
            warn(f"--metric {key}: no log has a number that matches {patterns[key].pattern}")
    return rows


def _from_logs(
    client: Client,
    job: JobInfo,
    patterns: Mapping[str, re.Pattern[str]],
    problems: dict[str, list[str]],
) -> _metrics.Numbers:
    """Each pattern's last match in the first replica that has one."""
    texts: dict[str, tuple[str, str]] = {}
    for replica, line in _lines(client, job):
        for key, pattern in patterns.items():
            for match in pattern.finditer(line):
                if texts.get(key, (replica,))[0] == replica:
                    texts[key] = (replica, _number_in(match))
    metrics: _metrics.Numbers = {}
    for key, (_, text) in texts.items():
        if _NUMBER.fullmatch(text):
            number = int(text) if re.fullmatch(r"[-+]?\d{1,18}", text) else float(text)
            metrics[key] = number if math.isfinite(number) else None
        else:
            problems.setdefault(f"--metric {key}: {text[:60]!r} is not a number", []).append(
                job.name
            )
    return metrics


def _number_in(match: re.Match[str]) -> str:
    """Its group; or, with none, its last number."""
    if not match.re.groups:
        return str((_NUMBER.findall(match[0]) or [match[0]])[-1])
    text = next((group for group in match.groups() if group is not None), "").strip()
    return text.rstrip(",;%").removesuffix(".")


def _lines(client: Client, job: JobInfo) -> Iterator[tuple[str, str]]:
    replica, rest = "", b""
    for chunk in client.logs(job.id):
        if chunk.replica != replica:
            yield replica, _plain(rest)
            replica, rest = chunk.replica, b""
        *lines, rest = re.split(rb"[\r\n]", rest[-_MAX_LINE:] + chunk.data)
        yield from ((replica, _plain(line)) for line in lines)
    yield replica, _plain(rest)


def _plain(line: bytes) -> str:
    return _ESCAPES.sub("", line.decode(errors="replace"))


def columns(rows: Sequence[Row]) -> dict[str, Callable[[Row], object]]:
    """By heading. A parameter or a metric whose name is taken gets a prefix."""
    found: dict[str, Callable[[Row], object]] = {}

    def add(heading: str, table: str, key: str) -> None:
        heading = f"{table}.{heading}" if heading in (*found, *_OWN) else heading
        found[heading] = lambda row: getattr(row, table).get(key, "")

    for key in {key: None for row in rows for key in row.parameters}:
        add(key, "parameters", key)
    parameters = dict(found)
    for key in {key: None for row in rows for key in row.metrics}:
        add(key, "metrics", key)
    own: dict[str, Callable[[Row], object]] = {key: attrgetter(key) for key in _OWN}
    return {"id": own["id"], "name": own["name"]} | parameters | own | found


def sort(rows: list[Row], key: str) -> None:
    """Ascending, or descending after a `-`. Numbers go by value, and rows without one go last."""
    known, descending = columns(rows), key.startswith("-")
    name = key.removeprefix("-")
    name = name if name in known else next((k for k in known if k.lower() == name.lower()), name)
    if name not in known:
        raise InputError(f"no row has {name[:60]!r} (keys: {', '.join(known)})", field="--sort")

    def order(row: Row) -> tuple[int, float, str]:
        text = "" if (value := known[name](row)) is None else str(value)
        if _NUMBER.fullmatch(text) and not math.isnan(float(text)):
            return 0, float(text), ""
        return 1, 0, re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)

    rows.sort(key=order, reverse=descending)
    rows.sort(key=lambda row: known[name](row) in (None, ""))


def print_text(rows: Sequence[Row]) -> None:
    known = columns(rows)
    del known["id"]

    def shown(key: str, row: Row) -> object:
        value = known[key](row)
        if key == "duration":
            return row.duration and _duration(row.duration)
        return f"{value:.6g}" if isinstance(value, float) else "nan" if value is None else value

    headings = [key.upper() if key in _OWN else key for key in known]
    print_table(headings, [[shown(key, row) for key in known] for row in rows])


def _duration(seconds: float) -> str:
    """As `list` shows it, but exact enough to compare points."""
    hours, (minutes, rest) = int(seconds // 3600), divmod(int(seconds % 3600), 60)
    if seconds < 60:
        return f"{seconds:.1f}s"
    return f"{hours}h{minutes}m{rest}s" if hours else f"{minutes}m{rest}s"


def print_csv(rows: Sequence[Row]) -> None:
    known, writer = columns(rows), csv.writer(sys.stdout, lineterminator="\r\n")
    writer.writerow(map(_as_text, known))
    writer.writerows([_as_text(cell(row)) for cell in known.values()] for row in rows)


def _as_text(value: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless a ' comes first."""
    text = "" if value is None else str(value)
    formula = text.lstrip()[:1] in (*"=+-@",) or text[:1] in (*"\t\r\n",)
    return (
        f"'{text}"
        if formula and not re.fullmatch(r"[-+]?[0-9.]+([eE][-+]?[0-9]+)?", text)
        else text
    )
