"""Every transition of a job, as pure functions from a record to the next one."""

from collections.abc import Sequence

from oarlock._host.store.record import After, Ending, JobRecord, Wait, replace
from oarlock._model.attempt import AttemptStatus, Failure, RetryBudget
from oarlock._model.duration import format_duration
from oarlock._model.job import JobStatus, ReplicaState

# How long a secondary failure, such as a broken connection, waits for the original one.
SETTLE_SECONDS = 3.0
_OVERDUE_SECONDS = 30.0
_MAX_BACKOFF = 300.0
_STOPPED = "stopped on request"
_TIMED_OUT = "timed out"


def admit(job: JobRecord, elastic_size: int) -> JobRecord:
    return _open_attempt(replace(job, wait=Wait()), job.sizes_with(elastic_size))


def evict(job: JobRecord, reason: str, now: float) -> JobRecord:
    """Back to the queue, at no cost in restarts."""
    if job.restarting and job.binding.runtime_restarts:
        return job  # the next attempt may have begun, and is the one to evict
    return _leave(job, Ending(JobStatus.QUEUED, reason), now)


def resize(job: JobRecord, elastic_size: int, reason: str, now: float) -> JobRecord:
    """A graceful whole-gang restart, at no cost in restarts."""
    job = replace(job, next_sizes=job.sizes_with(elastic_size), rescale=False)
    return _end(job, Ending(JobStatus.SCALING, reason), now)


def resume(job: JobRecord, now: float) -> JobRecord:
    if job.ending and job.ending.then == JobStatus.SUSPENDED:
        return replace(job, ending=Ending(JobStatus.QUEUED, "resumed"), reason="resumed")
    if job.status == JobStatus.SUSPENDED:
        return _arrive(job, Ending(JobStatus.QUEUED), now)
    return replace(job, request=None)


def follow(job: JobRecord, after: tuple[After, ...], failure: str, now: float) -> JobRecord:
    """What follows from its dependencies as they now are. `failure` says why it can never run."""
    if failure and not (job.ending and job.ending.then.final):
        return _leave(job, Ending(JobStatus.TERMINATED, failure), now)
    return job if after == job.after else replace(job, after=after, waiting_since=now)


def advance(job: JobRecord, now: float) -> JobRecord:
    """What follows from requests and the clock alone."""
    if job.request == "abandon" and job.open:
        ending = Ending(JobStatus.TERMINATED, "abandoned; its replicas may still exist")
        return close_attempt(
            _end(job, ending, now), AttemptStatus(phase="pending", live=False), now
        )
    if job.status.final or (job.ending and job.ending.then.final):
        return job
    if job.request == "suspend":
        return _leave(replace(job, request=None), Ending(JobStatus.SUSPENDED, "suspended"), now)
    if job.request:
        return _leave(job, Ending(JobStatus.TERMINATED, _STOPPED), now)
    if job.status == JobStatus.RESTARTING and not job.open and now >= job.not_before:
        return _open_attempt(replace(job, waiting_since=now), job.sizes)
    if job.status == JobStatus.QUEUED:
        return _time_out_pending(job, now)
    return job


def is_stalled(job: JobRecord, seen: AttemptStatus, now: float) -> bool:
    deadline = _stall_deadline(job, seen)
    going_on = seen.phase in ("pending", "running") and not job.ending
    return going_on and deadline is not None and now >= deadline


