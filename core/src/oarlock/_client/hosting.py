"""The server's end: a home that is kept running, and used on behalf of other people."""

import contextlib
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from oarlock._client.client import Client
from oarlock._client.connection import Connection
from oarlock._client.local.following import Follower
from oarlock._client.local.forecasts import forecast_specs
from oarlock._client.local.submitting import store_and_wake
from oarlock._client.remote import JobBundle
from oarlock._client.screened import Screen, ScreenedClient
from oarlock._contracts.plugin import Check, Plugin
from oarlock._contracts.runtime import Manifest, RuntimeClient
from oarlock._controller.resident import Resident
from oarlock._host.home import Home
from oarlock._host.host import Host
from oarlock._host.info import job_info, job_infos
from oarlock._host.store.privacy import hidden
from oarlock._host.submission.checks import Origin, Submission, account_folder
from oarlock._host.submission.job_files import about_file
from oarlock._host.submission.lint import check_sizes
from oarlock._host.submission.overrides import override
from oarlock._host.submission.requests import Request, check_requests
from oarlock._host.submission.reruns import Reruns
from oarlock._host.submission.storing import IdempotencyKey, stored_earlier
from oarlock._model.errors import InputError
from oarlock._model.info import JobInfo
from oarlock._model.job import Event, JobStatus
from oarlock._model.log import LogChunk
from oarlock._model.options import parse_options
from oarlock._model.spec import JobSpec

_FRESH_SECONDS = 0.5


