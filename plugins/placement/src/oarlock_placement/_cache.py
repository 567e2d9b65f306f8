"""The cluster's nodes and pods as candidates, kept up to date one object at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeAlias

from oarlock_placement._candidates import Candidates, Fleet
from oarlock_placement._objects import GUESTS, Node, Occupant

View: TypeAlias = Literal["now", "drained", "bare"]
"""As it is; once every placed gang has left; and with only what comes with the nodes."""

_COUNTS: Mapping[View, Callable[[Occupant], bool]] = {
    "now": lambda pod: True,
    "drained": lambda pod: not pod.hold,
    "bare": lambda pod: GUESTS not in pod.usage,
}


class CandidateCache:
    """`version` grows with every change that could matter."""

    def __init__(self, nodes: Iterable[Node] = (), pods: Iterable[Occupant] = ()) -> None:
        self.version = 0
        self._nodes = {node.name: node for node in nodes}
        self._pods: dict[str, Occupant] = {}
        self._arrived = Counter[str]()
        self._usage = {view: defaultdict[str, Counter[str]](Counter) for view in _COUNTS}
        self._views: dict[View, Candidates] = {}
        self._fleet: Fleet | None = None
        for number, pod in enumerate(pods):
            self.set_pod(str(number), pod)

    def set_node(self, key: str, node: Node | None) -> None:
        if self._nodes.get(key) == node:  # a heartbeat
            return
        if node is None:
            del self._nodes[key]
        else:
            self._nodes[key] = node
        self._fleet, self._views = None, {}
        self.version += 1

    def set_pod(self, key: str, pod: Occupant | None) -> None:
        if self._pods.get(key) == pod:
            return
        if old := self._pods.pop(key, None):
            self._count(old, -1)
        if pod:
            self._pods[key] = pod
            self._count(pod, 1)
        self.version += 1

    def has_arrived(self, hold: str) -> bool:
        return hold in self._arrived

    def view(self, view: View) -> Candidates:
        """Copy it before changing it."""
        self._fleet = self._fleet or Fleet(self._nodes.values())
        if view not in self._views:
            self._views[view] = Candidates.of(self._fleet, self._usage[view])
        return self._views[view]

    def _count(self, pod: Occupant, times: int) -> None:
        self._arrived[pod.hold] += times
        if not self._arrived[pod.hold]:
            del self._arrived[pod.hold]
        for view in (view for view, counts in _COUNTS.items() if counts(pod)):
            self._usage[view][pod.node].update({k: n * times for k, n in pod.usage.items()})
            candidates = self._views.get(view)
            if candidates and pod.node in candidates.fleet.index:
                candidates.add(candidates.fleet.index[pod.node], pod.usage, times)
