"""One thread that follows all of an executor's jobs, through the home's events."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock import Client, JobStatus, NotFoundError, UnavailableError
from oarlock_experiments._functions import outcomes
from oarlock_experiments._functions.future import JobFuture
from oarlock_experiments._functions.payload import Payload

_STATUSES = {status.value: status for status in JobStatus}
_LIVE = [status for status in JobStatus if not status.final]
_PAGE = 1000
_SLOWEST_POLL = 1.0
_RETRY_SECONDS = 2.0


@dataclass
class _Batch:
    """Jobs that were submitted together. `left` of them still need the payload."""

    sweep: str
    payload: Payload
    left: int


@dataclass
class _Call:
    future: JobFuture[Any]
    batch: _Batch
    last_change: int = 0  # events are read again when jobs are added


class Watcher:
    """Its thread lives only while a job does. It is no daemon, so the program waits for it."""

    def __init__(self, client: Client, warn: Callable[[str], None]) -> None:
        self._client, self._warn = client, warn
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closing = False
        self._calls: dict[str, _Call] = {}
        self._rewind: list[int] = []
        # The rest is the thread's own.
        self._cursor = 0
        self._ended: dict[str, float] = {}  # when to fetch each
        self._deleted: dict[str, int] = {}  # how many points each sweep is known to have lost

    def add(
        self, futures: Sequence[JobFuture[Any]], sweep: str, payload: Payload, after: int
    ) -> None:
        """`after` is the id of an event from before they were submitted."""
        batch = _Batch(sweep, payload, len(futures))
        with self._changed:
            self._calls |= {future.job_id: _Call(future, batch) for future in futures}
            self._rewind.append(after)
            self._changed.notify_all()
            if self._thread is None:
                self._cursor = after
                self._thread = threading.Thread(target=self._run, name="oarlock", daemon=False)
                self._thread.start()

    def futures(self) -> list[JobFuture[Any]]:
        """Those whose jobs have not ended, oldest first."""
        with self._changed:
            return [call.future for call in self._calls.values()]

    def close(self, *, wait: bool) -> None:
        """Close the client once the jobs have ended."""
        with self._changed:
            self._closing = True
            if wait and self._thread is not threading.current_thread():
                self._changed.wait_for(lambda: self._thread is None)
            if self._thread is None:
                self._client.close()

    def _run(self) -> None:
        active_at = checked_at = time.monotonic()
        pause = 0.0
        while True:
            with self._changed:
                if self._calls and not self._rewind:
                    self._changed.wait(pause)
                if not self._calls:
                    self._thread = None
                    self._changed.notify_all()
                    return self._client.close() if self._closing else None
                if self._rewind:
                    self._cursor, active_at = min(self._cursor, *self._rewind), time.monotonic()
                    self._rewind.clear()
                    self._deleted.clear()
            try:
                if self._read_events():
                    active_at = time.monotonic()
                if time.monotonic() - checked_at > _SLOWEST_POLL:
                    self._find_deleted()
                    checked_at = time.monotonic()
                self._collect()
                pause = min(0.02 + (time.monotonic() - active_at) / 10, _SLOWEST_POLL)
            except UnavailableError as error:
                self._warn(f"{error}; the jobs go on, and their futures wait")
                pause = _RETRY_SECONDS
            except Exception as error:
                self._give_up(error)

    def _read_events(self) -> bool:
        """Whether any was about these jobs."""
        ours = False
        while True:
            events = self._client.events(after=self._cursor, limit=_PAGE)
            for event in events:
                self._cursor, call = event.id, self._calls.get(event.job or "")
                if call is None:
                    continue
                ours = True
                if event.type == "problem":
                    self._warn(f"{event.job}: {event.message}")
                elif (status := _STATUSES.get(event.type)) and event.id > call.last_change:
                    call.last_change = event.id
                    call.future._observe(status)
                    if status.final:
                        self._ended[call.future.job_id] = 0
            if len(events) < _PAGE:
                return ours

    def _find_deleted(self) -> None:
        """A deleted job takes its events with it, but its sweep is then a point short."""
        with self._changed:
            sweeps = {job_id: call.batch.sweep for job_id, call in self._calls.items()}
        for sweep in set(sweeps.values()):
            live = set[str]()
            with contextlib.suppress(NotFoundError):
                info = self._client.sweep(sweep)
                if (lost := info.size - sum(info.counts.values())) == self._deleted.get(sweep, 0):
                    continue
                live = {j.id for j in self._client.list(sweep=sweep, statuses=_LIVE, limit=None)}
                self._deleted[sweep] = lost
            for job_id in sweeps.keys() - live:
                if sweeps[job_id] == sweep:
                    self._ended.setdefault(job_id, 0)

    def _collect(self) -> None:
        for job_id in [one for one, due in self._ended.items() if due <= time.monotonic()]:
            call, outcome = self._calls[job_id], outcomes.Outcome()
            try:
                if not call.future.cancelled():
                    outcome = outcomes.fetch(self._client, self._client.status(job_id))
            except NotFoundError:
                outcome = outcomes.deleted(job_id)
            except UnavailableError as error:
                self._warn(f"cannot fetch a result yet: {error}")
                self._ended[job_id] = time.monotonic() + _RETRY_SECONDS
                continue
            except Exception as error:
                outcome = _failure(f"cannot fetch the result of job {job_id}", error)
            call.batch.left -= 1
            if not call.batch.left:
                call.batch.payload.remove()
            self._finish(call.future, outcome)

    def _give_up(self, error: Exception) -> None:
        """The payloads stay, as the jobs may still need them."""
        for future in self.futures():
            message = f"cannot follow job {future.job_id}, which may still run"
            self._finish(future, _failure(message, error))

    def _finish(self, future: JobFuture[Any], outcome: outcomes.Outcome) -> None:
        future._finish(outcome)
        self._ended.pop(future.job_id, None)
        with self._changed:
            del self._calls[future.job_id]


def _failure(message: str, cause: Exception) -> outcomes.Outcome:
    error = outcomes.JobError(f"{message}: {cause}")
    error.__cause__ = cause
    return outcomes.Outcome(error=error)