class Hosting:
    """The local home and configuration of `client`, for a server. Safe to share between threads.

    Inside `with`, this process is the home's controller: it takes over from a detached one, and
    hands any live jobs back to one at the end. A home has one `Hosting` at a time.
    `timed` is told the seconds that each `"job"` or `"admission"` pass took.
    It decides nothing about who may do what; that is the server's to check.
    """

    def __init__(
        self,
        client: Client,
        *,
        warn: Callable[[str], None] | None = None,
        timed: Callable[[str, float], None] | None = None,
    ) -> None:
        given = client._connection
        given.home.create()
        self.home = given.home.root
        self._lock = threading.Lock()
        self._shared = _Hosted(given.home, given.config, warn or given.warn, "")
        self._reader = _Hosted(given.home, given.config, lambda _: None, "")
        self._clients: dict[str, Client] = {}
        self._resident = Resident(given.home, timed)

    def __enter__(self) -> Self:
        self._shared.registry = self._reader.registry = self._shared.current_host().registry
        self._resident.start(self._shared.registry)
        return self

    def __exit__(self, *_: object) -> None:
        self._resident.stop()
        for client in self._clients.values():
            client._connection.host.close()
        self._reader.close()
        self._shared.close()

    # Looking

    def options(self, name: str) -> Any:
        """`[options.NAME]` of a `Remote`, from the last good configuration."""
        return self._reader.options(name)

    def health(self, stuck_after: float) -> Check:
        """Fails if the controller's loop, or one pass, has taken that long. It names no job."""
        problem = self._resident.problem(stuck_after)
        return Check("driver", not problem, problem or "running")

    def runtimes(self) -> dict[str, str]:
        """Each runtime's type, the default one first."""
        config = self._shared.host.config
        names = sorted(config.runtimes, key=lambda name: name != config.default_runtime)
        return {name: config.runtimes[name].type for name in names}

    def plugin_classes(self) -> list[type[Plugin]]:
        """Every class that the installed plugins have registered."""
        return [*self._shared.host.registry.classes()]

    def census(self) -> list[tuple[str, str, JobStatus, int, float | None]]:
        """Runtime, queue, status, how many jobs, and since when the first queued one waits."""
        return self._shared.host.store.census()

    def status(self, job: str) -> JobInfo:
        """As `Client.status`, but it never waits for a writer, so an event loop may call it."""
        host = self._reader.host
        return job_info(host, host.store.find(job, peek=True))

    def hidden(self, ids: Collection[str], *, user: str, queues: Collection[str]) -> dict[str, str]:
        """Those of these jobs and sweeps that are in a private queue, each with its name.

        Left out are `user`'s own, and those in `queues`. If there is any other private queue, an
        id that is gone is among them, with "". As for `status`, an event loop may call it.
        """
        return hidden(self._reader.host.store, ids, user, queues)

    def check_account(self, name: str) -> None:
        """Raises `InputError` unless jobs can run as that Unix account. Makes its folders."""
        from oarlock._files import accounts

        accounts.find(name)
        host = self._shared.current_host()
        for runtime in host.config.runtimes:
            if parent := self._accounts_folder(host, runtime):
                account_folder(host, name, parent)

    def account_of(self, job: str) -> str | None:
        """The Unix account that it runs as: "" for this process's own, and None for a cluster's."""
        host = self._shared.host
        record = host.store.find(job, peek=True)
        local = record.binding.account or record.binding.runtime_type == "local"
        return record.binding.account if local else None

    @staticmethod
    def _accounts_folder(host: Host, runtime: str) -> Path | None:
        kind = host.registry.runtimes.get(host.config.runtimes[runtime].type)
        if kind is None or kind.accounts_folder is RuntimeClient.accounts_folder:
            return None  # without starting a cluster's client
        return host.plugins.runtime(runtime).accounts_folder()

    def follow(
        self, job: str, position: str | None = None, **options: Any
    ) -> Iterator[tuple[list[LogChunk | Event], str]]:
        """`Client.follow` with its `options`, in batches, and never waiting for the next.

        A batch may be empty. With it comes the `position` from which a later call goes on.
        """
        follower = Follower(self.client()._connection, job, **options)
        if position:
            follower.seek(position)

        def batches() -> Iterator[tuple[list[LogChunk | Event], str]]:
            while not follower.done:
                yield follower.poll(), follower.position

        return batches()

    # Acting

    def client(self, user: str = "") -> Client:
        """A client whose events name `user`. Do not close it, or give it anyone's job files."""
        with self._lock:
            if user not in self._clients:
                client = Client(self.home)
                client._connect(self._shared.on_behalf_of(user))
                self._clients[user] = client
            return self._clients[user]

    def screened(self, user: str, screen: Screen) -> Client:
        """As `client`, but each of its verbs is `screen(carry_out, verb, arguments)`.

        A plugin's verb is lent this same client.
        """
        return ScreenedClient(self.client(user), screen)

    def check(
        self,
        jobs: Sequence[JobBundle],
        *,
        user: str,
        approve: Callable[[JobSpec, str], None],
        runtime: str | None = None,
        any_runtime: bool = False,
        account: str = "",
    ) -> list[tuple[JobSpec, Sequence[Manifest], int]]:
        """Offline: each job with its defaults, what it would create, and its snapshot's limit.

        With `any_runtime`, a job that needs another kind of runtime only gets a warning.
        """
        checked = self._check(
            jobs, user, approve, runtime, {}, account, offline=True, any_runtime=any_runtime
        )
        return [(one.job.spec, one.rendered, one.snapshot_limit) for one in checked]

    def submit(
        self,
        jobs: Sequence[JobBundle],
        *,
        user: str,
        approve: Callable[[JobSpec, str], None],
        environment: Mapping[str, str],
        runtime: str | None = None,
        key: str | None = None,
        account: str = "",
    ) -> list[JobInfo]:
        """Store all of the jobs as `user`'s, or none. No path in a job is read.

        `approve` gets each job as it would be stored, with its runtime's type, and raises to
        refuse it. `environment` stands for the shell's, and `runtime` for the flag.
        A job runs in its bundle's snapshot, which the caller has checked, or in an empty folder.
        A `key` is committed with the jobs: for a week, repeating it returns the same ones.
        On a runtime that can, the jobs run as the Unix `account`.
        """
        connection = self.client(user)._connection
        keyed = IdempotencyKey(json.dumps([user, key]), _digest(jobs, runtime)) if key else None
        if keyed and (earlier := stored_earlier(connection.host, keyed)):
            return job_infos(connection.host, earlier)
        checked = self._check(jobs, user, approve, runtime, environment, account, offline=False)
        return store_and_wake(connection, checked, keyed)

    def rerun(
        self,
        jobs: Sequence[str],
        changes: JobBundle,
        *,
        resume: bool,
        user: str,
        approve: Callable[[JobSpec, str], None],
        environment: Mapping[str, str],
        key: str | None = None,
        account: str = "",
    ) -> list[JobInfo]:
        """As `Client.rerun`, with the rest as for `submit`.

        The `spec` of `changes` has the overrides, and its `snapshot` is any new one.
        Another user's job keeps the account that it had.
        """
        connection = self.client(user)._connection
        digest = _digest([changes], json.dumps([jobs, resume]))
        keyed = IdempotencyKey(json.dumps([user, key]), digest) if key else None
        if keyed and (earlier := stored_earlier(connection.host, keyed)):
            return job_infos(connection.host, earlier)
        host, warn, overrides = (
            connection.current_host(),
            cache(connection.warn),
            dict(changes.spec),
        )
        for name in overrides.keys() & {"working_dir", "snapshot_files"}:
            raise InputError("cannot be changed through a server", field=name)
        origin = self._origin(changes, environment, account)
        requests = Reruns(host, overrides, warn, resume=resume, remote=origin).requests(jobs)
        checked = _approved(check_requests(host, requests, offline=False), approve)
        return store_and_wake(connection, checked, keyed)

    def forecast(
        self,
        jobs: Sequence[JobBundle],
        *,
        listing: Sequence[Manifest] | None = None,
        strategy: str | None = None,
        runtime: str | None = None,
    ) -> list[Mapping[str, Any]]:
        """As `Client.forecast`. No path in a job is read."""
        connection = self.client()._connection
        host, specs = connection.current_host(), []
        for job in jobs:
            with about_file(job.source, connection.warn) as warn:
                specs.append(_spec(host, job, runtime, warn))
        return forecast_specs(host, specs, connection.warn, listing, strategy)

    def _check(
        self,
        jobs: Sequence[JobBundle],
        user: str,
        approve: Callable[[JobSpec, str], None],
        runtime: str | None,
        environment: Mapping[str, str],
        account: str,
        **how: bool,
    ) -> list[Submission]:
        connection = self.client(user)._connection
        host, warn_once, requests = connection.current_host(), cache(connection.warn), []
        for job in jobs:
            with about_file(job.source, warn_once) as warn:
                spec = _spec(host, job, runtime, warn)
                origin = self._origin(job, environment, account)
                check_sizes(spec)
                requests.append(Request(spec=spec, warn=warn, source=job.source, origin=origin))
        return _approved(check_requests(host, requests, **how), approve)

    def _origin(self, job: JobBundle, environment: Mapping[str, str], account: str) -> Origin:
        def capture(runtime: RuntimeClient) -> Mapping[str, str]:
            with self._lock:  # reading the umask changes it for a moment
                captured = runtime.capture_environment()
            return {k: v for k, v in captured.items() if k not in os.environ} | {**environment}

        return Origin(
            snapshot=job.snapshot, git_commit=job.git_commit, capture=capture, account=account
        )


