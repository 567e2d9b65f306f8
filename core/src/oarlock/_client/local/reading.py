"""Looking at jobs. None of this loads a plugin, except to read logs that only a plugin can."""

import builtins
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oarlock._client.connection import Connection
from oarlock._client.local.following import Follower, wait_until
from oarlock._host.attempt import removal
from oarlock._host.attempt.logs import AttemptLogs
from oarlock._host.info import attempt_infos, job_info, job_infos, sweep_info
from oarlock._model.errors import NotFoundError, quote
from oarlock._model.info import AttemptInfo, JobInfo
from oarlock._model.job import Event
from oarlock._model.log import LogChunk, LogPage, LogRequest
from oarlock._model.sweep import SweepInfo


def list(connection: Connection, user: str | None, **filters: Any) -> builtins.list[JobInfo]:
    host = connection.tended_host()
    with host.store.transaction(write=False):
        # Two users' names may differ only in case.
        filters["user" if user is None or host.store.has_user(user) else "user_in_any_case"] = user
        return job_infos(host, host.store.page(**filters))


def status(connection: Connection, job: str) -> JobInfo:
    host = connection.tended_host()
    with host.store.transaction(write=False):
        return job_info(host, host.store.find(job, peek=True))


def sweep(connection: Connection, name: str) -> SweepInfo:
    host = connection.tended_host()
    with host.store.transaction(write=False):
        if found := host.store.find_sweep(name):
            return sweep_info(host, found)
    raise NotFoundError(f"no sweep has the id or name {quote(name)}; see `oarlock list`")


def sweeps(connection: Connection, limit: int | None) -> builtins.list[SweepInfo]:
    host = connection.tended_host()
    with host.store.transaction(write=False):
        return [sweep_info(host, found) for found in host.store.sweeps.newest(limit)]


def attempts(connection: Connection, job: str) -> builtins.list[AttemptInfo]:
    host = connection.tended_host()
    with host.store.transaction(write=False):
        return attempt_infos(host, host.store.find(job, peek=True))


def events(
    connection: Connection, job: str | None, after: int, limit: int | None, newest: bool
) -> builtins.list[Event]:
    store = connection.tended_host().store
    job = None if job is None else store.find(job, peek=True).id
    limit = -1 if limit is None else limit
    return store.events.read(job=job, after=after, limit=limit, newest=newest)


def logs(
    connection: Connection, job: str, replica: str | None, attempt: int | None, **lines: Any
) -> Iterator[LogChunk]:
    host = connection.tended_host()
    found = AttemptLogs(host, host.store.find(job, peek=True), attempt, replica)
    found.select(**lines)
    return found.read_all()


def read_log(connection: Connection, job: str, request: LogRequest, attempt: int | None) -> LogPage:
    host = connection.tended_host()
    return AttemptLogs(host, host.store.find(job, peek=True), attempt, request.replica).page(
        request
    )


def follow(connection: Connection, job: str, **options: Any) -> Iterator[LogChunk | Event]:
    return iter(Follower(connection, job, **options))


def wait(connection: Connection, job: str, timeout: float | None) -> JobInfo:
    return wait_until(connection, connection.host.store.find(job, peek=True), timeout=timeout)


def outputs(connection: Connection, job: str) -> builtins.list[Path]:
    return removal.outputs(connection.host, connection.host.store.find(job, peek=True))
