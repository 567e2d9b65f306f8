"""Counts the GPUs and CPUs that jobs hold.

An attempt holds all of its gang's requests from when its first replica starts until its last ends,
and through the pause before a restart. Its row is stored in the transaction that closes it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock._host.store.record import JobRecord
from oarlock._host.store.store import Store
from oarlock._host.store.usage import Holding, UsageTable, counted
from oarlock._model.errors import UnavailableError
from oarlock._model.job import ReplicaState

_JOBS_PER_WRITE = 500


@dataclass(frozen=True, kw_only=True)
class UsageTotal:
    user: str
    queue: str
    gpu_hours: float
    cpu_hours: float


def record(
    store: Store, old: JobRecord, new: JobRecord, gone: Sequence[ReplicaState], now: float
) -> None:
    """In the transaction that stores a change. `gone` is the last look at a closed attempt."""
    table = UsageTable(store)
    if old.open and (not new.open or new.attempt != old.attempt):
        held = _holding(store, old, gone, now)
        if old.attempt > 1:
            table.cut(old.id, old.attempt - 1, held.start)
        if old.restarting and new.holding and held.end > held.start:
            pause = old.not_before - (old.ending_at or now)
            held = held._replace(end=held.end + max(0.0, pause))
        table.add([held])
    elif old.holding and not new.holding:  # it left during the pause before a restart
        table.cut(old.id, old.attempt, now)


def totals(store: Store, since: float, until: float, now: float) -> list[UsageTotal]:
    """By user and then queue. Attempts that are open count up to `now`."""
    table, until = UsageTable(store), min(until, now)
    with contextlib.suppress(UnavailableError):  # on a full disk, they are worked out each time
        old = table.unrecorded_jobs()
        for at in range(0, len(old), _JOBS_PER_WRITE):
            table.complete(old[at : at + _JOBS_PER_WRITE])
    with store.transaction(write=False):  # so that one which closes meanwhile counts once
        rows = table.totals(since, until)
        others = table.unrecorded(table.unrecorded_jobs())
        others += [_holding(store, job, (), now) for job in open_jobs(store)]
    for held in others:
        if (seconds := min(held.end, until) - max(held.start, since)) > 0:
            rows.append((held.user, held.queue, held.gpus * seconds, held.cpus * seconds))
    gpus, cpus = (
        defaultdict[tuple[str, str], float](float),
        defaultdict[tuple[str, str], float](float),
    )
    for user, queue, gpu_seconds, cpu_seconds in rows:
        gpus[user, queue] += gpu_seconds / 3600
        cpus[user, queue] += cpu_seconds / 3600
    return [
        UsageTotal(user=key[0], queue=key[1], gpu_hours=gpus[key], cpu_hours=cpus[key])
        for key in sorted(cpus)
    ]


def open_jobs(store: Store) -> list[JobRecord]:
    return [job for job in map(store.get, store.active_ids(queued=False)) if job and job.open]


def _holding(store: Store, job: JobRecord, gone: Sequence[ReplicaState], now: float) -> Holding:
    roles = ((job.spec.roles[name], size) for name, size in job.sizes.items())
    amounts = counted((role.resources, role.processes, size) for role, size in roles)
    return Holding(
        job.id, job.attempt, job.user, job.queue, *amounts, *_span(store, job, gone, now)
    )


def _span(
    store: Store, job: JobRecord, gone: Sequence[ReplicaState], now: float
) -> tuple[float, float]:
    """By the replicas' own times, since they may have run while nobody looked."""
    ran = [*{r.name: r for r in (*job.replicas, *gone) if r.started_at}.values()]
    if not ran and job.running_at is None:
        return now, now
    # The job's own follows a clock that is set, but is late for one that was stopped at once.
    start = min(now, job.started_at or min((r.started_at or now for r in ran), default=now))
    # A runtime may forget a replica that it has stopped.
    stopping = job.ending_at if job.ending and not any(r.live for r in gone or ran) else None
    latest = now if stopping is None else min(now, stopping + job.spec.grace_period)
    ends = (_ended_at(store, replica, start, latest) for replica in ran or gone or job.replicas)
    return start, max(start, min(now, max(ends, default=latest)))


def _ended_at(store: Store, replica: ReplicaState, start: float, latest: float) -> float:
    end = replica.finished_at or latest
    lost_here = replica.disrupted and replica.exit_code is None and replica.node is None
    # It may have been found lost long after this machine restarted.
    if lost_here and (boot := store.facts.boot.get()) and start < boot[1]:
        return min(end, boot[1])
    return end
