"""Reads what replicas used. It lies beside their logs: older releases refuse new record keys."""

import os
import re
from collections.abc import Iterator

from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._model.info import Usage

_MAX_ATTEMPTS = 100


def usage_of(host: Host, job: JobRecord) -> Iterator[Usage]:
    """Of its latest attempts, oldest first."""
    for number in range(max(0, job.attempt - _MAX_ATTEMPTS) + 1, job.attempt + 1):
        folder = os.path.join(host.home.jobs, job.id, f"attempt-{number}")
        for name, role in job.spec.roles.items():
            paths = (f"{folder}/{name}-{index}/usage" for index in range(role.bounds[1]))
            if found := [*filter(None, map(_read, paths))]:
                seconds, peaks = zip(*found, strict=True)
                yield Usage(
                    attempt=number,
                    role=name,
                    replicas=len(found),
                    cpu_time=round(sum(seconds), 2),
                    peak_memory=max(peaks),
                )


def _read(path: str) -> tuple[float, int] | None:
    try:
        with open(path, "rb") as file:
            match = re.fullmatch(rb"(\d{1,15}(?:\.\d+)?) (\d{1,18})\s*", file.read(100))
    except OSError:
        return None
    return (float(match[1]), int(match[2])) if match else None
