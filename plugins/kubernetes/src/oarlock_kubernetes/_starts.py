"""Decides when a pod that has not started has been stuck for too long."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from oarlock import Manifest, ReplicaState
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _states as states
from oarlock_kubernetes._api import Api, ApiError

_SANDBOX_SECONDS = 5.0
_EVENT_SECONDS = 30.0
# Kubernetes takes a disk from a lost node only after this long.
_DETACH_SECONDS = 360.0
_SANDBOX_FAILURES = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
# What the cluster autoscaler and Karpenter tell a pod, and whether that promises it a node.
_AUTOSCALING = {"TriggeredScaleUp": True, "Nominated": True, "NotTriggerScaleUp": False}


class Starts:
    """For one attempt. `timeout` is the `start_timeout`."""

    def __init__(self, api: Api, timeout: float) -> None:
        self._api = api
        self._timeout = timeout
        self._stuck: dict[str, float] = {}
        self._sandbox = (-math.inf, "", "")
        self._held_up: tuple[object, float] = ((), 0.0)

    def judge(self, pod: Manifest, state: ReplicaState) -> ReplicaState:
        """Fails it if its own image or volumes are in the way."""
        obstacle = states.obstacle(pod) if state.status == "pending" else None
        if not obstacle and state.status == "pending" and states.lacks_sandbox(pod):
            obstacle = self._sandbox_obstacle(pod, state)
        if obstacle is None:
            if state.reason != states.STARTING:  # which it also says between two pulls
                self._stuck.pop(state.name, None)
            return state
        waited = time.monotonic() - self._stuck.setdefault(state.name, time.monotonic())
        limit = self._timeout + _DETACH_SECONDS * ("Multi-Attach" in obstacle[0])
        failed = obstacle[1] or waited >= limit
        return replace(state, status="failed" if failed else "pending", reason=obstacle[0])

    def judge_gang(
        self, found: Sequence[ReplicaState], pods: Mapping[str, Manifest]
    ) -> list[ReplicaState]:
        """Fails a replica that holds its node for peers that make no progress.

        Two gangs that have half of their nodes each would otherwise wait for ever.
        """
        waiting = [state for state in found if state.reason == states.AWAITS_PEERS]
        unplaced = [name for name, pod in pods.items() if states.is_unplaced(pod)]
        # Each has an address, and one of them has no ports to wait for.
        unresolved = len(waiting) == len(found)
        situation = (tuple(unplaced), unresolved) if waiting and (unplaced or unresolved) else ()
        if situation != self._held_up[0]:
            self._held_up = (situation, time.monotonic() + self._timeout)
        if not situation or time.monotonic() < self._held_up[1]:
            return [*found]
        if unresolved:
            reason = "gave up waiting for its peers' names to resolve; check the cluster's DNS"
        elif self._expects_node(pods[unplaced[0]]):
            self._held_up = (situation, time.monotonic() + min(self._timeout, _EVENT_SECONDS))
            return [*found]
        else:
            why = next(state.reason for state in found if state.name == unplaced[0])
            reason = f"gave up waiting for {unplaced[0]} to appear: {why}"
        failed = replace(waiting[0], status="failed", disrupted=True, reason=reason)
        return [failed if state is waiting[0] else state for state in found]

    def _expects_node(self, pod: Manifest) -> bool:
        said = [event["reason"] for event in self._events(pod) if event["reason"] in _AUTOSCALING]
        return bool(said) and _AUTOSCALING[said[-1]]

    def _sandbox_obstacle(self, pod: Manifest, state: ReplicaState) -> tuple[str, bool] | None:
        """Only events say that a volume cannot be mounted. They are read seldom, for one pod."""
        if time.time() - (state.started_at or time.time()) < _SANDBOX_SECONDS:
            return None
        read_at, about, said = self._sandbox
        if time.monotonic() - read_at >= _EVENT_SECONDS:
            about, said = pod["metadata"]["uid"], ""
            for last in self._events(pod)[-1:]:
                said = last["message"][:300] if last["reason"] in _SANDBOX_FAILURES else ""
            self._sandbox = (time.monotonic(), about, said)
        mine = said and about == pod["metadata"]["uid"]
        return (f"cannot be set up: {said}", False) if mine else None

    def _events(self, pod: Manifest) -> list[Manifest]:
        """Oldest first."""
        with contextlib.suppress(ApiError):  # reading events may not be permitted
            query = {"fieldSelector": f"involvedObject.uid={pod['metadata']['uid']}"}
            found = [event for event in self._api.list(names.EVENT, query)[0] if "reason" in event]
            return sorted(found, key=lambda event: event.get("lastTimestamp") or "")
        return []
