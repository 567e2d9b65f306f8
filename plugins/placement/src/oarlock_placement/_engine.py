"""Places a whole gang against a scratch copy of the candidates, or none of it. Pure."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from oarlock_placement import _priorities, _strategies
from oarlock_placement._candidates import Candidates, Counts, Mask, Scores
from oarlock_placement._options import PlacementOptions
from oarlock_placement._request import Request, Shape

Placement: TypeAlias = dict[str, list[int]]
"""By role: each replica's node, as an index into the fleet."""

_MAX_ORDERS = 24
_MAX_DOMAINS = 8


@dataclass(frozen=True)
class Advice:
    """What the policies say of one role: by node, who refuses it and why; and weighted scores."""

    refusals: Mapping[int, tuple[str, str]] = field(default_factory=dict)
    scores: Mapping[int, float] = field(default_factory=dict)


@dataclass
class _Group:
    """Roles that nothing tells apart. Placing them as one is exact; role by role is not."""

    shape: Shape
    advice: Advice
    roles: list[Shape]
    capacity: Counts
    scores: Scores


def capacity_for(candidates: Candidates, shape: Shape, advice: Advice | None) -> Counts:
    capacity = candidates.capacity(shape)
    if advice and advice.refusals:
        capacity[[*advice.refusals]] = 0
    return capacity


def place(
    candidates: Candidates,
    request: Request,
    options: PlacementOptions,
    advice: Mapping[str, Advice] | None = None,
) -> Placement | None:
    gang = _Gang(candidates, request, options, advice or {})
    fleet = candidates.fleet
    anywhere = np.ones(len(fleet.nodes), bool)
    if avoided := [fleet.index[name] for name in request.avoid if name in fleet.index]:
        elsewhere = anywhere.copy()
        elsewhere[avoided] = False
        return gang.place(elsewhere) or gang.place(anywhere)
    return gang.place(anywhere)


def occupy(candidates: Candidates, request: Request, placement: Placement) -> None:
    for shape in request.shapes:
        for node, times in Counter(placement[shape.role]).items():
            candidates.add(node, shape.usage, times)


class _Gang:
    def __init__(
        self,
        candidates: Candidates,
        request: Request,
        options: PlacementOptions,
        advice: Mapping[str, Advice],
    ) -> None:
        self._candidates = candidates
        self._strategy = request.strategy
        self._options = options
        self._groups: list[_Group] = []
        for shape in request.shapes:
            self._join(shape, advice.get(shape.role) or Advice())
        # The role with least spare capacity chooses first.
        if len(self._groups) > 1:
            self._groups.sort(
                key=lambda g: np.minimum(g.capacity, g.shape.count).sum() / g.shape.count
            )

    def _join(self, shape: Shape, advice: Advice) -> None:
        for group in self._groups:
            if (group.shape.usage, group.shape.key, group.advice) == (
                shape.usage,
                shape.key,
                advice,
            ):
                group.shape = replace(group.shape, count=group.shape.count + shape.count)
                group.roles.append(shape)
                return
        scores = _priorities.score(self._candidates, shape, self._strategy, self._options.weights)
        scores[[*advice.scores]] += [*advice.scores.values()]
        capacity = capacity_for(self._candidates, shape, advice)
        self._groups.append(_Group(shape, advice, [shape], capacity, scores))

    def place(self, within: Mask) -> Placement | None:
        best = self._fill(within)
        if best is None or self._strategy == "spread":
            return best
        # One zone is worth more nodes, as its network is much faster. One rack is not.
        for label, at_any_cost in (
            (self._options.zone_label, True),
            (self._options.rack_label, False),
        ):
            domains, nodes = self._candidates.fleet.domains(label), _nodes_of(best)
            if len(nodes) == 1:
                break
            spanned = {int(domains[node]) for node in nodes}
            if len(spanned) == 1 and 0 not in spanned:
                within = within & (domains == spanned.pop())
                continue
            for domain in self._domains(domains, within):
                found = self._fill(within & (domains == domain))
                if found and (at_any_cost or len(_nodes_of(found)) <= len(nodes)):
                    best, within = found, within & (domains == domain)
                if found:
                    break
        return best

    def _domains(self, domains: Counts, within: Mask) -> list[int]:
        ranked = [
            _strategies.best_domains(
                domains, group.capacity * within, group.scores, group.shape.count
            )
            for group in self._groups
        ]
        common = set(ranked[0]).intersection(*ranked[1:])
        return [domain for domain in ranked[0] if domain in common][:_MAX_DOMAINS]

    def _fill(self, within: Mask) -> Placement | None:
        if any((group.capacity * within).sum() < group.shape.count for group in self._groups):
            return None
        if len(self._groups) > 1 and self._strategy == "pack" and (found := self._one_node(within)):
            return found
        return next(filter(None, (self._in_order(order, within) for order in self._orders())), None)

    def _orders(self) -> Iterator[Sequence[_Group]]:
        return itertools.islice(itertools.permutations(self._groups), _MAX_ORDERS)

    def _one_node(self, within: Mask) -> Placement | None:
        usage = Counter[str]()
        for group in self._groups:
            usage.update({name: n * group.shape.count for name, n in group.shape.usage.items()})
            within = within & (group.capacity >= group.shape.count)
        within &= self._candidates.capacity(replace(self._groups[0].shape, usage=usage)) > 0
        if not within.any():
            return None
        scores = np.sum([group.scores for group in self._groups], axis=0)
        node = int(np.argmax(np.where(within, scores, -np.inf)))
        return {role.role: [node] * role.count for group in self._groups for role in group.roles}

    def _in_order(self, groups: Sequence[_Group], within: Mask) -> Placement | None:
        choose = _strategies.spread if self._strategy == "spread" else _strategies.pack
        scratch = self._candidates.copy() if len(groups) > 1 else self._candidates
        taken = scratch.fleet.zeros.copy()
        placement: Placement = {}
        for group in groups:
            capacity = (
                capacity_for(scratch, group.shape, group.advice) if placement else group.capacity
            ) * within
            if capacity.sum() < group.shape.count:
                return None
            nodes = choose(capacity, group.scores, group.shape.count, taken)
            for node, times in Counter(nodes).items() if group is not groups[-1] else ():
                scratch.add(node, group.shape.usage, times)
                taken[node] += times
            for role in group.roles:
                placement[role.role], nodes = nodes[: role.count], nodes[role.count :]
        return placement


def _nodes_of(placement: Placement) -> set[int]:
    return {node for nodes in placement.values() for node in nodes}
