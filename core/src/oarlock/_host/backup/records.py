"""Changes to a copy of the store, so that it claims nothing that the copy does not have."""

from collections.abc import Collection

from oarlock._host import lifecycle
from oarlock._host.commit import commit
from oarlock._host.host import Host
from oarlock._host.store.record import Ending, JobRecord, replace
from oarlock._model.attempt import AttemptStatus
from oarlock._model.errors import OarlockError
from oarlock._model.job import JobStatus

_GONE = AttemptStatus(phase="pending", live=False)


def let_go(copy: Host, job: JobRecord) -> None:
    """Its replicas belong to the original, so the copy must never look for them or judge them."""
    if not job.state_known:
        raise OarlockError(f"cannot back up {job.id}: it {job.needs_newer}")
    # Elsewhere than in the home, the original would use the same folder, pods or allocation.
    self_contained = job.binding.runtime_type == "local" and not job.binding.account
    if not job.holding and (self_contained or job.status != JobStatus.QUEUED):
        return
    # A success is not passed on, since its outputs may not have been kept yet.
    if job.ending and job.ending.then in (JobStatus.FAILED, JobStatus.TERMINATED):
        ending = job.ending
    elif job.request in ("stop", "kill", "abandon"):
        ending = Ending(JobStatus.TERMINATED, "stopped on request")
    elif self_contained and job.open and not (job.launched or job.ending or job.request):
        ending = Ending(JobStatus.QUEUED, "restored from a backup")
    else:
        reason = f"it was {job.status} when this home was backed up; `oarlock resume` runs it"
        ending = Ending(JobStatus.SUSPENDED, reason)
    # If no attempt is open, this changes only its status.
    new = lifecycle.close_attempt(replace(job, ending=ending, request=None), _GONE, copy.clock())
    commit(copy, job, new)


def forget(copy: Host, job_ids: Collection[str]) -> None:
    """Remove jobs whose files may be missing, and suspend those that would read their outputs."""
    store, missing = copy.store, set(job_ids)
    with store.transaction():
        for job in filter(None, map(store.get, job_ids)):
            missing |= {job.point.sweep} if job.point else set()
            store.sweeps.note_removal(job)
            store.remove(job.id)
        for job_id, _, dependency in store.live_dependencies() if missing else ():
            if dependency in missing and (reader := store.get(job_id)):
                reason = f"{dependency} was deleted during the backup; its outputs may be missing"
                commit(copy, reader, replace(reader, status=JobStatus.SUSPENDED, reason=reason))
