"""Reads the logs of a job's replicas."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from oarlock._files.logs import LogFile
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._model.errors import InputError, NotFoundError, quote, suggest
from oarlock._model.log import LogChunk, LogPage, LogRequest


class AttemptLogs:
    """The logs of one attempt, by default the latest, with a cursor in each."""

    def __init__(self, host: Host, job: JobRecord, number: int | None, replica: str | None) -> None:
        check_replica(job, replica)
        number = max(1, job.attempt) if number is None else number
        if not 1 <= number <= max(1, job.attempt):
            raise InputError(f"{job.id} has no attempt {number}; its latest is {job.attempt}")
        past = host.store.attempt(job.id, number) if number != job.attempt else None
        sizes = past.sizes if past else job.sizes
        self.number = number
        self.page = _reader(host, replace(job, attempt=number, sizes=sizes))
        names = [f"{role}-{index}" for role, size in sizes.items() for index in range(size)]
        self.cursors = {name: 0 for name in names if replica in (None, name)}
        self._ends: dict[str, int] = {}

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


def _reader(host: Host, job: JobRecord) -> Callable[[LogRequest], LogPage]:
    if job.log_files:
        folder = host.home.job_folder(job.id) / f"attempt-{job.attempt}"
        return lambda request: LogFile(folder / request.replica).read(request)
    job = replace(job, spec=host.store.find(job.id).spec)  # it may have been only peeked at
    return partial(host.plugins.handler(job).get_log, host.attempt(job))


def check_replica(job: JobRecord, replica: str | None) -> None:
    largest = {name: role.bounds[1] for name, role in job.spec.roles.items()}
    names = [f"{role}-{index}" for role, size in largest.items() for index in range(size)]
    if replica is not None and replica not in names:
        shown = [name for name in names if int(name.rpartition("-")[2]) < 4]
        hint = suggest(replica, shown, "replicas" if shown == names else "among its replicas")
        raise NotFoundError(f"{job.id} has no replica {quote(replica)}; {hint}")
