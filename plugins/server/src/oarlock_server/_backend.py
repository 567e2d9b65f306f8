"""Carries out a client's verbs through a server's routes."""

import builtins
import itertools
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from oarlock import (
    AttemptInfo,
    Backend,
    Check,
    Event,
    JobInfo,
    JobStatus,
    LogChunk,
    LogPage,
    LogRequest,
    NotFoundError,
    OarlockError,
    PluginInfo,
    QueueInfo,
    QuotaSummary,
    RemoteClient,
    SweepInfo,
)
from oarlock_server import _wire as wire
from oarlock_server._sending import Sending
from oarlock_server._tokens import Token
from oarlock_server._transport import Transport

# Verbs that are one request: its method, path and reply. Other arguments become its query.
_ROUTES: Mapping[str, tuple[str, str, Any]] = {
    "status": ("GET", "{job}", JobInfo),
    "attempts": ("GET", "{job}/attempts", list[AttemptInfo]),
    "resume": ("POST", "{job}/resume", JobInfo),
    "history": ("GET", "/history", list[Any]),
    "plugins": ("GET", "/plugins", list[PluginInfo]),
    "schema": ("GET", "/schemas/{of}", dict[str, Any]),
    "queues.list": ("GET", "/queues", list[QueueInfo]),
    "queues.update": ("PATCH", "{name}", QueueInfo),
    "queues.open": ("POST", "{name}/open", QueueInfo),
    "queues.close": ("POST", "{name}/close", QueueInfo),
    "queues.delete": ("DELETE", "{name}", None),
}


