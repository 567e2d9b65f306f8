"""Describes a stored job or sweep for users."""

import os
from collections.abc import Iterable
from dataclasses import replace

from oarlock._host.admission.shortfall import Shortfalls
from oarlock._host.holders import Holders
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._host.store.sweeps import SweepRecord
from oarlock._host.usage import read_usage
from oarlock._model.info import AttemptInfo, JobInfo
from oarlock._model.job import JobStatus, ReplicaState
from oarlock._model.sweep import SweepInfo, overall_status


def attempt_infos(host: Host, job: JobRecord) -> list[AttemptInfo]:
    found = (host.store.attempt(job.id, number) for number in range(1, job.attempt + 1))
    infos = [AttemptInfo(number=a.number, reason=a.reason, replicas=a.replicas) for a in found if a]
    if job.open:
        infos.append(AttemptInfo(number=job.attempt, reason=job.reason, replicas=job.replicas))
    return infos


def job_infos(host: Host, jobs: Iterable[JobRecord]) -> list[JobInfo]:
    shortfalls = Shortfalls(host)
    holders = Holders(host, shortfalls)
    return [job_info(host, job, shortfalls, holders) for job in jobs]


def job_info(
    host: Host, job: JobRecord, shortfalls: Shortfalls | None = None, holders: Holders | None = None
) -> JobInfo:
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
    elif job.status == JobStatus.PENDING and job.launched and job.blocked:
        reason = shortfalls.dependencies(job)
    else:
        reason = shortfalls.explain(job) if queued else job.reason or _scaling(job, shortfalls)
    folder = job.binding.account_folder or host.home.jobs
    code = os.path.join(folder, job.id, "code") if spec.snapshot else None
    uploaded = code and (spec.working_dir or "").endswith(
        f"/{job.id}/code"
    )  # the home may have moved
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
        working_dir=code if uploaded else spec.working_dir,
        output_dir=host.output_location(job),
        git_commit=job.git_commit,
        labels=spec.labels,
        annotations=spec.annotations,
        submitted_at=job.submitted_at,
        started_at=job.first_started_at,
        finished_at=job.finished_at,
        commands={name: role.command for name, role in spec.roles.items()},
        snapshot_dir=code if code and os.path.isdir(code) else None,
        warnings=job.warnings,
        point=job.point,
        after=tuple(dependency.id for dependency in job.after),
        usage=read_usage(os.path.join(host.home.jobs, job.id)) if job.attempt else (),
        ran_for=_ran_for(job, host.clock()),
        holders=(holders or Holders(host, shortfalls)).of(job) if queued else (),
    )


def _ran_for(job: JobRecord, now: float) -> float | None:
    """The record counts each attempt up to the decision to end it."""
    if job.started_at is None:
        return None if job.first_started_at is None else job.ran_for
    if job.open and not job.ending:
        return job.ran_for + max(0.0, now - job.started_at)
    if not (job.ending.then if job.ending else job.status).final:
        return job.ran_for
    # Its last grace period counts too: a script may spend it saving.
    ends = [r.finished_at or (now if r.live else 0.0) for r in job.replicas]
    end = min(max(ends, default=0.0), job.finished_at or now)
    return job.ran_for + max(0.0, end - (job.ending_at or end))


def sweep_info(host: Host, sweep: SweepRecord) -> SweepInfo:
    counts = host.store.sweeps.counts(sweep.id)
    copied = ("id", "name", "size", "max_parallel", "runtime", "queue", "user", "submitted_at")
    commands = {k: tuple(v) if isinstance(v, list) else v for k, v in sweep.commands.items()}
    return SweepInfo(
        **{key: getattr(sweep, key) for key in copied},
        status=overall_status({**sweep.deleted, **counts}),
        deleted=sweep.deleted,
        counts=counts,
        commands=commands,
    )


def _scaling(job: JobRecord, shortfalls: Shortfalls) -> str:
    role = job.spec.elastic_role
    if not (role and job.target and job.status == JobStatus.RUNNING):
        return ""
    missing = job.target - job.sizes[role]
    if missing <= 0:
        return ""
    lack = shortfalls.lack(job, job.demand({role: missing}))
    return f"at {job.sizes[role]} of its target of {job.target}{': ' if lack else ''}{lack}"
