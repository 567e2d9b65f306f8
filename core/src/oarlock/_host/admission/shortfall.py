"""Says what a job lacks, with amounts. Worked out when it is read, so it is never stale."""

from collections.abc import Mapping
from functools import cache, partial

from oarlock._host.admission import dependencies
from oarlock._host.admission.fit import never_fits
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._host.store.store import Store
from oarlock._model.queue import JOBS, QueueInfo, share
from oarlock._model.resources import Resources, format_amount


class Shortfalls:
    """Explains several queued jobs from one reading of the store."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._queues: dict[str, dict[str, QueueInfo]] = {}
        self._places: dict[tuple[str, str], dict[int, int]] = {}
        store = host.store
        self._judged = cache(partial(dependencies.judge, store))
        self._sweep_limit = cache(partial(_sweep_limit, store))
        self._capacity = cache(store.facts.capacity.get)
        self._use_by_user = cache(host.queues.use_by_user)
        self._reserved_for = cache(store.facts.reserved_for.get)

    def place(self, job: JobRecord) -> int:
        """From 1, within its queue."""
        key = (job.runtime, job.queue)
        if key not in self._places:
            self._places[key] = {seq: n for n, seq in enumerate(self._host.store.line(*key), 1)}
        return self._places[key].get(job.seq, 1)

    def dependencies(self, job: JobRecord) -> str:
        """Which jobs it still waits for, if any."""
        judged, failure = self._judged(job.after)
        return failure or dependencies.waiting_for(judged)

    def doomed(self, job: JobRecord) -> bool:
        """Whether a dependency has ended in a way that keeps it from ever running."""
        return bool(self._judged(job.after)[1])

    def explain(self, job: JobRecord) -> str:
        if awaited := self.dependencies(job):
            return awaited
        place = f"place {self.place(job)} in queue {job.queue}"
        limit = self._sweep_limit(job.point.sweep, job.handed_over) if job.point else ""
        lack = limit or self.lack(job, job.demand(job.sizes_with()))
        evicting = "others are stopping to free resources" if job.wait.claiming else ""
        parts = [job.wait.note, lack, evicting, job.reason]
        return f"{place}: {'; '.join(filter(None, parts)) or 'about to be admitted'}"

    def queue(self, job: JobRecord) -> QueueInfo:
        if job.runtime not in self._queues:
            self._queues[job.runtime] = {q.name: q for q in self._host.queues.all(job.runtime)}
        queues = self._queues[job.runtime]
        return queues.get(job.queue) or QueueInfo(name=job.queue, runtime=job.runtime)

    def lack(self, job: JobRecord, need: Resources) -> str:
        """`need` against what is free."""
        queue, queues = self.queue(job), self._queues[job.runtime]
        stored = self._capacity(job.runtime)
        capacity = None if stored is None else Resources.from_milli(stored)
        if never := never_fits(need, queue, capacity):
            return f"{never}; it cannot start unless that is raised"
        short = self.over_share(job, need)
        short += _short(need, queue.max, queue.used, f"under the max of queue {queue.name}")
        if capacity is not None:
            used = sum((other.used for other in queues.values()), Resources())
            short += _short(need, capacity, used, f"on runtime {job.runtime}")
        if queue.max_jobs and queue.running >= queue.max_jobs and not job.holding:
            short.append(f"the queue runs {queue.running} jobs, and its max is {queue.max_jobs}")
        if short:
            return "; ".join(short)
        ahead = self._reserved_for(job.runtime) or []
        if ahead and job.id != ahead[0] and (any(need.milli.values()) or queue.max_jobs_per_user):
            needs = f"needs {need}; " * bool(need)
            return f"{needs}what is free is kept for {ahead[0]}, which is ahead"
        return ""

    def over_share(self, job: JobRecord, need: Resources) -> list[str]:
        """`need` against what is left of its user's share of its queue."""
        queue = self.queue(job)
        if not share(queue):
            return []
        used = self._use_by_user(job.runtime, job.queue).get(job.user, Resources())
        where = f"under {job.user}'s share of queue {queue.name}"
        short, running = _short(need, queue.max_per_user, used, where), used.get(JOBS, 0)
        if (most := queue.max_jobs_per_user) and running >= most and not job.holding:
            short.append(f"{job.user} runs {running} of {most} jobs {where}")
        return short


def _sweep_limit(store: Store, sweep_id: str, handed_over: bool) -> str:
    sweep, held = store.sweeps.get(sweep_id), store.sweeps.holding(sweep_id)
    limit = sweep and (sweep.max_submitted if handed_over else sweep.max_parallel)
    if not limit or held < limit:
        return ""
    if handed_over:
        return f"its runtime has {held} points of its sweep, and takes no more at once"
    return f"its sweep runs {held} at once, and its max_parallel is {limit}"


def _short(need: Resources, total: Resources, used: Resources, where: str) -> list[str]:
    free: Mapping[str, int] = (total - used).milli
    return [
        f"needs {name} {format_amount(name, amount)}, and {format_amount(name, free[name])} of "
        f"{format_amount(name, total.milli[name])} is free {where}"
        for name, amount in need.milli.items()
        if amount > free.get(name, amount)
    ]
