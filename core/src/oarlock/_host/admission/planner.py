"""One admission pass over one runtime.

Queues take turns by fair share; within a queue, priority and then age decide. A job that fits
may overtake a blocked one only `backfill` times. After that, every resource that the blocked
job has ever lacked is kept for it, so it cannot starve; other resources still flow.
A job that its user's share holds back takes no part at all.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from oarlock._host.admission import autoscaler
from oarlock._host.admission.claims import Advisor, Amounts, Claim, Plan
from oarlock._host.admission.ledger import RUNTIME, Charge, Key, Ledger
from oarlock._host.admission.preemption import Preemption
from oarlock._host.admission.shares import Shares
from oarlock._host.store.record import Wait
from oarlock._model.queue import QueueInfo

# Freeing resources searches the running jobs, so only this many per queue try it in one pass.
_MAX_SEARCHES = 16
_FRESH = Wait()


def plan(
    capacity: Amounts | None,
    queues: Iterable[QueueInfo],
    claims: Sequence[Claim],
    *,
    backfill: int,
    advisor: Advisor | None = None,
) -> Plan:
    """Decide for a runtime with `capacity`, or with no fixed capacity if that is None."""
    return _Pass(capacity, queues, backfill, advisor or Advisor()).run(claims)


def _shape(claim: Claim) -> object:
    return claim.queue, *claim.need.items()


@dataclass
class _Blocked:
    claim: Claim
    charge: Charge
    wait: Wait


class _Pass:
    def __init__(
        self, capacity: Amounts | None, queues: Iterable[QueueInfo], backfill: int, advisor: Advisor
    ) -> None:
        self._queues = {queue.name: queue for queue in queues}
        self._ledger = Ledger(capacity, self._queues)
        self._shares = Shares(self._queues.values())
        self._backfill = backfill
        self._advisor = advisor
        self._plan = Plan()
        self._staying: dict[str, Claim] = {}
        self._admitted: list[Claim] = []
        self._overtakable: list[_Blocked] = []
        self._first_to_lack: defaultdict[str, set[Key]] = defaultdict(set)
        self._contested: set[Key] = set()
        self._searches = Counter[str]()
        self._hopeless: set[object] = set()

    def run(self, claims: Sequence[Claim]) -> Plan:
        lines: defaultdict[str, list[Claim]] = defaultdict(list)
        for claim in claims:
            if claim.size is not None:
                self._hold(claim)
            else:
                lines[claim.queue].append(claim)
        self._elastic = [job for job in self._staying.values() if job.unit or job.high]
        for job in self._elastic:
            if (job.size or 0) > job.high:
                self._resize(job, job.high, "as asked")
        self._take_turns(lines)
        self._grow()
        return self._plan

    def _hold(self, claim: Claim) -> None:
        self._ledger.take(claim.queue, claim.demand(claim.size))
        self._shares.take(claim, claim.demand(claim.size))
        if claim.ending:
            self._release(claim, claim.keeps)
        else:
            self._staying[claim.id] = claim

    def _release(self, claim: Claim, keeps: int | None) -> None:
        self._staying.pop(claim.id, None)
        self._ledger.releasing.update(self._ledger.charge(claim.queue, claim.demand(claim.size)))
        self._ledger.releasing.subtract(self._ledger.charge(claim.queue, claim.demand(keeps)))

    def _resize(self, claim: Claim, size: int, why: str) -> None:
        self._plan.resized[claim.id] = (size, why)
        self._release(claim, size)

    def _take_turns(self, lines: dict[str, list[Claim]]) -> None:
        ledger = self._ledger
        shares = {name: ledger.share(name) for name in lines}
        favoured: dict[str, list[Claim]] = {}
        for name, line in lines.items():
            line.sort(key=lambda claim: (-claim.priority, claim.seq), reverse=True)
            favoured[name] = [c for c in line if c.wait.claiming or self._is_kept_for(c.wait)]

        def turn(name: str) -> tuple[int, float, int, int, str]:
            head, behind = lines[name][-1], favoured[name]
            # Resources freed or kept for a job must not go to a queue with a lower share.
            if behind and any(claim.wait.claiming for claim in behind):
                rank = 0
            elif ledger.owed(name, head.need):
                rank = 1
            else:
                rank = 2 if behind and behind[-1].priority == head.priority else 3
            return rank, shares[name], -head.priority, head.seq, name

        turns = [turn(name) for name in lines]
        heapq.heapify(turns)
        while turns:
            name = heapq.heappop(turns)[-1]
            claim = lines[name].pop()
            if favoured[name] and favoured[name][-1] is claim:
                favoured[name].pop()
            if self._consider(claim):
                shares[name] = ledger.share(name)
            if lines[name]:
                heapq.heappush(turns, turn(name))

    def _is_kept_for(self, wait: Wait) -> bool:
        return bool(wait.lacked) and wait.overtaken >= self._backfill

    def _consider(self, claim: Claim) -> bool:
        """True if it is admitted."""
        # Free resources only shrink in a pass, so a backlog of like jobs is judged once.
        if _shape(claim) in self._hopeless and claim.wait == _FRESH:
            return False
        queue, ledger = self._queues[claim.queue], self._ledger
        if queue.state == "unavailable":
            return self._set_wait(
                claim, Wait(note=f"queue {queue.name} is unavailable: {queue.reason}")
            )
        if not self._shares.allows(claim, claim.need):
            return self._set_wait(claim, _FRESH)
        charge = ledger.charge(claim.queue, claim.need)
        lacking = ledger.lacking(charge)
        if lacking:
            if ledger.possible(charge):
                self._block(claim, charge, lacking)
            return False
        if note := self._advisor.refusal(claim, queue, ledger.used[claim.queue]):
            return self._set_wait(claim, Wait(note=note))
        if note := self._advisor.unready(claim):
            return self._set_wait(claim, Wait(note=note))
        ledger.take(claim.queue, claim.need)
        self._shares.take(claim, claim.need)
        self._plan.admitted[claim.id] = claim.low
        self._admitted.append(claim)
        for blocked in self._overtakable.copy():
            if not blocked.wait.lacked.isdisjoint(charge):
                blocked.wait = replace(blocked.wait, overtaken=blocked.wait.overtaken + 1)
                self._overtakable.remove(blocked)
                self._track(blocked)
        return True

    def _set_wait(self, claim: Claim, wait: Wait) -> bool:
        if wait == claim.wait:
            self._plan.waits.pop(claim.id, None)
        else:
            self._plan.waits[claim.id] = wait
        return False

    def _block(self, claim: Claim, charge: Charge, lacking: list[Key]) -> None:
        # Until its own queue has capacity, a job has no say over the runtime's resources.
        wanted = {key for key in lacking if key[0] != RUNTIME} or set(lacking)
        seen = self._first_to_lack[claim.queue]
        tracked = bool(claim.wait.lacked) or not wanted <= seen
        searches = self._searches[claim.queue] < _MAX_SEARCHES or claim.wait.claiming
        if not (tracked or searches or claim.wait.note):
            self._hopeless.add(_shape(claim))
            return
        queue = self._queues[claim.queue]
        note = self._advisor.refusal(claim, queue, self._ledger.used[claim.queue])
        # A job that a policy has refused earns no reservation until the policy relents.
        if note := note or (claim.wait.note and self._advisor.unready(claim)):
            self._set_wait(claim, Wait(note=note))
            return
        self._contested |= wanted
        wait = replace(claim.wait, claiming=False, note="")
        if searches and self._free_resources(claim, charge):
            self._set_wait(claim, replace(wait, claiming=True))
            self._reserve(claim, charge, charge)
        elif tracked:
            seen |= wanted
            self._track(_Blocked(claim, charge, replace(wait, lacked=wait.lacked | wanted)))
        else:
            self._set_wait(claim, wait)
            self._hopeless.add(_shape(claim))

    def _track(self, blocked: _Blocked) -> None:
        self._set_wait(blocked.claim, blocked.wait)
        if blocked.wait.overtaken < self._backfill:
            self._overtakable.append(blocked)
        elif self._shares.allows(
            blocked.claim, blocked.claim.need
        ):  # what overtook may be its user's
            self._reserve(blocked.claim, blocked.charge, blocked.wait.lacked)

    def _reserve(self, claim: Claim, charge: Charge, keys: Iterable[Key]) -> None:
        """Its user's share too, or their later jobs could use that up and waste what is kept."""
        self._ledger.reserve(charge, keys)
        self._shares.take(claim, claim.need)
        self._plan.reserved.append(claim.id)

    def _free_resources(self, claim: Claim, charge: Charge) -> bool:
        """Shrink elastic jobs, else evict, else both; but only if the job will then fit."""
        self._searches[claim.queue] += 1
        ledger, preempts = self._ledger, self._queues[claim.queue].preemption
        deficit = ledger.deficit(charge)
        if not deficit:
            # Jobs that are ending anyway suffice. One that could have evicted gets what they free.
            return claim.wait.claiming or preempts
        elastic = [job for job in self._elastic if job.settled and job.id in self._staying]
        sizes, missing = autoscaler.shrink(elastic, deficit, ledger, claim.queue)
        victims: list[Claim] = []
        if missing and preempts:
            search = Preemption(claim, deficit, [*self._staying.values()], ledger, self._queues)
            candidates = search.candidates()
            candidates = list(self._advisor.evictable(claim, candidates)) if candidates else []
            sizes, victims = {}, search.choose(candidates, deficit)
            if candidates and not victims:
                spared = [job for job in elastic if job not in candidates]
                sizes, missing = autoscaler.shrink(spared, deficit, ledger, claim.queue)
                victims = search.choose(candidates, missing)
        if (missing and not victims) or self._advisor.unready(claim):
            return False
        for job_id, size in sizes.items():
            self._resize(self._staying[job_id], size, f"to free resources for {claim.id}")
        for victim in victims:
            self._plan.evicted[victim.id] = claim.id
            self._release(victim, None)
        return True

    def _grow(self) -> None:
        # Starting larger costs no restart, so new jobs come before running ones.
        starting = [(job, job.low, job.start) for job in self._admitted if job.start > job.low]
        self._plan.admitted.update(autoscaler.grow(starting, self._ledger, self._shares, ()))
        running = [
            (job, job.size or 0, job.high)
            for job in self._elastic
            if job.id in self._staying
            # A job that no limit applies to has no idle capacity to grow into.
            and (job.asked or (job.settled and self._ledger.charge(job.queue, job.unit)))
        ]
        grown = autoscaler.grow(running, self._ledger, self._shares, self._contested)
        for job_id, size in grown.items():
            why = "as asked" if self._staying[job_id].asked else "into idle capacity"
            self._plan.resized[job_id] = (size, why)