def observe(job: JobRecord, seen: AttemptStatus, now: float, stall_cause: str = "") -> JobRecord:
    """What follows from the state of the open attempt."""
    job = replace(job, replicas=_merged(job, seen), problem="")
    if job.ending:
        overdue = now > (job.ending_at or now) + job.spec.grace_period + _OVERDUE_SECONDS
        left = next((replica for replica in job.replicas if replica.live), None)
        if overdue and left and left.exit_code is not None:
            still = "it may still be handing over its outputs"
            return replace(job, problem=f"{left.name} has ended, but is not yet gone; {still}")
        if overdue and left:
            where = f" on node {left.node}" if left.node else ""
            why = left.reason if left.status == "running" else ""
            problem = f"{left.name}{where} was killed, but is not yet seen gone"
            return replace(job, problem=f"{left.name}: {why}" if why else problem)
        return job
    if job.started_at is None:
        starts = [replica.started_at for replica in seen.replicas if replica.started_at]
        if starts or not (seen.phase == "pending" or (seen.failure and seen.failure.requeue)):
            # The runtime's clock may be another than ours, or ours may have been set since.
            earliest = job.submitted_at if job.binding.runtime_restarts else job.waiting_since
            started = min(now, max(earliest, min(starts, default=now)))
            job = replace(job, started_at=started, first_started_at=job.first_started_at or started)
    job = _with_warnings(job, seen.warnings)
    if seen.phase == "succeeded":
        return _end(_with_warnings(job, _if_warned(job, now)), Ending(JobStatus.SUCCEEDED), now)
    # A controller that returns late must not call a timely failure a timeout.
    when = _failed_at(job, seen, now) if seen.phase == "failed" else now
    if (deadline := _deadline(job)) is not None and when >= deadline:
        limit = format_duration(job.spec.timeout or 0)
        reason = f"{_TIMED_OUT}: it ran for its timeout of {limit}"
        job = replace(job, failing_since=when if seen.phase == "failed" else None)
        return _end(job, Ending(JobStatus.FAILED, reason), now)
    if seen.phase == "failed":
        failure = seen.failure or Failure(message=seen.reason or "failed")
        since = now if job.failing_since is None else job.failing_since
        if failure.collateral and seen.live and now < since + SETTLE_SECONDS:
            return replace(job, failing_since=since)
        return fail(job, failure, now)
    job = replace(job, failing_since=None, reason=seen.reason)
    if seen.phase == "pending":
        job = job if job.running_at is not None else _time_out_pending(job, now)
    else:
        running_at = now if job.running_at is None else job.running_at
        job = replace(job, status=JobStatus.RUNNING, running_at=running_at)
    if is_stalled(job, seen, now):
        limit = format_duration(job.spec.stall_timeout or 0)
        parts = (f"stalled: no replica printed anything for {limit}", stall_cause)
        return fail(job, Failure(message="; ".join(filter(None, parts))), now)
    return job


def fail(job: JobRecord, failure: Failure, now: float) -> JobRecord:
    """End the attempt, and restart the gang if its budget allows."""
    if failure.requeue:
        return evict(job, failure.message, now)
    name, limit = failure.budget or RetryBudget("max_restarts", job.spec.max_restarts)
    used = job.retries.get(name, 0)
    if failure.fatal or used >= limit:
        why = "not retried: a fatal error" if failure.fatal else f"{name} ({limit}) used up"
        reason = f"{failure.message} [{why}]" if limit else failure.message
        return _end(job, Ending(JobStatus.FAILED, reason), now)
    pause = job.spec.restart_backoff
    pause = min(pause * 2 ** min(used, 20), max(pause, _MAX_BACKOFF))
    job = replace(job, retries={**job.retries, name: used + 1}, not_before=now + pause)
    reason = f"{failure.message} [{name}: {used + 1} of {limit}]"
    return _end(job, Ending(JobStatus.RESTARTING, reason), now)


def reconsider(job: JobRecord, seen: AttemptStatus, now: float) -> JobRecord:
    """The attempt has been seen gone, and its failure may turn out to have had another cause."""
    ending, failure = job.ending, seen.failure
    if not (ending and failure) or job.request or job.binding.runtime_restarts:
        return job
    if ending.reason.startswith(_TIMED_OUT):
        if job.failing_since is not None or job.started_at is None:
            return job
        # It was taken to be running, but an outage may have hidden that it had crashed.
        earlier = max(0.0, job.ran_for - ((job.ending_at or now) - job.started_at))
        undone = replace(job, ending=None, ran_for=earlier, replicas=seen.replicas)
        failed = [r for r in seen.replicas if r.status == "failed"]
        last = max((r.finished_at or now for r in failed), default=now)
        own = all(r.exit_code and not (r.disrupted or r.reason) for r in failed)
        return fail(undone, failure, now) if own and last < (_deadline(undone) or 0) else job
    # When a machine dies, its peers often crash long before it is given up.
    lost = [r for r in seen.replicas if r.disrupted and r.finished_at and r.exit_code is None]
    blamed = next((r for r in job.replicas if ending.reason.startswith(f"{r.name} ")), None)
    if not (lost and blamed) or blamed.disrupted or blamed.name in {r.name for r in lost}:
        return job
    if blamed.exit_code in job.spec.fatal_exit_codes:
        return job
    retries = {
        name: used - (f" [{name}: {used} of " in ending.reason)
        for name, used in job.retries.items()
    }
    budget = RetryBudget("max_disruptions", job.spec.max_disruptions)
    failure = Failure(message=f"{lost[0].name} {lost[0].reason}", budget=budget)
    return fail(replace(job, retries=retries), failure, now)