def _approved(
    checked: list[Submission], approve: Callable[[JobSpec, str], None]
) -> list[Submission]:
    for submission in checked:
        with about_file(submission.source, lambda _: None):
            for job in submission.jobs:
                approve(job.spec, job.binding.runtime_type)
    return checked


def _spec(host: Host, job: JobBundle, runtime: str | None, warn: Callable[[str], None]) -> JobSpec:
    without_paths: dict[str, Any] = {"working_dir": None, "snapshot_files": {}}
    spec = parse_options(JobSpec, job.spec).model_copy(update=without_paths)
    return override(host, spec, {"runtime": runtime} if runtime else {}, warn)


def _digest(jobs: Sequence[JobBundle], runtime: str | None) -> str:
    parts = [runtime, *(vars(replace(job, source="")) for job in jobs)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


class _Hosted(Connection):
    """Lives long, so it looks at the configuration again; and leaves upkeep to the controller."""

    def __init__(self, home: Home, config: Any, warn: Callable[[str], None], user: str) -> None:
        super().__init__(home, config, warn)
        self.user = user
        self._fresh_until = 0.0
        self._options: tuple[Host | None, dict[str, Any]] = (None, {})

    def on_behalf_of(self, user: str) -> "_Hosted":
        other = _Hosted(self.home, self.config, self.warn, user)
        other._store, other.registry = self.host.store, self.host.registry
        return other

    def options(self, name: str) -> Any:
        host = self.host
        if self._options[0] is not host:
            remotes = host.registry.remotes
            self._options = (
                host,
                {
                    key: parse_options(cls.options_model, host.config.options.get(key, {}))
                    for key, cls in remotes.items()
                },
            )
        return self._options[1][name]

    @property
    def host(self) -> Host:
        if self._host is None:
            return self.reopen()
        if time.monotonic() >= self._fresh_until:
            self._fresh_until = time.monotonic() + _FRESH_SECONDS
            with contextlib.suppress(InputError):
                self.reopen()
        return self._host

    def tended_host(self) -> Host:
        return self.host

    def ensure_controller(self) -> None:
        pass

    def stop_controller_with_lower_limits(self) -> int | None:
        return None
