"""Checking and submitting jobs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

from oarlock._client.connection import Connection
from oarlock._contracts.runtime import Manifest
from oarlock._controller import process
from oarlock._host.admission.shortfall import Shortfalls
from oarlock._host.info import job_info
from oarlock._host.submission import storing, waiting
from oarlock._host.submission.checks import Submission
from oarlock._host.submission.further_files import with_further_files
from oarlock._host.submission.job_files import JobLike, read_requests, require_one
from oarlock._host.submission.lint import missing_scripts
from oarlock._host.submission.requests import Request, check_requests
from oarlock._host.submission.reruns import Reruns
from oarlock._model.info import JobInfo
from oarlock._model.spec import JobSpec

_MANY = 1000


def validate(connection: Connection, job: JobLike, overrides: Mapping[str, Any]) -> list[JobSpec]:
    requests = _read(connection, [job], overrides)
    checked = check_requests(connection.host, requests, offline=True, any_runtime=True)
    # A job that runs says this itself, and the file may be made in the meantime.
    for one in checked:
        if one.spec.snapshot or not one.runtime.ships_code:
            for warning in missing_scripts(one.job.spec, one.snapshot_files):
                one.warn(warning)
    return [submission.job.spec for submission in checked]


def dry_run(connection: Connection, job: JobLike, overrides: Mapping[str, Any]) -> list[Manifest]:
    requests = _read(connection, [job], overrides)
    checked = check_requests(connection.host, requests, offline=True)
    for one in checked:
        if one.sweep and one.sweep.size > len(one.points):
            one.warn(f"this shows the first {len(one.points)} of its {one.sweep.size:,} points")
    return [manifest for submission in checked for manifest in submission.rendered]


def submit(
    connection: Connection,
    jobs: Sequence[JobLike],
    overrides: Mapping[str, Any],
    only_one: bool | Literal["or related"],
) -> list[JobInfo]:
    requests = _read(connection, jobs, overrides, offline=False)
    if only_one:
        specs = [request.spec for request in requests]
        require_one(specs, jobs[0], or_related=only_one == "or related")
    return store_and_wake(connection, check_requests(connection.host, requests, offline=False))


def rerun(
    connection: Connection, jobs: Sequence[str], resume: bool, overrides: Mapping[str, Any]
) -> list[JobInfo]:
    host = connection.current_host()
    requests = Reruns(host, overrides, cache(connection.warn), resume=resume).requests(jobs)
    return store_and_wake(connection, check_requests(host, requests, offline=False))


def store_and_wake(
    connection: Connection,
    submissions: Sequence[Submission],
    key: storing.IdempotencyKey | None = None,
) -> list[JobInfo]:
    """Store the jobs, then wake or start the controller, which admits and launches them."""
    host = connection.host
    local = [submission.job.binding.runtime_type == "local" for submission in submissions]
    warnings = waiting.hand_over(host, submissions)
    warnings += waiting.snapshots_taken_too_soon(host, submissions)
    for submission in submissions:
        submission.ask_runtime()
    with storing.job_folders(host, submissions):
        lock = connection.stop_controller_with_lower_limits() if any(local) else None
        try:
            with host.store.transaction():
                jobs, shortfalls = storing.insert(host, submissions, key), Shortfalls(host)
                # The rest come from what this has read, so that others need not wait for them.
                stored = [job_info(host, job, shortfalls) for job in jobs[:_MANY]]
                if waiting.wait_without_snapshot(submissions, shortfalls):
                    warnings.append(waiting.NO_SNAPSHOT)
        finally:
            if lock is not None:
                process.spawn(host.home, lock)
    stored += [job_info(host, job, shortfalls) for job in jobs[_MANY:]]
    if lock is None:
        # Another runtime's plugin may hold what a fork must not share, such as credentials.
        # Nor should a controller keep the memory of a large sweep.
        connection.wake_controller(fork=all(local) and len(jobs) <= _MANY)
    for warning in warnings:
        connection.warn(warning)
    return stored


def _read(
    connection: Connection,
    jobs: Iterable[JobLike],
    overrides: Mapping[str, Any],
    *,
    offline: bool = True,
) -> list[Request]:
    host, warn_once = connection.current_host(), cache(connection.warn)
    return [
        one
        for job in with_further_files(jobs, lambda: host.registry)
        for one in read_requests(host, job, overrides, warn_once, offline=offline)
    ]