def is_interrupted(job: JobRecord, seen: AttemptStatus) -> bool:
    """Whether the host is stopping or moving a job whose runtime may restart it meanwhile."""
    if not (job.ending and job.binding.runtime_restarts and seen.failure):
        return False
    stopped = job.ending.then == JobStatus.TERMINATED and job.request in ("stop", "kill")
    return stopped or job.ending.then in (JobStatus.QUEUED, JobStatus.SCALING, JobStatus.SUSPENDED)


def follow_restart(job: JobRecord, seen: AttemptStatus, now: float) -> JobRecord:
    """Its runtime has begun the next attempt, so what interrupted this one applies to that."""
    assert job.ending is not None
    assert seen.failure is not None
    if job.ending.then == JobStatus.SUSPENDED:
        job = replace(job, request=job.request or "suspend")
    job = replace(job, next_sizes=None, rescale=job.rescale or job.next_sizes is not None)
    if seen.failure.requeue:  # the host itself had asked for this restart, and has counted it
        return _end(job, Ending(JobStatus.RESTARTING, seen.failure.message), now)
    return fail(job, seen.failure, now)


def close_attempt(job: JobRecord, seen: AttemptStatus, now: float) -> JobRecord:
    """The attempt has been seen gone."""
    ending = job.ending
    assert ending is not None
    if seen.phase == "succeeded":
        ending = Ending(JobStatus.SUCCEEDED)  # it finished before it could be interrupted
        job = _with_warnings(job, seen.warnings)
    replicas = tuple(
        replace(replica, live=False)
        if _finished(replica)
        else replace(replica, status="terminated", reason="", live=False)
        for replica in _merged(job, seen)
    )
    job = replace(job, open=False, ending=None, problem="", replicas=replicas)
    if ending.then == JobStatus.SCALING:
        return _open_attempt(replace(job, waiting_since=now), job.next_sizes or job.sizes)
    if ending.then == JobStatus.RESTARTING and job.binding.runtime_restarts:
        # The runtime does the pausing. Between attempts, nothing could stop what it has started.
        return _open_attempt(replace(job, waiting_since=max(now, job.not_before)), job.sizes)
    job = _arrive(job, ending, now)
    return replace(job, finished_at=_ended_at(job, now)) if ending.then.final else job


def note_outputs(job: JobRecord, warnings: Sequence[str], lost: str) -> JobRecord:
    """For an attempt that is closed. A job whose outputs were `lost` has not succeeded."""
    if lost and job.status == JobStatus.SUCCEEDED:
        return replace(job, status=JobStatus.FAILED, reason=lost)
    return _with_warnings(job, [*warnings, *filter(None, [lost])])


def _ended_at(job: JobRecord, now: float) -> float:
    """By its replicas' own times, since it may have ended long before anyone looked."""
    ends = [r.finished_at or now for r in job.replicas if r.started_at or r.finished_at]
    return min(now, max(job.started_at or now, max(ends, default=now)))


def next_deadline(job: JobRecord, seen: AttemptStatus | None) -> float | None:
    """When the clock alone could change the job."""
    if job.ending or job.status.final or job.status == JobStatus.SUSPENDED:
        return None
    if job.status == JobStatus.RESTARTING:
        return job.not_before
    times = [_pending_deadline(job) if job.running_at is None or not job.open else None]
    if job.open:
        settle = None if job.failing_since is None else job.failing_since + SETTLE_SECONDS
        times += [_deadline(job), settle, _stall_deadline(job, seen) if seen else None]
    return min((time for time in times if time is not None), default=None)


def _open_attempt(job: JobRecord, sizes: dict[str, int]) -> JobRecord:
    return replace(
        job,
        status=JobStatus.PENDING,
        reason="",
        warnings=(),
        attempt=job.attempt + 1,
        open=True,
        launched=False,
        sizes=sizes,
        next_sizes=None,
        replicas=tuple(
            ReplicaState(role=role, index=index)
            for role, size in sizes.items()
            for index in range(size)
        ),
        started_at=None,
        running_at=None,
        failing_since=None,
    )


