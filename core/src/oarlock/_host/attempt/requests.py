"""What users ask of a stored job, as changes to its record. The controller does the rest."""

from collections.abc import Mapping
from dataclasses import replace

from oarlock._host import lifecycle
from oarlock._host.admission.fit import check_nodes, check_queue, never_fits
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord, Wait
from oarlock._model.errors import InputError, OarlockError
from oarlock._model.job import JobStatus
from oarlock._model.options import parse_options
from oarlock._model.spec import JobSpec


def stop(job: JobRecord, *, force: bool) -> JobRecord:
    if job.status.final or job.request in ("kill", "abandon"):
        return job
    return replace(job, request="kill" if force else "stop")


def abandon(job: JobRecord) -> JobRecord:
    if job.open and not job.problem:
        raise OarlockError(f"{job.id} can still be reached; stop it instead of abandoning it")
    return job if job.status.final else replace(job, request="abandon")


def suspend(job: JobRecord) -> JobRecord:
    _require_live(job, "suspended")
    then = job.ending.then if job.ending else job.status
    return job if then == JobStatus.SUSPENDED else replace(job, request="suspend")


def resume(job: JobRecord, now: float) -> JobRecord:
    _require_live(job, "resumed")
    return lifecycle.resume(job, now)


def scale(host: Host, job: JobRecord, target: int | None) -> JobRecord:
    name = job.spec.elastic_role
    if name is None:
        raise InputError(f"{job.id} is not elastic; give a role min_replicas and max_replicas")
    _require_live(job, "scaled")
    if target is None:
        return replace(job, target=None, rescale=False)
    low, high = job.spec.roles[name].bounds
    if not low <= target <= high:
        raise InputError(f"{target} is outside the bounds of role {name}; choose {low} to {high}")
    queue = host.queues.get(job.runtime, job.queue) or host.queues.find(job.queue, job.runtime)
    runtime = host.plugins.bound_runtime(job.runtime, job.binding)
    check_nodes(job, job.sizes_with(target), runtime.node_capacities())
    if why := never_fits(job.demand(job.sizes_with(target)), queue, runtime.capacity()):
        raise InputError(f"{target} replicas can never fit: the job {why}")
    return replace(
        job, target=target, rescale=job.holding and (job.next_sizes or job.sizes)[name] != target
    )


def update(
    host: Host,
    job: JobRecord,
    priority: int | str | None,
    queue: str | None,
    tables: Mapping[str, Mapping[str, str | None]],
) -> JobRecord:
    keys = job.spec.model_dump()
    for key, changes in tables.items():
        keys[key] = {k: v for k, v in {**keys[key], **changes}.items() if v is not None}
    if priority is not None:
        keys["priority"] = priority
    if queue is not None:
        keys["queue"] = queue
    spec = parse_options(JobSpec, keys)
    new = replace(job, spec=spec, relabel=job.relabel or (job.open and any(tables.values())))
    if priority is None and queue is None:
        return new
    # Admitted, but still waiting for its gang scheduler, which also serves by priority.
    if job.status == JobStatus.PENDING and not job.launched and queue is None:
        return new
    if job.status not in (JobStatus.QUEUED, JobStatus.SUSPENDED):
        fix = "" if job.status.final else "; suspend it first"
        raise OarlockError(
            f"{job.id} is {job.status}, and priority and queue change only while a job waits{fix}"
        )
    if new.queue != job.queue:
        found = host.queues.find(new.queue, job.runtime)
        if found.runtime != job.runtime:
            raise InputError(
                f"queue {found.name} is on runtime {found.runtime}, and {job.id} is on "
                f"{job.runtime}; submit it again instead"
            )
        check_queue(new, found, host.plugins.bound_runtime(job.runtime, job.binding))
    return replace(new, wait=Wait())


def _require_live(job: JobRecord, verb: str) -> None:
    if job.status.final:
        raise OarlockError(f"{job.id} cannot be {verb}: it has ended ({job.status})")
    if job.request in ("stop", "kill", "abandon") or (job.ending and job.ending.then.final):
        raise OarlockError(f"{job.id} cannot be {verb}: it is ending")
