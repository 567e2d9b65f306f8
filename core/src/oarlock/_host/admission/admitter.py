"""Runs admission for one runtime: reads the store, plans, and commits in one transaction."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter

from oarlock._contracts.guarded_policy import GuardedPolicy
from oarlock._contracts.queue import QueueInterface
from oarlock._host import lifecycle
from oarlock._host.admission.claims import Claim, Plan
from oarlock._host.admission.planner import plan
from oarlock._host.admission.policies import PolicyAdvisor
from oarlock._host.admission.queue_mirror import QueueMirror
from oarlock._host.admission.turns import Turns
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._host.store.store import StaleError
from oarlock._model.errors import describe
from oarlock._model.job import JobStatus
from oarlock._model.queue import JOBS, QueueInfo
from oarlock._model.resources import Resources

# Policies and mirrors can change their mind without an event.
_ASK_AGAIN_SECONDS = 2.0
_log = logging.getLogger(__name__)


class Admitter:
    """`watch` is given the runtime's queue plugin, if it has one, before it is used.

    While it `has_dependents`, any job that ends or is launched may change what it decides.
    """

    def __init__(self, host: Host, runtime: str, watch: Callable[[QueueInterface], None]) -> None:
        self._host = host
        self._runtime = runtime
        self._mirror = QueueMirror(host, runtime, watch)
        self._turns = Turns(host, runtime, _claim)
        self._jobs = self._turns.jobs
        self._quiet = self.has_dependents = False
        self._policies: list[GuardedPolicy] | None = None

    def close(self) -> None:
        for policy in self._policies or ():
            policy.close()

    def admit(self) -> tuple[list[str], float | None]:
        """One pass. Returns the jobs to act on, and the seconds after which to pass again."""
        try:
            return self._admit()
        except StaleError:
            self._turns.distrust()
            return [], 0.0

    def _admit(self) -> tuple[list[str], float | None]:
        host, turns = self._host, self._turns
        host.clock_steps.follow()
        with host.store.transaction(write=False):
            settings = host.queues.settings(self._runtime)
            # With nobody waiting and nothing elastic, there is nothing to read or to decide.
            quiet = self._quiet and host.store.only_holders(self._runtime)
            if not quiet:
                self._quiet = False
                turns.refresh()
        self.has_dependents = turns.has_dependents
        if followed := turns.follow_dependencies():
            return [job.id for job in followed if job.status != JobStatus.QUEUED], 0.0
        if not self._jobs:
            self._mirror.tidy()
            return [], None
        in_turn = turns.claims()
        try:
            capacity = self._capacity()
            newest = max(in_turn, key=attrgetter("seq")).id if in_turn else next(iter(self._jobs))
            self._mirror.aim(self._jobs[newest].binding)
            queues = self._mirror.sync(settings)
        except Exception as error:
            capacity = None
            queues = [replace(q, state="unavailable", reason=describe(error)) for q in settings]
        if quiet:
            return [], None
        claims, pause = self._apply_cooldowns(in_turn, host.clock())
        decided = self._plan(capacity, queues, claims)
        changed = self._commit(decided, settings, capacity)
        self._quiet = turns.all_hold and not any(claim.high for claim in claims)
        if any(claim.wait.note for claim in claims) or any(
            wait.note for wait in decided.waits.values()
        ):
            pause = min(pause or _ASK_AGAIN_SECONDS, _ASK_AGAIN_SECONDS)
        return changed, pause

    def _capacity(self) -> Resources | None:
        host = self._host
        if self._runtime in host.config.runtimes:
            return host.plugins.runtime(self._runtime).capacity()
        return host.plugins.bound_runtime(
            self._runtime, next(iter(self._jobs.values())).binding
        ).capacity()

    def _apply_cooldowns(
        self, given: Iterable[Claim], now: float
    ) -> tuple[list[Claim], float | None]:
        """The claims with cool-downs applied, and the time until the next one is over."""
        claims, pauses = [], []
        for claim in given:
            if claim.high and claim.size is not None:
                job = self._jobs[claim.id]
                if job.status == JobStatus.RUNNING and job.running_at is not None:
                    left = job.running_at + self._host.config.scheduling.cooldown - now
                    claim = replace(claim, settled=left <= 0)
                    pauses += [left] if left > 0 else []
            claims.append(claim)
        return claims, min(pauses, default=None)

    def _plan(
        self, capacity: Resources | None, queues: Sequence[QueueInfo], claims: Sequence[Claim]
    ) -> Plan:
        host, scheduling = self._host, self._host.config.scheduling
        if self._policies is None:
            self._policies = host.plugins.guarded_policies()
        limits = None if capacity is None else capacity.milli
        if capped := {queue.name for queue in queues if queue.max_jobs or queue.max_jobs_per_user}:
            claims = [
                replace(claim, need={**claim.need, JOBS: 1000}) if claim.queue in capped else claim
                for claim in claims
            ]
        if not self._policies or all(claim.size is not None for claim in claims):
            return plan(limits, queues, claims, backfill=scheduling.backfill)
        jobs = {claim.id: self._jobs[claim.id] for claim in claims}
        advisor = PolicyAdvisor(self._policies, jobs, host.queues.all(self._runtime))
        decided = plan(limits, queues, claims, backfill=scheduling.backfill, advisor=advisor)
        for job_id, error in advisor.errors.items():
            wait = decided.waits.get(job_id, self._jobs[job_id].wait)
            decided.waits[job_id] = replace(wait, note=error)
        for error in advisor.close():
            _log.warning("%s", error)
        return decided

    def _commit(
        self, decided: Plan, settings: Sequence[QueueInfo], capacity: Resources | None
    ) -> list[str]:
        """Store the plan. Only admission raises usage, so only its jobs and queues can be stale."""
        host, jobs, now = self._host, self._jobs, self._host.clock()
        changes = {name: replace(jobs[name], wait=wait) for name, wait in decided.waits.items()}
        for job_id, size in decided.admitted.items():
            changes[job_id] = lifecycle.admit(jobs[job_id], size)
        for job_id, evictor in decided.evicted.items():
            changes[job_id] = lifecycle.evict(jobs[job_id], f"preempted by {evictor}", now)
        for job_id, (size, why) in decided.resized.items():
            job = jobs[job_id]
            role = job.spec.elastic_role or ""
            reason = f"scaling {role} from {job.sizes[role]} to {size}, {why}"
            changes[job_id] = lifecycle.resize(job, size, reason, now)
        with host.store.transaction(write=bool(changes)):
            if changes and host.queues.settings(self._runtime) != settings:
                raise StaleError(self._runtime)
            for job in changes.values():
                self._turns.commit(job)
        host.store.facts.reserved_for.set(decided.reserved[:1], self._runtime)
        if capacity is not None:
            host.store.facts.capacity.set(dict(capacity.milli), self._runtime)
        return [*decided.admitted, *decided.evicted, *decided.resized]


def _claim(job: JobRecord) -> Claim | None:
    if not job.holding and (job.status != JobStatus.QUEUED or job.request or job.needs_newer):
        return None
    if job.needs_newer:  # it keeps what it holds, and is neither resized nor evicted
        held = dict(job.held().milli)
        return Claim(
            id=job.id,
            queue=job.queue,
            user=job.user,
            seq=job.seq,
            need=held,
            size=0,
            ending=True,
            keeps=0,
        )
    name = job.spec.elastic_role
    claim = Claim(
        id=job.id,
        queue=job.queue,
        user=job.user,
        priority=job.spec.priority,
        seq=job.seq,
        need=dict(job.demand(job.sizes_with()).milli),
        wait=job.wait,
    )
    if name:
        role = job.spec.roles[name]
        claim = replace(
            claim,
            unit=dict(role.resources.milli),
            low=role.bounds[0],
            start=job.target or role.replicas,
            high=job.target or role.bounds[1],
            asked=job.rescale,
        )
    if not job.holding:
        return claim
    size = job.held_sizes()[name] if name else 0
    then = job.ending.then if job.ending else None
    if then == JobStatus.SCALING and name and job.next_sizes:
        return replace(claim, size=size, ending=True, keeps=job.next_sizes[name])
    if job.request or then not in (None, JobStatus.RESTARTING):
        return replace(claim, size=size, ending=True)
    if job.status == JobStatus.RESTARTING:
        # It can be evicted between attempts, but is resized only once it has one.
        return replace(claim, size=size, asked=False, high=max(size, claim.high))
    return replace(claim, size=size)