class HttpBackend(Backend):
    """A verb is in `_ROUTES`, is a method here or in `Sending`, or else is a plugin's."""

    def __init__(self, transport: Transport, files: RemoteClient) -> None:
        self._transport = transport
        self._call = transport.call
        sending = Sending(transport, files)
        methods: Sequence[Callable[..., Any]] = (
            *(sending.validate, sending.dry_run, sending.submit, sending.rerun),
            *(
                self.list,
                self.events,
                self.logs,
                self.read_log,
                self.follow,
                self.wait,
                self.outputs,
            ),
            *(self.stop, self.abandon, self.delete, self.update, self.scale, self.suspend),
            *(self.sweep, self.sweeps, self.read_files, sending.forecast, self.nodes, self.doctor),
        )
        self._methods = {method.__name__: method for method in methods}
        self._methods["queues.create"] = self._create_queue

    def call(self, verb: str, /, **arguments: Any) -> Any:
        if verb in self._methods:
            return self._methods[verb](**arguments)
        if verb not in _ROUTES:
            return self._call(Any, "POST", resource_path("verb", verb), body=arguments)
        method, path, reply = _ROUTES[verb]
        parts: Mapping[str, Any] = {
            "job": self._path,
            "name": partial(resource_path, "queue"),
            "of": str,
        }
        path = path.format_map({k: f(arguments.pop(k)) for k, f in parts.items() if k in arguments})
        return self._call(reply, method, path, body=arguments.pop("settings", None), **arguments)

    def user(self) -> str:
        me: Token = self._call(Token, "GET", "/whoami")
        return me.user

    def close(self) -> None:
        self._transport.close()

    # Looking

    def list(
        self,
        statuses: Collection[JobStatus],
        labels: Mapping[str, str | None] | None,
        limit: int | None,
        before: str | None,
        fold: bool = False,
        **query: Any,
    ) -> builtins.list[JobInfo]:
        query["status"] = [*map(str, statuses)]
        query["label"] = [k if v is None else f"{k}={v}" for k, v in (labels or {}).items()]
        query["fold"] = fold or None  # an older server would warn of it
        jobs: builtins.list[JobInfo] = []
        while most := _next_page(limit, len(jobs)):
            page = self._call(wire.JobPage, "GET", "/jobs", limit=most, before=before, **query)
            jobs += page.jobs
            if not (before := page.next):
                break
        return jobs

    def sweep(self, name: str) -> SweepInfo:
        found: SweepInfo = self._call(builtins.list[SweepInfo], "GET", "/sweeps", name=name)[0]
        return found

    def sweeps(self, limit: int | None) -> builtins.list[SweepInfo]:
        with suppress(NotFoundError):  # an older server
            return [*self._call(builtins.list[SweepInfo], "GET", "/sweeps", limit=limit)]
        return []

    def read_files(self, job: str, path: str) -> Iterator[bytes]:
        chunks = self._transport.download(f"{self._path(job)}/files", path=path)
        return itertools.chain([next(chunks, b"")], chunks)  # so that this call refuses bad input

    def events(
        self, job: str | None, after: int, limit: int | None, newest: bool
    ) -> builtins.list[Event]:
        if newest and limit and limit > wire.MAX_JOBS:
            return self.events(job, after, None, False)[-limit:]
        events: builtins.list[Event] = []
        query = {"job": job, "newest": newest and limit is not None}
        while most := _next_page(limit, len(events)):
            page = self._call(
                builtins.list[Event], "GET", "/events", after=after, limit=most, **query
            )
            events += page
            if len(page) < most:
                break
            after = page[-1].id
        return events

    def logs(self, job: str, **options: Any) -> Iterator[LogChunk]:
        items = self._stream(job, follow=False, **options)
        return (item for item in items if isinstance(item, LogChunk))

    def read_log(self, job: str, request: LogRequest, attempt: int | None) -> LogPage:
        path = f"{self._path(job)}/logs"
        page = self._call(wire.LogText, "GET", path, attempt=attempt, **vars(request))
        keys = {key: getattr(page, key) for key in ("start", "has_next_page", "truncated")}
        return LogPage(data=wire.decode_bytes(vars(page)), **keys)

    def follow(self, job: str, **options: Any) -> Iterator[LogChunk | Event]:
        return self._stream(self._job("GET", job).id, **options)

    def wait(self, job: str, timeout: float | None) -> JobInfo:
        deadline = None if timeout is None else time.monotonic() + timeout
        return self._until(self._job("GET", job, deadline=deadline), _ended, deadline)

    def nodes(self, runtime: str | None) -> QuotaSummary:
        found = self._call(wire.Nodes, "GET", "/nodes", runtime=runtime)
        return QuotaSummary(found.nodes, found.unusable)

    def doctor(self) -> builtins.list[Check]:
        try:
            me = self._call(Token, "GET", "/whoami")
        except OarlockError as error:
            return [Check("server", False, str(error))]
        checks = [Check("server", True, f"{self._transport.address}, as {me.user} ({me.role})")]
        if me.role == "admin":
            found = self._call(builtins.list[wire.CheckResult], "GET", "/doctor")
            checks += [Check(**vars(check)) for check in found]
        return checks

    # Changing

    def stop(self, job: str, force: bool, wait: bool) -> JobInfo:
        info = self._job("POST", job, "/stop", body={"force": force})
        return self._until(info, _ended) if wait else info

    def abandon(self, job: str, wait: bool) -> JobInfo:
        info = self._job("POST", job, "/stop", body={"abandon": True})
        return self._until(info, _ended) if wait else info

    def outputs(self, job: str) -> builtins.list[Path]:
        return [*map(Path, self._call(wire.Folders, "GET", f"{self._path(job)}/outputs").outputs)]

    def delete(self, job: str, remove_output: bool, wait: bool) -> builtins.list[Path]:
        path = self._path(self.stop(job, force=False, wait=wait).id)
        with suppress(NotFoundError):  # a reply that was lost had said that it is gone
            kept = self._call(wire.Folders, "DELETE", path, remove_output=remove_output)
            return [*map(Path, kept.outputs)]
        return []

    def update(self, job: str, **changes: Any) -> JobInfo:
        body = {key: value for key, value in changes.items() if value is not None}
        return self._job("PATCH", job, body=body)

    def scale(self, job: str, replicas: int | None) -> JobInfo:
        return self._job("POST", job, "/scale", body={"replicas": replicas})

    def suspend(self, job: str, wait: bool) -> JobInfo:
        info = self._job("POST", job, "/suspend")
        if not wait or info.status == JobStatus.SUSPENDED:
            return info

        def settled(now: JobInfo) -> bool:
            # By the events, because someone may resume it between two looks.
            latest = [event.type for event in self.events(now.id, after=0, limit=50, newest=True)]
            since = itertools.takewhile(lambda kind: kind != "suspend-requested", reversed(latest))
            return _ended(now) or now.status == "suspended" or "resume-requested" in since

        return self._until(info, settled)

    def _create_queue(self, name: str, settings: Mapping[str, Any]) -> Any:
        return self._call(QueueInfo, "POST", "/queues", body={"name": name, **settings})

    def _path(self, job: str) -> str:
        if not re.fullmatch(r"[\w-]+", job, re.ASCII):  # only a name can be hard to put in a path
            found = self.list((), None, limit=1, before=None, name=job)
            if not found:
                raise NotFoundError(f"no job has the id or name {job[:60]!r}; see `oarlock list`")
            job = found[0].id
        return f"/jobs/{job}"

    def _job(self, method: str, job: str, verb: str = "", **request: Any) -> JobInfo:
        info: JobInfo = self._call(JobInfo, method, self._path(job) + verb, **request)
        return info

    def _stream(self, job: str, **query: Any) -> Iterator[LogChunk | Event]:
        batches = self._transport.stream(f"{self._path(job)}/logs/stream", **query)
        first: Any = next(batches, [])  # now, so that the call itself refuses bad input
        items = itertools.chain(first, itertools.chain.from_iterable(batches))
        return filter(None, map(wire.decode_item, items))

    def _until(
        self, job: JobInfo, done: Callable[[JobInfo], bool], deadline: float | None = None
    ) -> JobInfo:
        began, reason = time.monotonic(), ""
        while not done(job):
            left = 1.0 if deadline is None else deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"{job.id} is still {job.status}")
            time.sleep(min(0.02 + (time.monotonic() - began) / 10, 1.0, left))
            job = self._job("GET", job.id, deadline=deadline)
            if job.reason != reason and not done(job):
                reason = job.reason
                for event in self.events(job.id, after=0, limit=5, newest=True):
                    if event.type == "problem" and event.message in reason:
                        self._transport.warn(f"{job.id}: {event.message}")
                        break
        return job


def resource_path(noun: str, name: str) -> str:
    if "/" in name or not name.strip("."):  # it would be another route
        raise NotFoundError(f"no {noun} is named {name[:60]!r}")
    return f"/{noun}s/{quote(name, errors='replace')}"


def _next_page(limit: int | None, have: int) -> int:
    return wire.MAX_JOBS if limit is None or limit < 0 else min(limit - have, wire.MAX_JOBS)


def _ended(job: JobInfo) -> bool:
    return job.status.final
