"""Follows a job's output and events from one attempt to the next."""

import re
import time
from collections.abc import Iterator

from oarlock._client.connection import Connection
from oarlock._client.logs import AttemptLogs, LogChunk, Poller
from oarlock._host.record import JobRecord
from oarlock._host.removal import kept
from oarlock._host.shortfall import Shortfalls
from oarlock._model.errors import InputError, UnavailableError, quote
from oarlock._model.job import Event, JobStatus

_EXPLAIN_SECONDS = 0.5


class Follower:
    """Output of attempts `first` to `last`, and events, until those attempts or the job end."""

    def __init__(
        self,
        connection: Connection,
        job: JobRecord,
        *,
        replica: str | None,
        first: int,
        last: int | None,
        tail: int | None,
    ) -> None:
        self._host, self._poller = connection.host, Poller(connection, job)
        self._replica, self._first, self._last, self._tail = replica, first, last, tail
        self._logs: AttemptLogs | None = None
        self._number, self._seen_event, self._changed = first, 0, True
        self._explain_at, self._explained = time.monotonic() + _EXPLAIN_SECONDS, ""
        self._idle = self.done = False

    def __iter__(self) -> Iterator[LogChunk | Event]:
        with kept(self._host, [self._poller.job.id]):
            while not self.done:
                yield from self.poll()
                if self._idle:
                    self._poller.sleep()

    @property
    def position(self) -> str:
        """For `seek`: just after all that `poll` has returned."""
        cursors = self._logs.cursors.values() if self._logs else ()
        return ".".join(map(str, [self._first, self._number, self._seen_event, *cursors]))

    def seek(self, position: str) -> None:
        wrong = InputError(f"{quote(position)} is not a position in this job's logs")
        if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]{1,15}){2,}", position):
            raise wrong
        self._first, self._number, self._seen_event, *cursors = map(int, position.split("."))
        if not 1 <= self._number <= max(1, self._poller.job.attempt):
            raise wrong
        if cursors:
            self._logs = AttemptLogs(self._host, self._poller.job, self._number, self._replica)
            if len(cursors) != len(self._logs.cursors):
                raise wrong
            self._logs.cursors = dict(zip(self._logs.cursors, cursors, strict=True))

    def poll(self) -> list[LogChunk | Event]:
        """What has come since the last call. Never waits."""
        host, number = self._host, self._number
        # The state is read before the logs, so nothing written before the end is missed.
        with host.store.transaction(write=False):
            self._changed |= self._poller.refresh()
            job = self._poller.job
            events = host.store.events(job=job.id, after=self._seen_event) if self._changed else []
        over, self._idle = job.attempt > number or not job.open, False
        chunks = self._read(job, over=over)
        found: list[LogChunk | Event] = [*chunks]
        if chunks:
            self._poller.note_activity()
            if over or max(len(chunk.data) for chunk in chunks) > 1 << 14:
                return found
        for event in events:
            if event.attempt <= number:
                self._seen_event = event.id
                if event.attempt >= self._first - 1:
                    found.append(event)
        self._changed = False
        if over and self._logs and number == self._last:
            self.done = True
        elif job.attempt > number:
            self._number, self._logs, self._changed = number + 1, None, True
        elif job.status.final:
            self.done = True
        else:
            self._idle = True
            found += self._explain(job)
        return found

    def _read(self, job: JobRecord, *, over: bool) -> list[LogChunk]:
        if self._logs is None and job.attempt >= self._number:
            self._logs = AttemptLogs(self._host, job, self._number, self._replica)
            tail = self._tail if self._number == self._first else None
            self._logs.select(head=None, tail=tail, page=1)
        try:
            return self._logs.read_round() if self._logs else []
        except UnavailableError:
            if over:
                raise
            return []  # the job's own events say why

    def _explain(self, job: JobRecord) -> list[Event]:
        if job.status != JobStatus.QUEUED or time.monotonic() < self._explain_at:
            return []
        self._explain_at = time.monotonic() + _EXPLAIN_SECONDS
        reason = Shortfalls(self._host).explain(job)
        if reason == self._explained:
            return []
        self._explained = reason
        return [Event(time=self._host.clock(), type="waiting", message=reason, job=job.id)]
