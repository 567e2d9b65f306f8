"""Stores checked jobs, all of them or none: first their files, and then their records."""

import contextlib
import logging
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from oarlock._host import installations
from oarlock._host.admission.fit import check_queue
from oarlock._host.host import Host
from oarlock._host.store.events import SUBMITTED
from oarlock._host.store.record import JobRecord, replace
from oarlock._host.store.sweeps import SweepRecord
from oarlock._host.submission.checks import Origin, Submission
from oarlock._host.submission.reruns import check_earlier
from oarlock._model.errors import InputError, NotFoundError, OarlockError
from oarlock._model.spec import JobSpec

_log = logging.getLogger(__name__)
_LIMITS = ("max_parallel", "max_submitted")


class IdempotencyKey(NamedTuple):
    """A client's key for a submission that it may repeat, and a digest of what it asked for."""

    key: str
    digest: str


@contextlib.contextmanager
def job_folders(host: Host, submissions: Sequence[Submission]) -> Iterator[None]:
    """Makes each job's folder and snapshot. Those of jobs that are then not stored are removed."""
    commit_of, packed = cache(git_commit), dict[object, Path]()
    try:
        for submission in submissions:
            archive = host.snapshot(submission.jobs[0])
            archive.parent.mkdir(parents=True, exist_ok=True)
            if submission.origin:
                _take_upload(submission, submission.origin, archive)
            else:
                _take_snapshot(host, submission, archive, commit_of, packed)
        yield
    finally:
        for job in (submission.jobs[0] for submission in submissions):
            with contextlib.suppress(OarlockError, OSError):
                if host.store.version(job.id) is None:
                    host.snapshot(job).unlink(missing_ok=True)
                    host.snapshot(job).parent.rmdir()


def insert(
    host: Host, submissions: Sequence[Submission], key: IdempotencyKey | None
) -> list[JobRecord]:
    """Call it in a transaction. With a `key` that was used before, it returns those jobs."""
    if key and (earlier := stored_earlier(host, key)):
        return earlier
    store, installation = host.store, installations.own_installation(host)
    jobs, batches, own = [], set[str](), installations.key_of(installation)
    for submission in submissions:
        job, runtime = submission.job, submission.runtime
        # Again, as the queue may have been closed since.
        check_queue(job, host.queues.find(job.queue, job.runtime, "queue"), runtime)
        if submission.earlier:
            _take_over(host, submission.earlier.id, job)
        if submission.sweep:
            _add_to_sweep(host, submission.sweep, submission.points)
        fields: dict[str, Any]
        fields = {"installation": own, "git_commit": job.git_commit, "handed_over": job.handed_over}
        for one in submission.jobs:
            one = replace(one, spec=_stored_spec(host, submission, one), **fields)
            jobs.append(store.insert(one, None if one.batch in batches else submission.shell_env))
            batches |= {one.batch} - {""}
            store.events.add_for(one, one.submitted_at, one.status, SUBMITTED, host.actor)
        capacity = runtime.capacity()
        store.facts.capacity.set(None if capacity is None else dict(capacity.milli), job.runtime)
        _log.debug("storing %s in queue %s of runtime %s", job.id, job.queue, job.runtime)
    if key:
        ids = [job.id for job in jobs]
        store.facts.add_keyed(key.key, {"digest": key.digest, "jobs": ids, "time": host.clock()})
    installations.remember(store, installation)
    return jobs


def _stored_spec(host: Host, submission: Submission, job: JobRecord) -> JobSpec:
    """A job that has no working directory on this machine names the copy of its snapshot."""
    if not submission.origin or submission.origin.working_dir:
        return job.spec
    code = None if submission.runtime.ships_code else str(host.work_folder(job) / "code")
    return job.spec.model_copy(update={"working_dir": code})


def _take_over(host: Host, earlier_id: str, job: JobRecord) -> None:
    """A rerun may take the earlier job's output folder, and its place in its sweep."""
    if (earlier := host.store.get(earlier_id)) is None:
        raise NotFoundError(f"{earlier_id} has been deleted")
    check_earlier(host, earlier, resume=bool(job.output_of))
    changed = replace(earlier, resumed=earlier.resumed or bool(job.output_of))
    if earlier.point and job.point and earlier.point.sweep == job.point.sweep:
        changed = replace(changed, point=replace(earlier.point, replaced=True))
    if changed != earlier:
        host.store.save(changed)


def _add_to_sweep(host: Host, added: SweepRecord, points: Sequence[JobRecord]) -> None:
    sweep = host.store.sweeps.get(added.id) or replace(added, size=0, seq=host.store.next_seq())
    if points and points[0].point and points[0].point.index != sweep.size:
        raise OarlockError(f"the sweep {sweep.id} has changed meanwhile; submit it again")
    limits = {key: getattr(added, key) or getattr(sweep, key) for key in _LIMITS}
    host.store.sweeps.put(replace(sweep, size=sweep.size + added.size, **limits))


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
    host: Host,
    submission: Submission,
    archive: Path,
    commit_of: Callable[[str], str | None],
    packed: dict[object, Path],
) -> None:
    """A folder is packed once for all the jobs of a submission."""
    job, folder = submission.job, submission.job.spec.working_dir or "."
    submission.job = replace(job, git_commit=commit_of(folder))
    limit, leaves = submission.snapshot_limit, submission.runtime.ships_code
    further = submission.snapshot_files
    key = (folder, limit, leaves, *further.items())
    if job.spec.snapshot and key in packed:
        _share(packed[key], archive)
    elif job.spec.snapshot:
        from oarlock._files.snapshot import pack

        how: dict[str, Any] = {"leaves_machine": leaves, "outputs": job.spec.outputs}
        try:
            warnings = pack(Path(folder), archive, limit, host.home.root, further=further, **how)
        except InputError as error:
            error.source = submission.source
            raise
        packed[key] = archive
        for warning in warnings:
            submission.warn(warning)


def _take_upload(submission: Submission, origin: Origin, archive: Path) -> None:
    from oarlock._files.snapshot import pack_nothing

    submission.job = replace(submission.job, git_commit=origin.git_commit)
    if origin.snapshot:
        _share(origin.snapshot, archive)
    elif submission.job.spec.snapshot:
        pack_nothing(archive)


def _share(source: Path, archive: Path) -> None:
    if not archive.exists():  # the reruns of a sweep's points have one between them
        try:
            os.link(source, archive)
        except OSError:
            shutil.copyfile(source, archive)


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
