"""`oarlock.Client`, over HTTP."""

import builtins
import hashlib
import itertools
import os
import re
import secrets
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

from oarlock import (
    AttemptInfo,
    Check,
    Event,
    InputError,
    JobBundle,
    JobInfo,
    JobSpec,
    JobStatus,
    LogChunk,
    LogPage,
    LogRequest,
    Manifest,
    NotFoundError,
    OarlockError,
    PluginInfo,
    QuotaSummary,
    RemoteClient,
)
from oarlock_server import _wire as wire
from oarlock_server._collections import RemoteQueues, RemoteTokens
from oarlock_server._replies import read_spec
from oarlock_server._tokens import Token
from oarlock_server._transport import Transport

_Job: TypeAlias = JobSpec | Mapping[str, Any] | str | os.PathLike[str]


class HttpClient(RemoteClient):
    """What `Client()` is when `$OARLOCK_SERVER` is set. See there for each verb."""

    def __init__(
        self,
        home: str | Path | None = None,
        config: str | Path | None = None,
        *,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        super().__init__(home, config, warn=warn)
        self._warn = warn
        self._transport = Transport(warn)
        self._call = self._transport.call
        self.queues = RemoteQueues(self._transport)  # type: ignore[assignment]
        self.tokens = RemoteTokens(self._transport)

    def close(self) -> None:
        self._transport.close()
        super().close()

    def _owner(self) -> str:
        me: Token = self._call(Token, "GET", "/whoami")
        return me.user

    # Submitting

    def validate(self, job: _Job, **overrides: Any) -> builtins.list[JobSpec]:
        bundles = self.read([job], overrides)
        checks = self._checked(bundles, overrides, any_runtime=True)
        return [
            read_spec(checked.spec | {"working_dir": _spec(bundle).working_dir})
            for bundle, checked in zip(bundles, checks, strict=True)
        ]

    def dry_run(self, job: _Job, **overrides: Any) -> builtins.list[Manifest]:
        checked = self._checked(self.read([job], overrides), overrides)
        return [manifest for one in checked for manifest in one.manifests]

    def submit(self, job: _Job, **overrides: Any) -> JobInfo:
        bundles = self.read([job], overrides)
        if len(bundles) != 1:
            raise InputError(f"holds {len(bundles)} jobs; submit them instead", source=str(job))
        return self._submit(bundles, overrides)[0]

    def submit_all(self, jobs: Iterable[_Job], **overrides: Any) -> builtins.list[JobInfo]:
        bundles = self.read(jobs, overrides)
        return self._submit(bundles, overrides) if bundles else []

    def _checked(
        self,
        bundles: Sequence[JobBundle],
        overrides: Mapping[str, Any],
        *,
        quiet: bool = False,
        **keys: bool,
    ) -> builtins.list[wire.CheckedJob]:
        kind, body = builtins.list[wire.CheckedJob], _body(bundles, overrides) | keys
        return [*self._call(kind, "POST", "/checks", body=body, quiet=quiet)]

    def _submit(
        self, bundles: Sequence[JobBundle], overrides: Mapping[str, Any]
    ) -> builtins.list[JobInfo]:
        body = _body(bundles, overrides)
        # A file's `snapshot = false`, as in every manifest, is for the image's code on a cluster
        # and for the folder itself on a local runtime. The server's check says which this is.
        may_ship = [
            _spec(bundle).snapshot is not False or (bundle.source and "snapshot" not in overrides)
            for bundle in bundles
        ]
        if any(may_ship):
            # Asked first, so that no code is packed for a job that will be refused.
            checked = self._checked(bundles, overrides, quiet=True)
            shipped: dict[object, dict[str, Any]] = {}
            for bundle, entry, one, may in zip(
                bundles, body["jobs"], checked, may_ship, strict=True
            ):
                key = (_spec(bundle).working_dir, one.snapshot_limit)
                if may and one.spec["snapshot"]:
                    shipped[key] = shipped.get(key) or self._upload(bundle, one.snapshot_limit)
                    entry |= shipped[key]
        headers = {"idempotency-key": secrets.token_hex(16)}
        return [*self._call(wire.JobPage, "POST", "/jobs", body=body, headers=headers).jobs]

    def _upload(self, bundle: JobBundle, limit: int) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
            archive = Path(folder, "code.tar.gz")
            commit = self.pack(bundle, archive, limit).git_commit
            with archive.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            try:
                self._call(None, "GET", f"/snapshots/{digest}")
            except NotFoundError:
                self._call(None, "PUT", f"/snapshots/{digest}", file=archive)
        return {"snapshot": digest, "git_commit": commit}

    # Looking

    def list(
        self,
        *,
        statuses: Collection[JobStatus | str] = (),
        queue: str | None = None,
        runtime: str | None = None,
        labels: Mapping[str, str] | None = None,
        user: str | None = None,
        name: str | None = None,
        search: str | None = None,
        limit: int | None = 100,
        before: str | None = None,
    ) -> builtins.list[JobInfo]:
        query: dict[str, Any] = {"queue": queue, "user": user, "name": name, "search": search}
        query["runtime"] = runtime
        query["status"] = [str(JobStatus(status)) for status in statuses]
        query["label"] = [f"{key}={value}" for key, value in (labels or {}).items()]
        jobs: builtins.list[JobInfo] = []
        while most := _next_page(limit, len(jobs)):
            page = self._call(wire.JobPage, "GET", "/jobs", limit=most, before=before, **query)
            jobs += page.jobs
            if not (before := page.next):
                break
        return jobs

    def status(self, job: str) -> JobInfo:
        return self._job("GET", job)

    def attempts(self, job: str) -> builtins.list[AttemptInfo]:
        return [*self._call(builtins.list[AttemptInfo], "GET", f"{self._path(job)}/attempts")]

    def events(
        self,
        job: str | None = None,
        *,
        after: int = 0,
        limit: int | None = None,
        newest: bool = False,
    ) -> builtins.list[Event]:
        if newest and limit and limit > wire.MOST_JOBS:
            return self.events(job, after=after)[-limit:]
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

    def read_log(self, job: str, request: LogRequest, *, attempt: int | None = None) -> LogPage:
        path = f"{self._path(job)}/logs"
        page = self._call(wire.LogText, "GET", path, attempt=attempt, **vars(request))
        keys = {key: getattr(page, key) for key in ("start", "has_next_page", "truncated")}
        return LogPage(data=wire.decode_bytes(vars(page)), **keys)

    def follow(self, job: str, **options: Any) -> Iterator[LogChunk | Event]:
        return self._stream(self.status(job).id, **options)

    def wait(self, job: str, timeout: float | None = None) -> JobInfo:
        deadline = None if timeout is None else time.monotonic() + timeout
        return self._until(self._job("GET", job, deadline=deadline), _ended, deadline)

    def nodes(self, runtime: str | None = None) -> QuotaSummary:
        found = self._call(wire.Nodes, "GET", "/nodes", runtime=runtime)
        return QuotaSummary(found.nodes, found.unusable)

    def forecast(
        self,
        jobs: Iterable[_Job],
        *,
        listing: Sequence[Manifest] | None = None,
        strategy: str | None = None,
        **overrides: Any,
    ) -> builtins.list[Mapping[str, Any]]:
        body = _body(self.read(jobs, overrides), overrides)
        body |= {"listing": None if listing is None else [*listing], "strategy": strategy}
        return [*self._call(builtins.list[Any], "POST", "/forecasts", body=body)]

    def history(
        self, decision: str | None = None, **options: Any
    ) -> builtins.list[Mapping[str, Any]]:
        return [*self._call(builtins.list[Any], "GET", "/history", decision=decision, **options)]

    def plugins(self) -> builtins.list[PluginInfo]:
        return [*self._call(builtins.list[PluginInfo], "GET", "/plugins")]

    def schema(self, of: Literal["job", "config"]) -> dict[str, Any]:
        return {**self._call(dict[str, Any], "GET", f"/schemas/{of}")}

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

    def stop(self, job: str, *, force: bool = False, wait: bool = True) -> JobInfo:
        info = self._job("POST", job, "/stop", body={"force": force})
        return self._until(info, _ended) if wait else info

    def abandon(self, job: str, *, wait: bool = True) -> JobInfo:
        info = self._job("POST", job, "/stop", body={"abandon": True})
        return self._until(info, _ended) if wait else info

    def outputs(self, job: str) -> builtins.list[Path]:
        return [*map(Path, self._call(wire.Folders, "GET", f"{self._path(job)}/outputs").outputs)]

    def delete(
        self, job: str, *, remove_output: bool = False, wait: bool = True
    ) -> builtins.list[Path]:
        path = self._path(self.stop(job, wait=wait).id)
        with suppress(NotFoundError):  # a reply that was lost had said that it is gone
            kept = self._call(wire.Folders, "DELETE", path, remove_output=remove_output)
            return [*map(Path, kept.outputs)]
        return []

    def update(self, job: str, **changes: Any) -> JobInfo:
        body = {key: value for key, value in changes.items() if value is not None}
        return self._job("PATCH", job, body=body)

    def scale(self, job: str, replicas: int | None) -> JobInfo:
        return self._job("POST", job, "/scale", body={"replicas": replicas})

    def suspend(self, job: str, *, wait: bool = True) -> JobInfo:
        info = self._job("POST", job, "/suspend")
        if not wait or info.status == JobStatus.SUSPENDED:
            return info

        def settled(now: JobInfo) -> bool:
            # By the events, because someone may resume it between two looks.
            latest = [event.type for event in self.events(now.id, limit=50, newest=True)]
            since = itertools.takewhile(lambda kind: kind != "suspend-requested", reversed(latest))
            return _ended(now) or now.status == "suspended" or "resume-requested" in since

        return self._until(info, settled)

    def resume(self, job: str) -> JobInfo:
        return self._job("POST", job, "/resume")

    def _path(self, job: str) -> str:
        if not re.fullmatch(r"[\w-]+", job, re.ASCII):  # only a name can be hard to put in a path
            found = self.list(name=job, limit=1)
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
                for event in self.events(job.id, limit=5, newest=True):
                    if event.type == "problem" and event.message in reason:
                        self._warn(f"{job.id}: {event.message}")
                        break
        return job


def _spec(bundle: JobBundle) -> JobSpec:
    assert isinstance(bundle.spec, JobSpec)
    return bundle.spec


def _body(bundles: Sequence[JobBundle], overrides: Mapping[str, Any]) -> dict[str, Any]:
    entries = []
    for bundle in bundles:
        spec = _spec(bundle)
        # Without defaults, so that an earlier server sees only the new keys that are used.
        keys = spec.model_dump(mode="json", exclude_defaults=True, exclude={"working_dir"})
        source = bundle.source.encode(errors="replace").decode()
        entries.append({"spec": keys | {"snapshot": spec.snapshot is not False}, "source": source})
    return {"jobs": entries, "runtime": None if "queue" in overrides else overrides.get("runtime")}


def _next_page(limit: int | None, have: int) -> int:
    return wire.MOST_JOBS if limit is None or limit < 0 else min(limit - have, wire.MOST_JOBS)


def _ended(job: JobInfo) -> bool:
    return job.status.final