def _leave(job: JobRecord, ending: Ending, now: float) -> JobRecord:
    return _end(job, ending, now) if job.open else _arrive(job, ending, now)


def _end(job: JobRecord, ending: Ending, now: float) -> JobRecord:
    if job.ending is None and job.started_at is not None:
        ends = [replica.finished_at or now for replica in job.replicas]
        ran = min(now, max(ends, default=now)) - job.started_at
        job = replace(job, ran_for=job.ran_for + max(0.0, ran))
    status = JobStatus.TERMINATING
    if ending.then in (JobStatus.RESTARTING, JobStatus.SCALING):
        status = ending.then
    elif ending.then == JobStatus.SUCCEEDED and not any(r.live for r in job.replicas):
        status = job.status  # there is nothing to terminate
    since = job.ending_at if job.ending else now
    return replace(job, ending=ending, ending_at=since, status=status, reason=ending.reason)


def _arrive(job: JobRecord, ending: Ending, now: float) -> JobRecord:
    job = replace(job, status=ending.then, reason=ending.reason, next_sizes=None, wait=Wait())
    if ending.then.final:
        ttl = job.spec.ttl
        return replace(
            job, request=None, finished_at=now, expires_at=None if ttl is None else now + ttl
        )
    return replace(job, waiting_since=now) if ending.then == JobStatus.QUEUED else job


def _with_warnings(job: JobRecord, warnings: Sequence[str]) -> JobRecord:
    new = [warning for warning in warnings if warning not in job.warnings]
    return replace(job, warnings=(*job.warnings, *new)) if new else job


def _finished(replica: ReplicaState) -> bool:
    return replica.status not in ("pending", "running")


def _merged(job: JobRecord, seen: AttemptStatus) -> tuple[ReplicaState, ...]:
    """Once the host ends an attempt, a replica that is removed keeps its last known state."""
    if not job.ending:
        return seen.replicas
    known = {replica.name: replica for replica in job.replicas}
    for replica in seen.replicas:
        old = known.get(replica.name)
        known[replica.name] = (
            replace(old, live=replica.live) if old and replica.disrupted else replica
        )
    return tuple(known.values())


def _failed_at(job: JobRecord, seen: AttemptStatus, now: float) -> float:
    failed = [r for r in seen.replicas if r.status == "failed" and r.finished_at]
    if not failed:
        return min(now, max((r.finished_at or now for r in seen.replicas), default=now))
    first = min(failed, key=lambda replica: replica.finished_at or now)
    when = first.finished_at or now
    # How long it ran is by one clock, so that holds even if that clock is not ours.
    ran = when - (first.started_at or when)
    return max(min(now, when), (job.started_at or 0) + ran if first.exit_code is not None else 0)


def _deadline(job: JobRecord) -> float | None:
    if job.spec.timeout is None or job.started_at is None:
        return None
    return job.started_at + job.spec.timeout - job.ran_for


def _if_warned(job: JobRecord, now: float) -> list[str]:
    """A script that saves and exits when it is warned looks just like one that has finished."""
    deadline, name = _deadline(job), job.spec.warn_signal
    if not (name and deadline and _ended_at(job, now) >= deadline - job.spec.warn_seconds):
        return []
    return [f"it ended after {name} warned of its timeout, so it may have stopped before its end"]


def _stall_deadline(job: JobRecord, seen: AttemptStatus) -> float | None:
    # A service that never opens its port stalls a gang that is not yet running.
    starts = [r.started_at for r in seen.replicas if r.status == "running" and r.started_at]
    since = job.running_at or max(starts, default=None)
    if job.spec.stall_timeout is None or since is None:
        return None
    return max(since, job.started_at or 0, seen.last_output_at or 0) + job.spec.stall_timeout


def _pending_deadline(job: JobRecord) -> float | None:
    limit = job.spec.pending_timeout
    return None if limit is None or job.blocked else job.waiting_since + limit


def _time_out_pending(job: JobRecord, now: float) -> JobRecord:
    deadline = _pending_deadline(job)
    if deadline is None or now < deadline:
        return job
    limit = format_duration(job.spec.pending_timeout or 0)
    reason = f"did not start within its pending_timeout of {limit}"
    cause = job.wait.note or job.reason
    return _leave(job, Ending(JobStatus.FAILED, f"{reason}: {cause}" if cause else reason), now)
