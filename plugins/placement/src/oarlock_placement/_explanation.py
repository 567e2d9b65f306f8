"""Says in words and numbers what each predicate made of each node."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oarlock import Resources
from oarlock_placement import _constraints
from oarlock_placement._candidates import Candidates, Counts
from oarlock_placement._engine import Advice, Placement, capacity_for
from oarlock_placement._objects import CLAIMS, ONE, PODS, UNLIMITED, is_resource, resources_in
from oarlock_placement._request import Request, Shape

_MAX_CAUSES = 4


class Explanation:
    """Of one request, against the candidates as they were before it."""

    def __init__(
        self, candidates: Candidates, request: Request, advice: Mapping[str, Advice] | None = None
    ) -> None:
        self._roles = [
            _Role(candidates, shape, (advice or {}).get(shape.role) or Advice())
            for shape in request.shapes
        ]

    def shortfall(self) -> list[str]:
        """Why it does not fit."""
        short = [role.shortfall() for role in self._roles if role.total < role.shape.count]
        each = ", ".join(f"{role.shape.role} ({role.need()})" for role in self._roles)
        return short or [f"each role fits alone, but not all together: {each}"]

    def lacks(self) -> set[str]:
        """The resources that it is waiting for."""
        scarce = {name for role in self._roles for name in role.scarce()}
        every = {name for role in self._roles for name in role.shape.usage}
        return scarce or (every if CLAIMS in every else set(filter(is_resource, every)))

    def roles(self, placement: Placement | None, max_nodes: int | None) -> list[dict[str, Any]]:
        """With verdicts on up to `max_nodes`: those chosen, then those with most capacity."""
        return [
            role.report((placement or {}).get(role.shape.role, []), max_nodes)
            for role in self._roles
        ]


class _Role:
    def __init__(self, candidates: Candidates, shape: Shape, advice: Advice) -> None:
        self.shape = shape
        self._candidates = candidates
        self._advice = advice
        self._allowed = candidates.fleet.screen(shape).allowed
        self._limits = candidates.limits(shape)
        self._capacity = capacity_for(candidates, shape, advice)
        self.total = int(self._capacity.sum())

    def need(self) -> str:
        each = resources_in(self.shape.usage)
        return f"{self.shape.count} x {each}" if each else f"{self.shape.count} replicas"

    def scarce(self) -> list[str]:
        """The resources that fall short even by themselves."""
        return [
            name
            for name, limit in self._limits.items()
            if name in self.shape.usage
            and np.minimum(limit[self._allowed], UNLIMITED).sum() < self.shape.count
        ]

    def shortfall(self) -> str:
        shape, parts = self.shape, []
        for name in filter(is_resource, self.scarce() if self._allowed.any() else ()):
            free = self._candidates.free(name)[self._allowed]
            needed, total = shape.usage[name] * shape.count, sum(map(int, free))
            scattered = f", at most {_amount(name, int(free.max()))} on one node"
            parts.append(
                f"needs {name} {_amount(name, needed)}, and {_amount(name, total)} is free"
                + (scattered if total >= needed else "")
            )
        causes = self._causes().most_common(_MAX_CAUSES)
        parts += [f"{n} node{'s' * (n != 1)}: {cause}" for cause, n in causes]
        why = "; ".join(parts) or "there are no nodes"
        return f"{shape.role}: capacity for {self.total} of {self.need()} ({why})"

    def _causes(self) -> Counter[str]:
        """For each node, the first predicate that holds it to its capacity."""
        nodes, causes = self._candidates.fleet.nodes, Counter[str]()
        for node in np.flatnonzero(~self._allowed):
            causes[
                next(iter(_constraints.refusals(self.shape.constraints, nodes[node]).values()))
            ] += 1
        causes.update(f"policy {name}: {why}" for name, why in self._advice.refusals.values())
        left = self._allowed.copy()
        left[[*self._advice.refusals]] = False
        for name, limit in self._limits.items():
            binding = left & (limit == self._capacity)
            causes[self._cause(name)] += int(binding.sum())
            left &= ~binding
        return +causes

    def _cause(self, predicate: str) -> str:
        if predicate != "exclusive":
            return f"limited by {'the pod count' if predicate == PODS else predicate}"
        return "not empty, or full with one" if CLAIMS in self.shape.usage else "held exclusively"

    def report(self, chosen: list[int], max_nodes: int | None) -> dict[str, Any]:
        placed, order = Counter(chosen), self._capacity.copy()
        order[chosen] = 2 * UNLIMITED
        shown: Counts = np.argsort(-order, kind="stable")[:max_nodes]
        return {
            "role": self.shape.role,
            "replicas": self.shape.count,
            "request": resources_in(self.shape.usage).quantities(),
            "room": _bounded(self.total),
            "pinned": self.shape.pinned,
            "candidates": len(order),
            "nodes": [self._verdict(int(node), placed[int(node)]) for node in shown],
        }

    def _verdict(self, node: int, placed: int) -> dict[str, Any]:
        """A predicate's verdict is how many replicas it allows, or None for any number."""
        record, capacity = self._candidates.fleet.nodes[node], int(self._capacity[node])
        refusals = _constraints.refusals(self.shape.constraints, record)
        if node in self._advice.refusals:
            name, why = self._advice.refusals[node]
            refusals[f"policy {name}"] = f"policy {name}: {why}"
        predicates: dict[str, int | None] = dict.fromkeys(_constraints.PREDICATES)
        predicates |= dict.fromkeys(refusals, 0)
        for name, limit in self._limits.items():
            predicates[name] = _bounded(int(limit[node]))
        return {
            "node": record.name,
            "placed": placed,
            "room": _bounded(capacity),
            "predicates": predicates,
            "reasons": [*refusals.values(), *self._binding(node, capacity)],
        }

    def _binding(self, node: int, capacity: int) -> Iterator[str]:
        for name, limit in self._limits.items():
            if limit[node] != capacity or _bounded(capacity) is None:
                continue
            if name == "exclusive":
                taken = "is not empty" if CLAIMS in self.shape.usage else "is held exclusively"
                yield "takes one exclusive replica" if capacity else taken
            elif is_resource(name):
                free, each = int(self._candidates.free(name)[node]), self.shape.usage[name]
                yield f"{name}: {_amount(name, free)} free, {_amount(name, each)} for each"
            else:
                yield f"{name}: {int(self._candidates.free(name)[node]) // ONE} free"


def _bounded(replicas: int) -> int | None:
    """None for any number, also once some have been placed."""
    return replicas if replicas < UNLIMITED // 2 else None


def _amount(name: str, milli: int) -> str:
    return str(Resources.from_milli({name: milli})).removeprefix(f"{name} ")
