"""Decides who holds a job until its turn, and says what its wait depends on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from oarlock._host.admission.shortfall import Shortfalls
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._host.submission.checks import Submission
from oarlock._model.queue import share
from oarlock._model.resources import Resources

NO_SNAPSHOT = (
    "note: a job that waits without a snapshot runs its code as that is when it starts; "
    "--snapshot freezes the code now"
)


def hand_over(host: Host, submissions: Sequence[Submission]) -> list[str]:
    """Mark the jobs that their runtime may hold. Returns warnings for those that need us."""
    batch, warnings = {submission.job.id: submission.job for submission in submissions}, []
    for submission in submissions:
        job, sweep, runtime = submission.job, submission.sweep, submission.runtime
        if not (job.after or sweep):
            continue
        able = "dependencies" in runtime.capabilities
        if able and not _own_rules(host, job):
            submission.job = replace(job, handed_over=True)
            why = next(filter(None, _late_dependencies(host, job, batch)), "")
            if sweep:
                submission.sweep = replace(sweep, max_submitted=(most := runtime.max_submitted()))
                why = why or f"it takes {most:,} points at once" * (sweep.size > most)
        elif able:
            why = _own_rules(host, job)
        else:
            limited = job.after or (sweep and sweep.size > (sweep.max_parallel or sweep.size))
            why = "it cannot hold them itself" if limited and runtime.ships_code else ""
        if why and not submission.remote:
            warnings.append(
                f"jobs that wait go to {job.runtime} only while this machine is on and connected, "
                f"so keep a laptop open: {why}"
            )
    return [*dict.fromkeys(warnings)]


def _own_rules(host: Host, job: JobRecord) -> str:
    """What only this host could apply."""
    queue = host.queues.get(job.runtime, job.queue)
    if queue and (queue.max or queue.max_jobs or share(queue)):
        return f"queue {queue.name} has a max"
    return next((f"the policy {name} applies" for name in host.config.policies), "")


def _late_dependencies(host: Host, job: JobRecord, batch: dict[str, JobRecord]) -> list[str]:
    """For each: why its runtime may not have it yet when `job` could be handed over."""
    store, reasons = host.store, []
    for after in job.after:
        stored = store.sweeps.points(after.id)[-1:] if after.is_sweep else [after.id]
        other = batch.get(after.id) or next(map(store.get, stored), None)
        live = after.id in batch or (after.is_sweep and store.sweeps.is_live(after.id))
        if other and (live or not other.status.final):
            elsewhere = other.runtime != job.runtime
            reasons.append(
                f"{after.name} runs on {other.runtime}" if elsewhere else _own_rules(host, other)
            )
    return reasons


def snapshots_taken_too_soon(host: Host, submissions: Sequence[Submission]) -> list[str]:
    """A note for each live job whose writes to a folder will miss a later job's snapshot of it."""
    batch, notes = {submission.job.id: submission.job for submission in submissions}, {}
    for job in (one.job for one in submissions if one.job.spec.snapshot and not one.origin):
        for after in job.after:
            other = batch.get(after.id) or host.store.get(after.id)
            in_place = other and not (other.spec.snapshot or other.status.final)
            if other and in_place and other.spec.working_dir == job.spec.working_dir:
                notes[after.id] = (
                    f"note: {job.spec.name} runs in a snapshot taken now, so it will not see what "
                    f"{after.name} writes to this folder; its outputs are in $OARLOCK_INPUT_DIR"
                )
    return [*notes.values()]


def wait_without_snapshot(submissions: Sequence[Submission], shortfalls: Shortfalls) -> bool:
    """Once they are stored: whether one will run its folder's code, but not at once."""
    by_queue = defaultdict[tuple[str, str], list[Submission]](list)
    for submission in submissions:
        if not shortfalls.doomed(submission.job):
            by_queue[submission.job.runtime, submission.job.queue].append(submission)
    for group in by_queue.values():
        in_place = [one for one in group if not (one.job.spec.snapshot or one.runtime.ships_code)]
        if not in_place:
            continue
        for one in in_place:
            limit = one.sweep and one.sweep.max_parallel
            if shortfalls.dependencies(one.job) or len(one.jobs) > (limit or len(one.jobs)):
                return True
        sizes = (one.job.demand(one.job.sizes_with()) * len(one.jobs) for one in group)
        job, queue = in_place[0].job, shortfalls.queue(in_place[0].job)
        limits = filter(None, (queue.max_jobs, queue.max_jobs_per_user))
        crowded = any(queue.running + queue.waiting > limit for limit in limits)
        if crowded or shortfalls.lack(job, sum(sizes, Resources())):
            return True
    return False
