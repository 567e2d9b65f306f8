"""Reads and follows the logs of a job's replicas."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from oarlock._client.connection import Connection
from oarlock._host.host import Host
from oarlock._host.record import JobRecord
from oarlock._model.errors import InputError, NotFoundError, quote, suggest
from oarlock._model.log import LogPage, LogRequest


@dataclass(frozen=True, kw_only=True)
class LogChunk:
    """Output of one replica; it may end mid-line. `dropped` bytes before it were rotated away."""

    replica: str
    attempt: int
    data: bytes
    dropped: int = 0


class AttemptLogs:
    """The logs of one attempt, with a cursor in each."""

    def __init__(self, host: Host, job: JobRecord, number: int, replica: str | None) -> None:
        if not 1 <= number <= max(1, job.attempt):
            raise InputError(f"{job.id} has no attempt {number}; its latest is {job.attempt}")
        past = host.store.attempt(job.id, number) if number != job.attempt else None
        sizes = past.sizes if past else job.sizes
        self.number = number
        self._job = host.attempt(replace(job, attempt=number, sizes=sizes))
        self._handler = host.handler(job)
        names = [f"{role}-{index}" for role, index in self._job.members()]
        self.cursors = {name: 0 for name in names if replica in (None, name)}
        self._ends: dict[str, int] = {}

    def page(self, request: LogRequest) -> LogPage:
        return self._handler.get_log(self._job, request)

    def select(self, *, head: int | None, tail: int | None, page: int) -> None:
        """Narrow each log to one page of lines."""
        for name in self.cursors:
            if tail is not None:
                end = self._back(name, None, tail * (page - 1))
                self.cursors[name] = self._back(name, end, tail)
                if page > 1:
                    self._ends[name] = end
            elif head is not None:
                self.cursors[name] = self._forward(name, 0, head * (page - 1))
                self._ends[name] = self._forward(name, self.cursors[name], head)

    def read_all(self) -> Iterator[LogChunk]:
        """Each replica's log in turn, up to where it ends now."""
        for name in self.cursors:
            self._ends.setdefault(name, self._back(name, None, 0))
            while chunk := self._next(name):
                yield chunk

    def read_round(self) -> list[LogChunk]:
        """At most a page from each replica, so that a noisy one cannot hide the others."""
        return [chunk for name in self.cursors if (chunk := self._next(name))]

    def _next(self, name: str) -> LogChunk | None:
        cursor = self.cursors[name]
        page = self.page(LogRequest(replica=name, cursor=cursor))
        data = page.data[: max(0, self._ends.get(name, page.end) - page.start)]
        if not data:
            return None
        self.cursors[name] = page.start + len(data)
        return LogChunk(replica=name, attempt=self.number, data=data, dropped=page.start - cursor)

    def _forward(self, name: str, cursor: int, lines: int) -> int:
        while lines > 0:
            page = self.page(LogRequest(replica=name, cursor=cursor, lines=lines))
            cursor = page.end
            lines -= page.data.count(b"\n") if page.has_next_page else lines
        return cursor

    def _back(self, name: str, cursor: int | None, lines: int) -> int:
        while True:
            request = LogRequest(replica=name, position="end", cursor=cursor, lines=lines)
            page = self.page(request)
            if not page.has_next_page or len(page.data) < request.max_bytes:
                return page.start
            # The page was cut by size. One byte of overlap shows whether that was between lines.
            lines -= page.data.count(b"\n", 0, -1)
            cursor = page.start + 1


def check_replica(job: JobRecord, replica: str | None) -> None:
    largest = {name: role.bounds[1] for name, role in job.spec.roles.items()}
    names = [f"{role}-{index}" for role, size in largest.items() for index in range(size)]
    if replica is not None and replica not in names:
        shown = [name for name in names if int(name.rpartition("-")[2]) < 4]
        hint = suggest(replica, shown, "replicas" if shown == names else "among its replicas")
        raise NotFoundError(f"{job.id} has no replica {quote(replica)}; {hint}")


class Poller:
    """Re-reads a job, quickly after activity and slowly otherwise, and keeps a driver alive."""

    def __init__(self, connection: Connection, job: JobRecord) -> None:
        self._connection = connection
        self._quiet_since = self._woke_at = time.monotonic()
        self.job = job

    def refresh(self) -> bool:
        """True if the job has changed."""
        store = self._connection.host.store
        if store.version(self.job.id) == self.job.version:
            return False
        job = store.get(self.job.id)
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
