"""The job verbs."""

import builtins
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from oarlock._client import forecasts, wishes
from oarlock._client.connection import Connection
from oarlock._client.following import Follower
from oarlock._client.info import AttemptInfo, JobInfo, attempt_infos, job_info, stored_earlier
from oarlock._client.job_files import JobLike, check_jobs, read_jobs
from oarlock._client.logs import AttemptLogs, LogChunk, Poller, check_replica
from oarlock._client.queues import Queues
from oarlock._contracts.gang import GangScheduler
from oarlock._contracts.plugin import Check
from oarlock._contracts.policy import Policy
from oarlock._contracts.runtime import Manifest
from oarlock._driver import process
from oarlock._host import installations, removal
from oarlock._host.home import Home
from oarlock._host.reconciler import commit
from oarlock._host.record import JobRecord
from oarlock._host.shortfall import Shortfalls
from oarlock._host.submission import Submission, git_commit
from oarlock._model.errors import InputError, NotFoundError
from oarlock._model.job import Event, JobStatus
from oarlock._model.log import LogPage, LogRequest
from oarlock._model.queue import QuotaSummary
from oarlock._model.spec import JobSpec
from oarlock._plugins.registry import PluginInfo


def _warn(message: str) -> None:
    import warnings

    warnings.warn(message, stacklevel=2)


