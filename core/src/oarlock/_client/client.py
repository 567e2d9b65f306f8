"""The client's verbs. Each says here what it means, and a `Backend` carries it out."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from oarlock._client.backend import Backend
from oarlock._client.connection import Connection, find_remote
from oarlock._client.local.backend import LocalBackend
from oarlock._host.attempt.removal import kept
from oarlock._host.home import Home
from oarlock._model.errors import InputError, NotFoundError
from oarlock._model.info import AttemptInfo, JobInfo
from oarlock._model.job import Event, JobStatus
from oarlock._model.log import LogChunk, LogPage, LogRequest
from oarlock._model.queue import QueueInfo, QuotaSummary
from oarlock._model.sweep import SweepInfo
from oarlock._plugins.names import BUILT_IN_VERBS

if TYPE_CHECKING:
    from oarlock._contracts.plugin import Check
    from oarlock._contracts.policy import Policy
    from oarlock._contracts.runtime import Manifest
    from oarlock._host.submission.job_files import JobLike
    from oarlock._model.spec import JobSpec
    from oarlock._plugins.registry import PluginInfo
else:  # slow to import; with these, `typing.get_type_hints` still works
    Check = Policy = Manifest = JobLike = JobSpec = PluginInfo = Any

# mypy: disable-error-code="no-any-return"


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
    ) -> Client:
        if cls is Client and home is None and os.environ.get("OARLOCK_SERVER"):
            return object.__new__(find_remote(config))
        return super().__new__(cls)

    def __init__(
        self,
        home: str | Path | None = None,
        config: str | Path | None = None,
        *,
        warn: Callable[[str], None] = _warn,
    ) -> None:
        Client._connect(self, Connection(Home(home), config, warn))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the store. Jobs keep running."""
        self.__backend.close()
        self._connection.close()

    # Submitting

    def validate(self, job: JobLike, **overrides: Any) -> builtins.list[JobSpec]:
        """Check offline. Returns each job in the file, with its defaults.

        `overrides` are job-file keys; `replicas`, `processes` and `resources` for its roles; or
        `arguments` to append to its command.
        """
        return self.__call("validate", job=job, overrides=overrides)

    def dry_run(self, job: JobLike, **overrides: Any) -> builtins.list[Manifest]:
        """Describe what the runtime would create for a job, and store nothing."""
        return self.__call("dry_run", job=job, overrides=overrides)

    def submit(self, job: JobLike, **overrides: Any) -> JobInfo:
        """Store one job, and return at once."""
        return self.__call("submit", jobs=[job], overrides=overrides, only_one=True)[0]

    def submit_all(self, jobs: Iterable[JobLike], **overrides: Any) -> builtins.list[JobInfo]:
        """Store all of the jobs, or none. A sweep gives a job for each point."""
        return self.__call("submit", jobs=[*jobs], overrides=overrides, only_one=False)

    def rerun(
        self, jobs: Iterable[str], *, resume: bool = False, **overrides: Any
    ) -> builtins.list[JobInfo]:
        """Submit stored jobs again, all or none, each from its snapshot if it has one.

        `snapshot=True` takes a new one instead. With `resume`, each keeps its output folder.
        A point takes the earlier one's place in its sweep.
        """
        return self.__call("rerun", jobs=[*jobs], resume=resume, overrides=overrides)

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
        labels: Mapping[str, str | None] | None = None,
        user: str | None = None,
        name: str | None = None,
        search: str | None = None,
        limit: int | None = 100,
        before: str | None = None,
        sweep: str | None = None,
        after: str | None = None,
        fold: bool = False,
    ) -> builtins.list[JobInfo]:
        """Newest first. For the next page, pass the last job's id as `before`.

        `search` is any part of the id or the name, in any letter case; exact matches come first.
        `user` may be in another case too, if no job has it as given. A label whose value is None
        may have any. `sweep` is a sweep's id, or "" for none. `after` is the id of a job or a
        sweep that they depend on.

        With `fold`, one matching point stands for each sweep, unless `search` names a point
        exactly.
        """
        statuses = [JobStatus(status) for status in statuses]
        return self.__call("list", **_arguments(locals()))

    def status(self, job: str) -> JobInfo:
        """The job as it is now. `job` is an id, the start of one, or a name."""
        return self.__call("status", job=job)

    def sweep(self, name: str) -> SweepInfo:
        """By its id, or as the newest job or sweep with that name."""
        return self.__call("sweep", name=name)

    def sweeps(self, *, limit: int | None = 100) -> builtins.list[SweepInfo]:
        """Every live sweep and the `limit` newest finished ones, newest first."""
        return self.__call("sweeps", limit=limit)

    def jobs(self, name: str, *, replaced: bool = False) -> builtins.list[JobInfo]:
        """What a name or an id stands for: one job, or a sweep's points in order.

        With `replaced`, also the points that have been rerun.
        """
        try:
            return [self.status(name)]
        except NotFoundError as error:
            try:
                found = self.list(sweep=self.sweep(name).id, limit=None)
            except NotFoundError:
                raise error from None
        kept = [job for job in found[::-1] if job.point and (replaced or not job.point.replaced)]
        if not kept:
            raise NotFoundError(f"the sweep {name} has only jobs that were rerun; delete it")
        return sorted(kept, key=lambda job: job.point.index if job.point else 0)

    def attempts(self, job: str) -> builtins.list[AttemptInfo]:
        """The job's attempts, oldest first."""
        return self.__call("attempts", job=job)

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
        return self.__call("events", **_arguments(locals()))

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
        return self.__call("logs", **_arguments(locals()))

    def read_log(self, job: str, request: LogRequest, *, attempt: int | None = None) -> LogPage:
        """One page of one replica's log, by cursor."""
        return self.__call("read_log", job=job, request=request, attempt=attempt)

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
        return self.__call("follow", **_arguments(locals()))

    def wait(self, job: str, timeout: float | None = None) -> JobInfo:
        """The job, once it has ended. Raises `TimeoutError` after `timeout` seconds."""
        return self.__call("wait", job=job, timeout=timeout)

    def outputs(self, job: str) -> builtins.list[Path]:
        """The job's folders in the home that hold something it wrote."""
        return self.__call("outputs", job=job)

    def read_files(self, job: str, path: str = ".") -> Iterator[bytes]:
        """A file or folder of a running or finished job, for `unpack_files`.

        A relative `path` is in its output folder. Raises `NotFoundError` if there is no such path.
        """
        return self.__call("read_files", job=job, path=path)

    # Changing

    def stop(self, job: str, *, force: bool = False, wait: bool = True) -> JobInfo:
        """End the job: TERM and its grace period, or KILL with `force`. A finished one is left."""
        return self.__call("stop", job=job, force=force, wait=wait)

    def abandon(self, job: str, *, wait: bool = True) -> JobInfo:
        """End a job whose runtime is out of reach for good, without seeing its replicas go."""
        return self.__call("abandon", job=job, wait=wait)

    def delete(
        self, job: str, *, remove_output: bool = False, wait: bool = True
    ) -> builtins.list[Path]:
        """Stop the job and forget it, logs included.

        Its `outputs` stay, and are returned, unless `remove_output`. Without `wait`, a live
        job is removed later, once it has stopped, and nothing is returned.
        """
        return self.__call("delete", job=job, remove_output=remove_output, wait=wait)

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
        return self.__call("update", **_arguments(locals()))

    def scale(self, job: str, replicas: int | None) -> JobInfo:
        """Set the size that an elastic job aims for; None hands it back to the autoscaler."""
        return self.__call("scale", job=job, replicas=replicas)

    def suspend(self, job: str, *, wait: bool = True) -> JobInfo:
        """Stop its replicas and free its quota until `resume`. This costs no restart."""
        return self.__call("suspend", job=job, wait=wait)

    def resume(self, job: str) -> JobInfo:
        """Put a suspended job back in its queue."""
        return self.__call("resume", job=job)

    # The host and its plugins

    def call(self, verb: str, /, **arguments: Any) -> Any:
        """Run a plugin's `Verb`. Its arguments and its result are in JSON's types."""
        if verb in BUILT_IN_VERBS:
            raise InputError(f"{verb} is not a plugin's verb; use the client's own method")
        return self.__call(verb, **arguments)

    def nodes(self, runtime: str | None = None) -> QuotaSummary:
        """The total and idle resources of a runtime's nodes; by default, the default runtime's."""
        return self.__call("nodes", runtime=runtime)

    def plugins(self) -> builtins.list[PluginInfo]:
        """The installed plugins, with the error of each that did not load."""
        return self.__call("plugins")

    def schema(self, of: Literal["job", "config"]) -> dict[str, Any]:
        """The JSON Schema of job files or of the configuration, with installed plugins' options."""
        return self.__call("schema", of=of)

    def doctor(self) -> builtins.list[Check]:
        """Check the installation, the home and each runtime, as `oarlock doctor` does."""
        return self.__call("doctor")

    def policies(self) -> builtins.list[Policy]:
        """A new instance of each policy that this machine's configuration turns on, in order."""
        host = self._connection.current_host()
        for name in host.config.policies.keys() - host.registry.policies.keys():
            self._connection.warn(f"policy {name} is not applied: its plugin did not load")
        return [make() for _, make in host.plugins.policies()]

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
        return self.__call("forecast", **_arguments(locals()))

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
        return self.__call("history", **_arguments(locals()))

    # For the command line, `Hosting` and `Simulation`

    def _connect(self, connection: Connection) -> None:
        self._connection = connection
        # Mangled names, which no attribute of a plugin's subclass can replace.
        self.__backend = self._open_backend()
        # Locally, `__call("stop")` runs the function `stop` in a module of `_client/local`.
        self.__call = self.__backend.call
        self.queues = Queues(self.__backend)

    def _open_backend(self) -> Backend:
        return LocalBackend(self._connection, self)

    def _submit_related(self, job: JobLike, **overrides: Any) -> builtins.list[JobInfo]:
        """As `submit`, but a sweep, or a file of jobs with dependencies, will do too."""
        if type(self).submit is not Client.submit:
            return [self.submit(job, **overrides)]
        return self.__call("submit", jobs=[job], overrides=overrides, only_one="or related")

    def _owner(self) -> str | None:
        return self.__backend.user()

    def _kept(self, *job_ids: str) -> AbstractContextManager[None]:
        """Meanwhile, these jobs do not expire."""
        return kept(self._connection.host, job_ids)


class Queues:
    """`Client.queues`. Every runtime has a `default`; `runtime` says which of those is meant."""

    def __init__(self, backend: Backend) -> None:
        self._call = backend.call

    def list(self) -> builtins.list[QueueInfo]:
        return self._call("queues.list")

    def create(self, name: str, **settings: Any) -> QueueInfo:
        """`settings` are the keys of `[queues.NAME]`."""
        return self._call("queues.create", name=name, settings=settings)

    def update(self, name: str, *, runtime: str | None = None, **settings: Any) -> QueueInfo:
        """Change some settings. `max` and `min` merge; an amount of None removes that limit."""
        return self._call("queues.update", name=name, runtime=runtime, settings=settings)

    def open(self, name: str, *, runtime: str | None = None) -> QueueInfo:
        return self._call("queues.open", name=name, runtime=runtime)

    def close(self, name: str, *, runtime: str | None = None) -> QueueInfo:
        """Refuse new jobs. Those already in it still run; it is `closing` until they are done."""
        return self._call("queues.close", name=name, runtime=runtime)

    def delete(self, name: str) -> None:
        self._call("queues.delete", name=name)


def _arguments(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in variables.items() if name != "self"}
