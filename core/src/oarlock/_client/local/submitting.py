"""Checking and submitting jobs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from oarlock._client.connection import Connection
from oarlock._contracts.runtime import Manifest
from oarlock._controller import process
from oarlock._host.info import job_infos
from oarlock._host.submission import storing
from oarlock._host.submission.checks import Submission
from oarlock._host.submission.job_files import JobLike, check_jobs, require_one
from oarlock._model.info import JobInfo
from oarlock._model.spec import JobSpec


def validate(connection: Connection, job: JobLike, overrides: Mapping[str, Any]) -> list[JobSpec]:
    checked = _check(connection, [job], overrides, offline=True, any_runtime=True)
    return [submission.job.spec for submission in checked]


def dry_run(connection: Connection, job: JobLike, overrides: Mapping[str, Any]) -> list[Manifest]:
    checked = _check(connection, [job], overrides, offline=True)
    return [manifest for submission in checked for manifest in submission.rendered]


def submit(
    connection: Connection, jobs: Sequence[JobLike], overrides: Mapping[str, Any], only_one: bool
) -> list[JobInfo]:
    checked = _check(connection, jobs, overrides, offline=False)
    if only_one:
        require_one(checked, jobs[0])
    return store_and_wake(connection, checked)


def store_and_wake(
    connection: Connection,
    submissions: Sequence[Submission],
    key: storing.IdempotencyKey | None = None,
) -> list[JobInfo]:
    """Store the jobs, then wake or start the controller, which admits and launches them."""
    host = connection.host
    local = [submission.job.binding.runtime_type == "local" for submission in submissions]
    with storing.job_folders(host, submissions):
        lock = connection.stop_controller_with_lower_limits() if any(local) else None
        try:
            with host.store.transaction():
                stored = job_infos(host, storing.insert(host, submissions, key))
        finally:
            if lock is not None:
                process.spawn(host.home, lock)
    if lock is None:
        # Another runtime's plugin may hold what a fork must not share, such as credentials.
        connection.wake_controller(fork=all(local))
    return stored


def _check(
    connection: Connection,
    jobs: Iterable[JobLike],
    overrides: Mapping[str, Any],
    *,
    offline: bool,
    any_runtime: bool = False,
) -> list[Submission]:
    host, warn_once = connection.current_host(), cache(connection.warn)
    return [
        one
        for job in jobs
        for one in check_jobs(
            host, job, overrides, warn_once, offline=offline, any_runtime=any_runtime
        )
    ]
