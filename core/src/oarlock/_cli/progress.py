"""What `run` shows of a sweep or a pipeline, whose logs would be too many to read."""

import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence

from oarlock._cli import output
from oarlock._cli.verdicts import Verdicts
from oarlock._client.client import Client
from oarlock._model.errors import NotFoundError
from oarlock._model.info import JobInfo
from oarlock._model.job import JobStatus
from oarlock._model.sweep import describe_counts

_STATUSES = {status.value: status for status in JobStatus}
_PAGE = 1000
_MAX_LINES = 20


class Progress:
    """Follows the home's events, so its cost does not grow with the jobs that wait."""

    def __init__(self, client: Client, jobs: Sequence[JobInfo]) -> None:
        self._client, self._total = client, len(jobs)
        self._live = {job.id: job.status for job in jobs}
        self._counts = Counter[str](self._live.values())
        self._verdicts = Verdicts(client, jobs)
        self._ended: dict[str, JobInfo] = {}
        self._terminal = output.is_terminal(sys.stderr)
        self._began, self._lines = time.time(), 0

    def wait(self) -> dict[str, JobInfo]:
        """Each job as it ended. One that was deleted is left out."""
        quiet_since = time.monotonic()
        try:
            cursor = next((e.id for e in self._client.events(next(iter(self._live)), limit=1)), 0)
            while self._live:
                events = self._client.events(after=cursor, limit=_PAGE)
                for event in events:
                    cursor = event.id
                    if event.job in self._live and event.type in _STATUSES:
                        self._note(event.job, _STATUSES[event.type])
                    elif event.job in self._live and event.type == "problem":
                        self._erase()
                        output.warn(f"{event.job}: {event.message}")
                    if event.job in self._live:
                        quiet_since = time.monotonic()
                if (quiet := time.monotonic() - quiet_since) > 1:
                    self._drop_deleted()
                self._draw()
                time.sleep(
                    0 if len(events) == _PAGE or not self._live else min(0.04 + quiet / 5, 1)
                )
        finally:
            self._erase()
        return self._ended

    def _note(self, job_id: str, status: JobStatus) -> None:
        self._counts[self._live[job_id]] -= 1
        self._counts[status] += 1
        self._live[job_id] = status
        if not status.final:
            return
        del self._live[job_id]
        self._erase()
        try:
            self._ended[job_id] = self._client.status(job_id)
            self._verdicts.say(self._ended[job_id])
        except NotFoundError:
            output.say(f"job {job_id} was deleted")
        lines = (self._total - len(self._live)) * _MAX_LINES // self._total
        if lines > self._lines and self._live and not self._terminal:
            self._lines = lines
            output.say(self._summary())

    def _drop_deleted(self) -> None:
        """A deleted job takes its events with it."""
        for job_id in [*self._live]:
            try:
                self._client.status(job_id)
                return
            except NotFoundError:
                self._note(job_id, JobStatus.TERMINATED)

    def _summary(self) -> str:
        done = f"{self._total - len(self._live):,} of {self._total:,} done"
        return f"{done} after {output.span(self._began)}: {describe_counts(self._counts)}"

    def _draw(self) -> None:
        if self._terminal:
            line = self._summary()[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}\r", end="", file=sys.stderr, flush=True)

    def _erase(self) -> None:
        if self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
