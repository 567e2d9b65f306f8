"""Waits for a job, or follows its output and events from one attempt to the next."""

import re
import time
from collections.abc import Callable, Iterator

from oarlock._client.connection import Connection
from oarlock._host.admission.shortfall import Shortfalls
from oarlock._host.attempt.logs import AttemptLogs, check_replica
from oarlock._host.attempt.removal import kept
from oarlock._host.info import job_info
from oarlock._host.store.record import JobRecord
from oarlock._model.errors import InputError, NotFoundError, UnavailableError, quote
from oarlock._model.info import JobInfo
from oarlock._model.job import Event, JobStatus
from oarlock._model.log import LogChunk

_EXPLAIN_SECONDS = 0.5


class Poller:
    """Re-reads a job, quickly after activity and slowly otherwise, and keeps a controller alive."""

    def __init__(self, connection: Connection, job: JobRecord) -> None:
        self._connection = connection
        # Kept, as asking for it inside a transaction would take two locks in the wrong order.
        self._store = connection.host.store
        self._quiet_since = self._woke_at = time.monotonic()
        self.job = job

    def refresh(self) -> bool:
        """True if the job has changed."""
        store = self._store
        if store.version(self.job.id) == self.job.version:
            return False
        job = store.get(self.job.id, peek=True)
        if job is None:
            raise NotFoundError(f"{self.job.id} has been deleted")
        self.job = job
        self.note_activity()
        return True

    def note_activity(self) -> None:
        self._quiet_since = time.monotonic()

    def sleep(self) -> None:
        now = time.monotonic()
        # Never busier than a quarter of a core, however many replicas are being read.
        pause = max(min(0.005 + (now - self._quiet_since) / 20, 0.05), 3 * (now - self._woke_at))
        self._connection.pause(min(pause, 1.0))
        self._woke_at = time.monotonic()


def wait_until(
    connection: Connection,
    job: JobRecord,
    done: Callable[[JobRecord], bool] = lambda job: job.status.final,
    timeout: float | None = None,
) -> JobInfo:
    host, poller, problem = connection.host, Poller(connection, job), ""
    deadline = None if timeout is None else time.monotonic() + timeout
    with kept(host, [job.id]):
        while not done(poller.job):
            if poller.job.problem not in ("", problem):
                problem = poller.job.problem
                connection.warn(f"{job.id}: {problem}")
            if deadline is not None and time.monotonic() >= deadline:
                connection.ensure_controller()
                raise TimeoutError(f"{job.id} is still {poller.job.status}")
            poller.sleep()
            poller.refresh()
    return job_info(host, poller.job)


class Follower:
    """Output and events, as `Client.follow` describes them."""

    def __init__(
        self,
        connection: Connection,
        job: str,
        *,
        replica: str | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        from_start: bool = False,
    ) -> None:
        self._host = connection.host if from_start else connection.tended_host()
        record = self._host.store.find(job, peek=True)
        check_replica(record, replica)
        first = 1 if from_start else AttemptLogs(self._host, record, attempt, replica).number
        self._poller = Poller(connection, record)
        self._replica, self._first, self._last, self._tail = replica, first, attempt, tail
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
            events = (
                host.store.events.read(job=job.id, after=self._seen_event) if self._changed else []
            )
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
