"""What a job's attempts used. It is a file, since older releases refuse new keys in a record."""

import contextlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock._model.info import Usage

if TYPE_CHECKING:
    from oarlock._model.attempt import Job

_FILE = "usage.jsonl"


def record_usage(job: "Job") -> None:
    """Sum up the replicas of an attempt that has been released. It may be repeated."""
    lines = []
    for role, size in job.sizes.items():
        paths = (job.replica_folder(f"{role}-{index}") / "usage" for index in range(size))
        if found := [*filter(None, map(_read, paths))]:
            seconds, peaks = zip(*found, strict=True)
            used = [job.attempt, role, len(found), round(sum(seconds), 2), max(peaks)]
            lines.append(f"{json.dumps(used)}\n")
    if lines:
        with contextlib.suppress(OSError), (job.folder / _FILE).open("a") as file:
            file.write("".join(lines))


def read_usage(job_folder: str) -> tuple[Usage, ...]:
    found = {}
    with contextlib.suppress(OSError), open(f"{job_folder}/{_FILE}", "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # a full disk cut it short
                attempt, role, replicas, seconds, peak = json.loads(line)
                found[attempt, role] = Usage(
                    attempt=attempt,
                    role=role,
                    replicas=replicas,
                    cpu_time=seconds,
                    peak_memory=peak,
                )
    return tuple(found.values())


def _read(path: Path) -> tuple[float, int] | None:
    try:
        with path.open("rb") as file:
            match = re.fullmatch(rb"(\d{1,15}(?:\.\d+)?) (\d{1,18})\s*", file.read(100))
    except OSError:
        return None
    return (float(match[1]), int(match[2])) if match else None
