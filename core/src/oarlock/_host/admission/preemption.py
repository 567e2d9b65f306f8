"""Chooses the fewest whole gangs whose eviction frees enough."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from oarlock._host.admission.claims import Claim
from oarlock._host.admission.ledger import RUNTIME, Charge, Ledger, relieve
from oarlock._model.queue import QueueInfo

# The smallest set is found by search; past this many tries, a greedy one is good enough.
_MAX_TRIES = 5000


class Preemption:
    """For one blocked job. `staying` are the jobs that hold resources and are not ending."""

    def __init__(
        self,
        claim: Claim,
        deficit: Charge,
        staying: Sequence[Claim],
        ledger: Ledger,
        queues: Mapping[str, QueueInfo],
    ) -> None:
        self._claim = claim
        self._deficit = deficit
        self._staying = staying
        self._ledger = ledger
        self._queues = queues
        self._short = [name for scope, name in deficit if scope == RUNTIME]
        self._used: dict[str, Counter[str]] = {name: Counter() for name in queues}
        for job in staying:
            self._used[job.queue].update(job.demand(job.size))

    def candidates(self) -> list[Claim]:
        """Who may be evicted, cheapest first: low priority, then young."""
        claim = self._claim
        guaranteed, used = self._queues[claim.queue].min.milli, self._ledger.used[claim.queue]
        # It reclaims only if it would then borrow nothing that any queue is guaranteed.
        # Nobody can reclaim from it in turn, so evictions cannot go round in a circle.
        promised = {name for queue in self._queues.values() for name in queue.min}
        owed = any(name in guaranteed for name in self._short) and all(
            used[name] + claim.need.get(name, 0) <= guaranteed.get(name, 0) for name in promised
        )
        found = [
            job
            for job in self._staying
            if (
                job.priority < claim.priority
                if job.queue == claim.queue
                else owed and self._borrowing(job.queue, self._used[job.queue])
            )
            and self._freed(job).keys() & self._deficit.keys()
        ]
        return sorted(found, key=lambda job: (job.priority, -job.seq))

    def choose(self, candidates: Sequence[Claim], deficit: Charge) -> list[Claim]:
        """The victims, or none if no choice of them would free enough."""
        freed = {job.id: self._freed(job) for job in candidates}

        def enough(victims: Sequence[Claim]) -> bool:
            return all(sum(freed[v.id].get(k, 0) for v in victims) >= n for k, n in deficit.items())

        if not enough(candidates):
            return []
        for victims in itertools.islice(self._subsets(candidates, freed, deficit), _MAX_TRIES):
            if enough(victims) and self._permitted(victims):
                return list(victims)
        chosen: list[Claim] = []
        left = deficit
        for job in sorted(candidates, key=lambda job: -_coverage(freed[job.id], deficit)):
            if _coverage(freed[job.id], left) and self._permitted([*chosen, job]):
                chosen.append(job)
                left = relieve(left, freed[job.id])
        if left:
            return []
        for job in reversed(chosen.copy()):
            if enough([other for other in chosen if other is not job]):
                chosen.remove(job)
        return chosen

    @staticmethod
    def _subsets(
        candidates: Sequence[Claim], freed: Mapping[str, Charge], deficit: Charge
    ) -> Iterator[Sequence[Claim]]:
        fewest = 1
        for key, amount in deficit.items():
            largest = sorted((charge.get(key, 0) for charge in freed.values()), reverse=True)
            fewest = max(fewest, 1 + sum(total < amount for total in itertools.accumulate(largest)))
        for count in range(fewest, len(candidates) + 1):
            yield from itertools.combinations(candidates, count)

    def _freed(self, job: Claim) -> Charge:
        return self._ledger.charge(job.queue, job.demand(job.size))

    def _borrowing(self, queue: str, used: Mapping[str, int]) -> bool:
        guaranteed = self._queues[queue].min.milli
        mine = self._queues[self._claim.queue].min.milli
        return any(used.get(n, 0) > guaranteed.get(n, 0) for n in self._short if n in mine)

    def _permitted(self, victims: Sequence[Claim]) -> bool:
        """Another queue loses a gang only while it is above its min."""
        others = [job for job in victims if job.queue != self._claim.queue]
        used = {job.queue: self._used[job.queue].copy() for job in others}
        for job in sorted(others, key=lambda job: sum(self._freed(job).values())):
            if not self._borrowing(job.queue, used[job.queue]):
                return False
            used[job.queue].subtract(job.demand(job.size))
        return True


def _coverage(freed: Charge, deficit: Charge) -> float:
    return sum(min(freed.get(key, 0), amount) / amount for key, amount in deficit.items())
