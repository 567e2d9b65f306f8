"""A job as users see it. It never holds the job's environment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from oarlock._host.host import Host
from oarlock._host.record import JobRecord
from oarlock._host.shortfall import Shortfalls
from oarlock._model.errors import InputError, NotFoundError
from oarlock._model.job import JobStatus, ReplicaState
from oarlock._model.resources import Resources


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """`reason` says what a waiting job lacks, or why a job failed.

    `attempt` is 0 until it is first admitted. `restarts` counts only those after a failure.
    `place` is its turn in its queue. `target` is the size that `scale` asked for.
    `commands` has each role's, as the job gave it. `snapshot_dir` is the copy of the working
    directory in which it runs, if that is on the host. `warnings` do not change the verdict.
    """

    id: str
    name: str
    status: JobStatus
    reason: str
    attempt: int
    replicas: tuple[ReplicaState, ...]
    framework: str
    runtime: str
    queue: str
    priority: int
    gang_scheduler: str
    user: str
    restarts: int
    place: int | None
    elastic: bool
    target: int | None
    resources: Resources
    working_dir: str | None
    output_dir: str | None
    git_commit: str | None
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    commands: Mapping[str, str | tuple[str, ...] | None] = field(default_factory=dict)
    snapshot_dir: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class AttemptInfo:
    """One start of a job's gang. `reason` says why it ended, or what it waits for."""

    number: int
    reason: str
    replicas: tuple[ReplicaState, ...]


def attempt_infos(host: Host, job: JobRecord) -> list[AttemptInfo]:
    found = (host.store.attempt(job.id, number) for number in range(1, job.attempt + 1))
    infos = [AttemptInfo(number=a.number, reason=a.reason, replicas=a.replicas) for a in found if a]
    if job.open:
        infos.append(AttemptInfo(number=job.attempt, reason=job.reason, replicas=job.replicas))
    return infos


def job_info(host: Host, job: JobRecord, shortfalls: Shortfalls | None = None) -> JobInfo:
    shortfalls = shortfalls or Shortfalls(host)
    spec, queued = job.spec, job.status == JobStatus.QUEUED
    sizes = job.sizes or job.sizes_with()
    replicas = job.replicas or tuple(
        ReplicaState(role=role, index=index) for role in sizes for index in range(sizes[role])
    )
    if job.status.final and not job.attempt:
        replicas = tuple(replace(replica, status="terminated") for replica in replicas)
    if job.needs_newer:
        reason = "; ".join(filter(None, [job.needs_newer, job.reason]))
    else:
        reason = shortfalls.explain(job) if queued else job.reason or _scaling(job, shortfalls)
    code = os.path.join(host.home.jobs, job.id, "code") if spec.snapshot else None
    return JobInfo(
        id=job.id,
        name=spec.name,
        status=job.status,
        reason="; ".join(filter(None, [job.problem, reason])),
        attempt=job.attempt,
        replicas=replicas,
        framework=spec.framework,
        runtime=job.runtime,
        queue=job.queue,
        priority=spec.priority,
        gang_scheduler=job.binding.gang_scheduler,
        user=job.user,
        restarts=sum(job.retries.values()),
        place=shortfalls.place(job) if queued else None,
        elastic=spec.elastic_role is not None,
        target=job.target,
        resources=job.demand(job.sizes_with() if queued else sizes),
        working_dir=spec.working_dir,
        output_dir=job.output_dir and os.path.join(host.home.jobs, job.id, job.output_dir),
        git_commit=job.git_commit,
        labels=spec.labels,
        annotations=spec.annotations,
        submitted_at=job.submitted_at,
        started_at=job.first_started_at,
        finished_at=job.finished_at,
        commands={name: role.command for name, role in spec.roles.items()},
        snapshot_dir=code if code and os.path.isdir(code) else None,
        warnings=job.warnings,
    )


def stored_earlier(host: Host, key: str, digest: str) -> list[JobInfo]:
    """The jobs that were stored under an idempotency key, if any."""
    asked, job_ids = host.store.request(key) or (digest, [])
    if asked != digest:
        raise InputError("was used for another request; send a new one", field="key")
    jobs = [host.store.get(job_id) for job_id in job_ids]
    if None in jobs:
        raise NotFoundError(f"{job_ids[jobs.index(None)]} was submitted, and has been deleted")
    return [job_info(host, job) for job in jobs if job]


def _scaling(job: JobRecord, shortfalls: Shortfalls) -> str:
    role = job.spec.elastic_role
    if not (role and job.target and job.status == JobStatus.RUNNING):
        return ""
    missing = job.target - job.sizes[role]
    if missing <= 0:
        return ""
    lack = shortfalls.lack(job, job.demand({role: missing}))
    return f"at {job.sizes[role]} of its target of {job.target}{': ' if lack else ''}{lack}"