class Client:
    """Runs and manages the jobs of one home. Safe to share between threads.

    `home` and `config` default as for the command line. `job` is an id, a name for the
    newest job with it, or the start of an id that reaches into its random part.
    Bad input raises `InputError`, and any other failure `OarlockError`.
    With `$OARLOCK_SERVER` set and no `home` given, it acts on that server instead.
    """

    def __new__(
        cls, home: str | Path | None = None, config: str | Path | None = None, **_: Any
    ) -> "Client":
        if cls is Client and home is None and os.environ.get("OARLOCK_SERVER"):
            from oarlock._client.remote import new_remote_client

            return new_remote_client(config)
        return super().__new__(cls)

    def __init__(
        self,
        home: str | Path | None = None,
        config: str | Path | None = None,
        *,
        warn: Callable[[str], None] = _warn,
    ) -> None:
        self._connection = Connection(Home(home), config, warn)
        self.queues = Queues(self._connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the store. Jobs keep running."""
        self._connection.close()

    # Submitting

    def validate(self, job: JobLike, **overrides: Any) -> builtins.list[JobSpec]:
        """Check offline. Returns each job in the file, with its defaults.

        `overrides` are job-file keys; `replicas`, `processes` and `resources` for its roles; or
        `arguments` to append to its command.
        """
        checked = self._check([job], overrides, offline=True, any_runtime=True)
        return [one.job.spec for one in checked]

    def dry_run(self, job: JobLike, **overrides: Any) -> builtins.list[Manifest]:
        """What the runtime would create."""
        return [
            m for checked in self._check([job], overrides, offline=True) for m in checked.rendered
        ]

    def submit(self, job: JobLike, **overrides: Any) -> JobInfo:
        """Store one job, and return at once."""
        checked = self._check([job], overrides, offline=False)
        if len(checked) != 1:
            raise InputError(f"holds {len(checked)} jobs; submit them instead", source=str(job))
        return self._store(checked)[0]

    def submit_all(self, jobs: Iterable[JobLike], **overrides: Any) -> builtins.list[JobInfo]:
        """Store all of the jobs, or none."""
        return self._store(self._check(jobs, overrides, offline=False))

    def run(self, job: JobLike, **overrides: Any) -> JobInfo:
        """Submit, and wait for the verdict."""
        return self.wait(self.submit(job, **overrides).id)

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
        """Newest first. For the next page, pass the last job's id as `before`.

        `search` is any part of the id or the name.
        """
        host = self._connection.tended_host()
        with host.store.transaction(write=False):
            jobs = host.store.page(
                statuses=[JobStatus(status) for status in statuses],
                queue=queue,
                runtime=runtime,
                labels=labels,
                user=user,
                name=name,
                search=search,
                before=host.store.find(before).seq if before else None,
                limit=limit,
            )
            shortfalls = Shortfalls(host)
            return [job_info(host, job, shortfalls) for job in jobs]

    def status(self, job: str) -> JobInfo:
        host = self._connection.tended_host()
        with host.store.transaction(write=False):
            return job_info(host, host.store.find(job))

    def attempts(self, job: str) -> builtins.list[AttemptInfo]:
        """Oldest first."""
        host = self._connection.tended_host()
        with host.store.transaction(write=False):
            return attempt_infos(host, host.store.find(job))

    def events(
        self,
        job: str | None = None,
        *,
        after: int = 0,
        limit: int | None = None,
        newest: bool = False,
    ) -> builtins.list[Event]:
        """Oldest first, from after the event with id `after`. Without `job`, the whole home's.

        `limit` keeps the oldest ones, or the `newest`.
        """
        store = self._connection.tended_host().store
        job_id = None if job is None else store.find(job).id
        most = -1 if limit is None else limit
        return store.events(job=job_id, after=after, limit=most, newest=newest)

    def logs(
        self,
        job: str,
        *,
        replica: str | None = None,
        attempt: int | None = None,
        head: int | None = None,
        tail: int | None = None,
        page: int = 1,
    ) -> Iterator[LogChunk]:
        """What each replica has written so far in an attempt, by default the latest.

        `head` or `tail` is a number of lines from that end, and `page` counts such pages.
        """
        logs = self._attempt_logs(job, replica, attempt)
        logs.select(head=head, tail=tail, page=page)
        return logs.read_all()

    def read_log(self, job: str, request: LogRequest, *, attempt: int | None = None) -> LogPage:
        """One page of one replica's log, by cursor."""
        return self._attempt_logs(job, request.replica, attempt).page(request)

    def follow(
        self,
        job: str,
        *,
        replica: str | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        from_start: bool = False,
    ) -> Iterator[LogChunk | Event]:
        """Output and events as they come, until the job or the given `attempt` ends.

        It begins with the latest attempt, or with the first if `from_start`. While the job is
        queued, `waiting` events say what for.
        """
        options = {"replica": replica, "attempt": attempt, "tail": tail, "from_start": from_start}
        return iter(self._follower(job, **options))

    def wait(self, job: str, timeout: float | None = None) -> JobInfo:
        """The job, once it has ended. Raises `TimeoutError` after `timeout` seconds."""
        return self._await(self._connection.host.store.find(job), _ended, timeout)

    def nodes(self, runtime: str | None = None) -> QuotaSummary:
        host = self._connection.tended_host()
        client = host.runtime(runtime or host.config.default_runtime)
        return host.gang(client, host.gang_choices(client)[0]).list_node_quota()

    def forecast(
        self,
        jobs: Iterable[JobLike],
        *,
        listing: Sequence[Manifest] | None = None,
        strategy: str | None = None,
        **overrides: Any,
    ) -> builtins.list[Mapping[str, Any]]:
        """Where each job would be placed now, after those before it. Nothing is held.

        A `listing` of Kubernetes nodes and pods stands in for the runtime's own.
        """
        host, warn = self._connection.current_host(), cache(self._connection.warn)
        specs = [s for job in jobs for s in read_jobs(host, job, overrides, warn, lambda s, *_: s)]
        return forecasts.forecast(host, specs, listing, strategy, warn)

    def history(
        self,
        decision: str | None = None,
        *,
        runtime: str | None = None,
        before: str | None = None,
        limit: int = 50,
        with_forecasts: bool = False,
    ) -> builtins.list[Mapping[str, Any]]:
        """Placement decisions, newest first. For the next page, pass the last id as `before`.

        With a `decision`'s id, or its job's, only that one, with each predicate's verdicts.
        """
        scheduler = forecasts.forecaster(self._connection.host, runtime)
        if type(scheduler).history is GangScheduler.history:
            raise InputError(f"the gang scheduler {scheduler.name} keeps no history")
        return [
            *scheduler.history(
                decision=decision, before=before, limit=limit, forecasts=with_forecasts
            )
        ]

    def policies(self) -> builtins.list[Policy]:
        """A new instance of each policy that the configuration turns on, in its order."""
        host = self._connection.current_host()
        for name in host.config.policies.keys() - host.registry.policies.keys():
            self._connection.warn(f"policy {name} is not applied: its plugin did not load")
        return [make() for _, make in host.policies()]

    def plugins(self) -> builtins.list[PluginInfo]:
        return [*self._connection.host.registry.plugins]

    def schema(self, of: Literal["job", "config"]) -> dict[str, Any]:
        """The JSON Schema of job files or of the configuration, with installed plugins' options."""
        from oarlock._host.schema import config_schema, job_schema

        return {"job": job_schema, "config": config_schema}[of](self._connection.host.registry)

    def doctor(self) -> builtins.list[Check]:
        from oarlock._client.doctor import diagnose

        return [*diagnose(self._connection)]

    # Changing

    def stop(self, job: str, *, force: bool = False, wait: bool = True) -> JobInfo:
        """End the job: TERM and its grace period, or KILL with `force`. A finished one is left."""
        record = self._wish(job, "kill" if force else "stop", lambda r: wishes.stop(r, force=force))
        return self._await(record, _ended) if wait else job_info(self._connection.host, record)

    def abandon(self, job: str, *, wait: bool = True) -> JobInfo:
        """End a job whose runtime is out of reach for good, without seeing its replicas go."""
        record = self._wish(job, "abandon", wishes.abandon)
        return self._await(record, _ended) if wait else job_info(self._connection.host, record)

    def outputs(self, job: str) -> builtins.list[Path]:
        """The job's folders in the home that hold something it wrote."""
        host = self._connection.host
        return removal.outputs(host, host.store.find(job))

    def delete(
        self, job: str, *, remove_output: bool = False, wait: bool = True
    ) -> builtins.list[Path]:
        """Stop the job and forget it, logs included.

        Its `outputs` stay, and are returned, unless `remove_output`. Without `wait`, a live
        job is removed later, once it has stopped, and nothing is returned.
        """

        def change(record: JobRecord) -> JobRecord:
            record = wishes.stop(record, force=False)
            return replace(record, deleting="all" if remove_output else "keep-output")

        record = self._wish(job, "delete", change)
        if not (wait or _ended(record)):
            return []
        with suppress(NotFoundError):  # the driver may remove it first
            self._await(record, _ended)
        host = self._connection.host
        removal.remove_job(host, record, keep_output=not remove_output)
        return removal.outputs(host, record)

    def update(
        self,
        job: str,
        *,
        priority: int | str | None = None,
        queue: str | None = None,
        labels: Mapping[str, str | None] | None = None,
        annotations: Mapping[str, str | None] | None = None,
    ) -> JobInfo:
        """Priority and queue change only while it waits. A label set to None is removed."""
        host = self._connection.host
        tables = {"labels": labels or {}, "annotations": annotations or {}}
        asked = {"priority": priority, "queue": queue, **tables}
        note = ", ".join(
            f"{key} {value}" for key, value in asked.items() if value not in (None, {})
        )
        self._warm_up(job)
        record = self._wish(
            job, "update", lambda r: wishes.update(host, r, priority, queue, tables), note
        )
        return job_info(host, record)

    def scale(self, job: str, replicas: int | None) -> JobInfo:
        """Set the size that an elastic job aims for; None hands it back to the autoscaler."""
        host = self._connection.host
        self._warm_up(job)
        note = f"to {'auto' if replicas is None else replicas}"
        return job_info(
            host, self._wish(job, "scale", lambda r: wishes.scale(host, r, replicas), note)
        )

    def suspend(self, job: str, *, wait: bool = True) -> JobInfo:
        """Stop its replicas and free its quota until `resume`. This costs no restart."""
        record = self._wish(job, "suspend", wishes.suspend)
        if not wait:
            return job_info(self._connection.host, record)
        return self._await(record, lambda r: not r.wish and r.status != JobStatus.TERMINATING)

    def resume(self, job: str) -> JobInfo:
        host = self._connection.host
        return job_info(host, self._wish(job, "resume", lambda r: wishes.resume(r, host.clock())))

    def _check(
        self,
        jobs: Iterable[JobLike],
        overrides: Mapping[str, Any],
        *,
        offline: bool,
        any_runtime: bool = False,
    ) -> builtins.list[Submission]:
        host, warn = self._connection.current_host(), cache(self._connection.warn)
        return [
            one
            for job in jobs
            for one in check_jobs(
                host, job, overrides, warn, offline=offline, any_runtime=any_runtime
            )
        ]

    def _store(
        self, submissions: builtins.list[Submission], request: tuple[str, str] | None = None
    ) -> builtins.list[JobInfo]:
        """A `request` is an idempotency key, and the digest of what was asked under it."""
        host, commit_of = self._connection.host, cache(git_commit)
        local = [submission.job.binding.runtime_type == "local" for submission in submissions]
        installation, lock = installations.own_installation(host), None
        try:
            for submission in submissions:
                submission.stage(commit_of)
            lock = self._connection.seize_driver() if any(local) else None
            with host.store.transaction():
                if request and (earlier := stored_earlier(host, *request)):
                    for submission in submissions:
                        submission.unstage()
                    return earlier
                key = installations.key_of(installation)
                jobs = [submission.insert(key) for submission in submissions]
                if request:
                    host.store.add_request(*request, [job.id for job in jobs], host.clock())
                installations.remember(host.store, installation)
                shortfalls = Shortfalls(host)
                infos = [job_info(host, job, shortfalls) for job in jobs]
        except BaseException:
            for submission in submissions:
                submission.unstage()
            raise
        finally:
            if lock is not None:
                process.spawn(host.home, lock)
        if lock is None:
            # Another runtime's plugin may hold what a fork must not share, such as credentials.
            self._connection.wake_driver(after_submit=all(local))
        return infos

    def _follower(self, job: str, **options: Any) -> Follower:
        record = self._connection.host.store.find(job)
        replica, attempt, tail = map(options.get, ("replica", "attempt", "tail"))
        check_replica(record, replica)
        first = 1
        if not options.get("from_start"):
            first = self._attempt_logs(record.id, replica, attempt).number
        return Follower(
            self._connection, record, replica=replica, first=first, last=attempt, tail=tail
        )

    def _owner(self) -> str | None:
        """Whose jobs are the caller's own; None for all."""
        return None

    def _kept(self, *job_ids: str) -> AbstractContextManager[None]:
        return removal.kept(self._connection.host, job_ids)

    def _warm_up(self, job: str) -> None:
        """Load plugins and detect capacity now, so that a transaction never waits for them."""
        host = self._connection.host
        record = host.store.find(job)
        if not record.status.final:
            host.bound_runtime(record.runtime, record.binding).capacity()

    def _wish(
        self, job: str, verb: str, change: Callable[[JobRecord], JobRecord], note: str = ""
    ) -> JobRecord:
        host = self._connection.host
        with host.store.transaction():
            old = host.store.find(job)
            new = change(old)
            if new != old:
                host.store.add_job_event(new, host.clock(), f"{verb}-requested", note, host.actor)
                new = commit(host, old, new)
        if not new.status.final:
            self._connection.wake_driver()
        return new

    def _await(
        self, job: JobRecord, done: Callable[[JobRecord], bool], timeout: float | None = None
    ) -> JobInfo:
        host, poller, problem = self._connection.host, Poller(self._connection, job), ""
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._kept(job.id):
            while not done(poller.job):
                if poller.job.problem not in ("", problem):
                    problem = poller.job.problem
                    self._connection.warn(f"{job.id}: {problem}")
                if deadline is not None and time.monotonic() >= deadline:
                    self._connection.keep_driver()
                    raise TimeoutError(f"{job.id} is still {poller.job.status}")
                poller.sleep()
                poller.refresh()
        return job_info(host, poller.job)

    def _attempt_logs(self, job: str, replica: str | None, attempt: int | None) -> AttemptLogs:
        host = self._connection.tended_host()
        record = host.store.find(job)
        check_replica(record, replica)
        return AttemptLogs(
            host, record, max(1, record.attempt) if attempt is None else attempt, replica
        )


def _ended(job: JobRecord) -> bool:
    return job.status.final
