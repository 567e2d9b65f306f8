"""Nodes as columns, so that one array operation judges them all."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock_placement import _constraints
from oarlock_placement._objects import (
    CLAIMS,
    GUESTS,
    ONE,
    PORT,
    UNLIMITED,
    Node,
    Usage,
    is_resource,
)
from oarlock_placement._request import Shape

Counts: TypeAlias = NDArray[np.int64]
Scores: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

# Thousandths of two petabytes. Cutting larger amounts to this keeps differences within 64 bits.
_MAX_AMOUNT = 1 << 61
_REMEMBERED = 512


class Screen(NamedTuple):
    """What a pod's constraints make of each node, whatever runs there."""

    allowed: Mask
    preference: Scores
    untainted: Scores


def normalised(values: Scores) -> Scores:
    """From 0 to 1; all 0 if they are equal."""
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    return (values / 2 - low / 2) / (high / 2 - low / 2) if high > low else np.zeros(len(values))


class Fleet:
    """The nodes in order of name, and what can be remembered until one of them changes."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = sorted(nodes, key=lambda node: node.name)
        self.index = {node.name: number for number, node in enumerate(self.nodes)}
        self.zeros: Counts = np.zeros(len(self.nodes), np.int64)
        names = sorted({name for node in self.nodes for name in node.total})
        self._totals = {
            name: self.column(n.total.get(name, 0) for n in self.nodes) for name in names
        }
        self.devices = [name for name in names if name == "gpu" or "/" in name]
        self._screens: dict[str, Screen] = {}
        self._domains: dict[str, Counts] = {}
        self._shares: dict[str, Scores] = {}

    def column(self, amounts: Iterable[int]) -> Counts:
        return np.fromiter((min(n, _MAX_AMOUNT) for n in amounts), np.int64, len(self.nodes))

    def total(self, name: str) -> Counts:
        return self.zeros + ONE if name.startswith(PORT) else self._totals.get(name, self.zeros)

    def share(self, name: str) -> Scores:
        """The part of each node that one thousandth is."""
        if name not in self._shares:
            self._shares[name] = 1 / np.maximum(self.total(name), 1)
        return self._shares[name]

    def screen(self, shape: Shape) -> Screen:
        if shape.key not in self._screens:
            if len(self._screens) >= _REMEMBERED:
                self._screens.clear()
            rules, nodes = shape.constraints, self.nodes
            self._screens[shape.key] = Screen(
                np.array([not _constraints.refusals(rules, node) for node in nodes], bool),
                normalised(np.array([_constraints.preference(rules, node) for node in nodes])),
                normalised(-np.array([_constraints.soft_taints(rules, n) for n in nodes], float)),
            )
        return self._screens[shape.key]

    def domains(self, label: str) -> Counts:
        """Each node's value of the label as a number from 1, or 0 without it."""
        if label not in self._domains:
            values = sorted({node.labels[label] for node in self.nodes if label in node.labels})
            numbers: dict[str | None, int] = {value: n for n, value in enumerate(values, 1)}
            found = (numbers.get(node.labels.get(label), 0) for node in self.nodes)
            self._domains[label] = self.column(found)
        return self._domains[label]


@dataclass
class Candidates:
    """A fleet, and what is in use on it."""

    fleet: Fleet
    _used: dict[str, Counts]

    @classmethod
    def of(cls, fleet: Fleet, usage: Mapping[str, Usage]) -> "Candidates":
        """`usage` is by node name."""
        rows = [usage.get(node.name, {}) for node in fleet.nodes]
        names = {name for row in rows for name in row}
        return cls(fleet, {name: fleet.column(row.get(name, 0) for row in rows) for name in names})

    def copy(self) -> "Candidates":
        return Candidates(self.fleet, {name: used.copy() for name, used in self._used.items()})

    def used(self, name: str) -> Counts:
        return self._used.get(name, self.fleet.zeros)

    def free(self, name: str) -> Counts:
        free: Counts = np.maximum(self.fleet.total(name) - self.used(name), 0)
        return free

    def add(self, node: int, usage: Usage, times: int = 1) -> None:
        for name, amount in usage.items():
            if name not in self._used:
                self._used[name] = self.fleet.zeros.copy()
            used = self._used[name]
            used[node] = min(int(used[node]) + amount * times, _MAX_AMOUNT)

    def limits(self, shape: Shape) -> dict[str, Counts]:
        """By predicate: how many replicas each node can take, given what runs there."""
        found = {
            name: self.free(name) // min(amount, _MAX_AMOUNT + 1)
            for name, amount in shape.usage.items()
            if name not in (GUESTS, CLAIMS)
        }
        if CLAIMS in shape.usage:
            found["exclusive"] = (self.used(GUESTS) == 0).astype(np.int64)
        elif CLAIMS in self._used:
            found["exclusive"] = (self.used(CLAIMS) == 0) * UNLIMITED
        return found

    def capacity(self, shape: Shape) -> Counts:
        """How many replicas each node can take, by all of the built-in predicates."""
        capacity: Counts = self.fleet.screen(shape).allowed * UNLIMITED
        for limit in self.limits(shape).values():
            np.minimum(capacity, limit, out=capacity)
        return capacity

    def usage(self, node: int) -> dict[str, int]:
        return {name: int(used[node]) for name, used in self._used.items() if is_resource(name)}
