"""Puts the times that nodes report on the host's clock."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from oarlock import Manifest, ReplicaState
from oarlock_kubernetes import _states as states


class Clocks:
    """For one attempt. `offset` gives how far the API server's clock is ahead of the host's.

    A node takes up a pod after it is scheduled, and reports an event after it has happened. Those
    are stamped by the API server, so they bound how far the node's clock is ahead of that.
    """

    def __init__(self, offset: Callable[[], float]) -> None:
        self._offset = offset
        self._bounds: dict[str | None, tuple[float, float]] = {}

    def now(self) -> float:
        """By the API server's clock."""
        return time.time() + self._offset()

    def learn(self, pod: Manifest) -> None:
        least, most = self._bounds.get(states.node(pod), (-math.inf, math.inf))
        scheduled = states.condition(pod, "PodScheduled").get("lastTransitionTime")
        taken_up, reported = pod.get("status", {}).get("startTime"), states.reported_at(pod)
        if (first := states.timestamp(scheduled)) and (second := states.timestamp(taken_up)):
            most = min(most, second - first)
            if reported:
                least = max(least, states.last_event(pod) - reported)
            self._bounds[states.node(pod)] = (min(least, most), most)

    def on_host(self, state: ReplicaState) -> ReplicaState:
        """Its times are moved by no more than they are known to be off."""
        least, most = self._bounds.get(state.node, (0.0, 0.0))
        if not (ahead := min(max(0.0, least), most) + self._offset()):
            return state
        started, finished = (at and at - ahead for at in (state.started_at, state.finished_at))
        return replace(state, started_at=started, finished_at=finished)

    def ended_before(self, pod: Manifest, moment: float) -> bool:
        """Whether that is certain of its command. `moment` is by the API server's clock."""
        least, _ = self._bounds.get(states.node(pod), (-math.inf, math.inf))
        ended = states.finished_at(pod)
        # Each of the four times is rounded by up to a second.
        return ended is not None and ended - least + 3 < moment
