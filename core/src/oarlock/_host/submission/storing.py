"""Stores checked jobs, all of them or none: first their files, and then their records."""

import contextlib
import logging
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from oarlock._host import installations
from oarlock._host.admission.fit import check_queue
from oarlock._host.host import Host
from oarlock._host.store.events import SUBMITTED
from oarlock._host.store.record import JobRecord
from oarlock._host.submission.checks import Origin, Submission
from oarlock._model.errors import InputError, NotFoundError, OarlockError

_log = logging.getLogger(__name__)


class IdempotencyKey(NamedTuple):
    """A client's key for a submission that it may repeat, and a digest of what it asked for."""

    key: str
    digest: str


@contextlib.contextmanager
def job_folders(host: Host, submissions: Sequence[Submission]) -> Iterator[None]:
    """Makes each job's folder and snapshot. Those of jobs that are then not stored are removed."""
    commit_of = cache(git_commit)
    try:
        for submission in submissions:
            host.home.job_folder(submission.job.id).mkdir(parents=True)
            if submission.origin:
                _take_upload(host, submission, submission.origin)
            else:
                _take_snapshot(host, submission, commit_of)
        yield
    finally:
        for submission in submissions:
            with contextlib.suppress(OarlockError):
                if host.store.version(submission.job.id) is None:
                    shutil.rmtree(host.home.job_folder(submission.job.id), ignore_errors=True)


def insert(
    host: Host, submissions: Sequence[Submission], key: IdempotencyKey | None
) -> list[JobRecord]:
    """Call it in a transaction. With a `key` that was used before, it returns those jobs."""
    if key and (earlier := stored_earlier(host, key)):
        return earlier
    store, installation, jobs = host.store, installations.own_installation(host), []
    for submission in submissions:
        job, runtime = submission.job, submission.runtime
        # Again, as the queue may have been closed since.
        check_queue(job, host.queues.find(job.queue, job.runtime, "queue"), runtime)
        job = replace(job, installation=installations.key_of(installation))
        jobs.append(store.insert(job, submission.shell_env))
        store.events.add_for(job, job.submitted_at, job.status, SUBMITTED, host.actor)
        capacity = runtime.capacity()
        store.facts.capacity.set(None if capacity is None else dict(capacity.milli), job.runtime)
        _log.debug("storing %s in queue %s of runtime %s", job.id, job.queue, job.runtime)
    if key:
        ids = [job.id for job in jobs]
        store.facts.add_keyed(key.key, {"digest": key.digest, "jobs": ids, "time": host.clock()})
    installations.remember(store, installation)
    return jobs


def stored_earlier(host: Host, key: IdempotencyKey) -> list[JobRecord]:
    found = host.store.facts.keyed.get(key.key)
    if found is None:
        return []
    if found["digest"] != key.digest:
        raise InputError("was used for another request; send a new one", field="key")
    jobs = [host.store.get(job_id) for job_id in found["jobs"]]
    if None in jobs:
        raise NotFoundError(
            f"{found['jobs'][jobs.index(None)]} was submitted, and has been deleted"
        )
    return [job for job in jobs if job]


def _take_snapshot(
    host: Host, submission: Submission, commit_of: Callable[[str], str | None]
) -> None:
    job, folder = submission.job, submission.job.spec.working_dir or "."
    submission.job = replace(job, git_commit=commit_of(folder))
    if job.spec.snapshot:
        from oarlock._files.snapshot import pack

        archive, limit = host.home.snapshot(job.id), submission.snapshot_limit
        leaves = submission.runtime.ships_code
        try:
            warnings = pack(Path(folder), archive, limit, host.home.root, leaves_machine=leaves)
        except InputError as error:
            error.source = submission.source
            raise
        for warning in warnings:
            submission.warn(warning)


def _take_upload(host: Host, submission: Submission, origin: Origin) -> None:
    from oarlock._files.snapshot import pack_nothing

    job, archive = submission.job, host.home.snapshot(submission.job.id)
    folder = None if submission.runtime.ships_code else str(archive.with_name("code"))
    spec = job.spec.model_copy(update={"working_dir": folder})
    submission.job = replace(job, spec=spec, git_commit=origin.git_commit)
    if origin.snapshot:
        try:
            os.link(origin.snapshot, archive)
        except OSError:
            shutil.copyfile(origin.snapshot, archive)
    elif spec.snapshot:
        pack_nothing(archive)


def git_commit(folder: str) -> str | None:
    """The commit that `folder` is checked out at, if any."""
    path = Path(folder)
    if not any((parent / ".git").exists() for parent in (path, *path.parents)):
        return None
    command = ["git", "-C", folder, "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() or None
