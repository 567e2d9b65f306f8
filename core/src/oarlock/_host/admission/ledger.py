"""What is left of a runtime's capacity and of each queue's max during a pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from oarlock._host.admission.claims import Amounts
from oarlock._model.queue import JOBS, QueueInfo, ceilings

RUNTIME = ""
Key: TypeAlias = tuple[str, str]
"""A limit: a queue's name or `RUNTIME`, and a resource."""
Charge: TypeAlias = dict[Key, int]


class Ledger:
    def __init__(self, capacity: Amounts | None, queues: Mapping[str, QueueInfo]) -> None:
        self._capacity = capacity
        self._queues = queues
        self._guarantees = {name: dict(queue.min.milli) for name, queue in queues.items()}
        self.limits: Charge = {(RUNTIME, name): n for name, n in (capacity or {}).items()}
        for queue in queues.values():
            self.limits |= {(queue.name, name): n for name, n in ceilings(queue).milli.items()}
        self.free = Counter(self.limits)
        self.reserved = Counter[Key]()
        self.releasing = Counter[Key]()
        self.used: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def charge(self, queue: str, amounts: Amounts) -> Charge:
        """The amounts, against each limit that applies to them."""
        charge = {}
        for name, amount in amounts.items():
            if amount:
                if self._capacity is not None and name != JOBS:
                    charge[RUNTIME, name] = amount
                if (queue, name) in self.limits:
                    charge[queue, name] = amount
        return charge

    def take(self, queue: str, amounts: Amounts) -> None:
        self.free.subtract(self.charge(queue, amounts))
        self.used[queue].update(amounts)

    def reserve(self, charge: Charge, keys: Iterable[Key]) -> None:
        self.reserved.update({key: charge[key] for key in keys if key in charge})

    def lacking(self, charge: Charge) -> list[Key]:
        free, reserved = self.free, self.reserved
        return [key for key, n in charge.items() if n > free[key] - reserved.get(key, 0)]

    def deficit(self, charge: Charge) -> Charge:
        """What would still be missing once every ending job is gone.

        A job frees resources only for itself, never for another's reservation.
        """
        available = {
            key: max(
                min(0, self.free[key]), self.free[key] - self.reserved[key] + self.releasing[key]
            )
            for key in charge
        }
        return relieve(charge, available)

    def possible(self, charge: Charge) -> bool:
        return all(amount <= self.limits.get(key, 0) for key, amount in charge.items())

    def share(self, name: str) -> float:
        """The queue's dominant share, over its weight."""
        used, totals = self.used[name], (self._capacity or {}).items()
        shares = (used[resource] / total for resource, total in totals if total)
        return max(shares, default=0.0) / self._queues[name].weight

    def owed(self, name: str, need: Amounts) -> bool:
        """Whether the queue is below its min in each guaranteed resource of `need`."""
        guaranteed, used = self._guarantees[name], self.used[name]
        wanted = [resource for resource in guaranteed if need.get(resource)]
        return bool(wanted) and all(used[resource] < guaranteed[resource] for resource in wanted)

    def above_min(self, name: str) -> dict[str, int]:
        """How much of each guaranteed resource the queue could lose and keep its min."""
        return {key: self.used[name][key] - least for key, least in self._guarantees[name].items()}


def relieve(deficit: Charge, freed: Charge) -> Charge:
    """What is still missing after `freed`."""
    left = {key: amount - freed.get(key, 0) for key, amount in deficit.items()}
    return {key: amount for key, amount in left.items() if amount > 0}
