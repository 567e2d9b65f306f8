"""Says how jobs ended. A sweep's points share one line, except those that failed."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from oarlock._cli import output
from oarlock._client.client import Client
from oarlock._model.errors import NotFoundError
from oarlock._model.info import JobInfo
from oarlock._model.job import JobStatus
from oarlock._model.sweep import SweepInfo, describe_counts, overall_status

_MAX_NAMED = 20


def verdict(job: JobInfo) -> str:
    took = output.duration(job)
    values = job.point and " ".join(f"{k}={v}" for k, v in job.point.parameters.items())
    text = f"job {job.id}{f' ({values})' if values else ''} {job.status}"
    text += f" after {took}" if took else ""
    if job.warnings and job.status == JobStatus.SUCCEEDED:
        text += ", with a warning" if len(job.warnings) == 1 else ", with warnings"
    return f"{text}: {job.reason}" if job.reason else text


def sweep_name(job: JobInfo) -> str:
    return job.name.rpartition("-")[0]


class Verdicts:
    """`say` is given each of `jobs` once, when it has ended. `sweeps` are theirs, by id."""

    def __init__(self, client: Client, jobs: Sequence[JobInfo], *, warnings: bool = True) -> None:
        points = {job.id: job.point for job in jobs}.values()
        self._sizes = Counter(point.sweep for point in points if point)
        self.sweeps: dict[str, SweepInfo] = {}
        for sweep in self._sizes:
            with contextlib.suppress(NotFoundError):  # it has expired meanwhile
                self.sweeps[sweep] = client.sweep(sweep)
        self._ended = defaultdict[str, Counter[str]](Counter)
        self._warnings, self._warned = warnings, Counter[str]()

    def say(self, job: JobInfo) -> None:
        sweep = job.point.sweep if job.point and self._sizes[job.point.sweep] > 1 else None
        for warning in job.warnings if self._warnings else ():
            self._warned[warning] += sweep is not None
            if sweep is None or self._warned[warning] == 1:
                output.warn(f"{job.id}: {warning}")
        if sweep is None:
            output.say(verdict(job))
            return
        ended = self._ended[sweep]
        ended[job.status] += 1
        most = {JobStatus.FAILED: _MAX_NAMED, JobStatus.TERMINATED: 1}.get(job.status, 0)
        if ended[job.status] <= most:
            output.say(verdict(job))
        if ended.total() == self._sizes[sweep]:
            name, counts = sweep_name(job), describe_counts(ended)
            size = self.sweeps[sweep].size if sweep in self.sweeps else ended.total()
            some = f"{ended.total():,} of the {size:,} jobs of the sweep {name} have ended"
            whole = f"sweep {name} {overall_status(ended)}"
            output.say(f"{whole if ended.total() == size else some}: {counts}")
