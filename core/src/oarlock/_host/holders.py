"""Which jobs hold the resources that others wait for, or that look idle."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from oarlock._host.admission.shortfall import Shortfalls
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._model.job import JobStatus
from oarlock._model.queue import JOBS, NodeQuota, QuotaSummary, ceilings, share
from oarlock._model.resources import Resources

MAX_HOLDERS = 10


class _Holding(NamedTuple):
    id: str
    queue: str
    milli: Mapping[str, int]


class Holders:
    """Answers for several queued jobs from one reading of the store."""

    def __init__(self, host: Host, shortfalls: Shortfalls) -> None:
        self._store, self._shortfalls = host.store, shortfalls
        self._holdings: dict[str, list[_Holding]] = {}
        self._known: dict[object, tuple[str, ...]] = {}

    def of(self, job: JobRecord) -> tuple[str, ...]:
        """Those with the largest part of what it lacks come first."""
        if job.blocked:
            return ()
        need = {**job.demand(job.sizes_with()).milli, JOBS: 1000}
        key = (job.runtime, job.queue, job.user, *need.items())
        if key not in self._known:
            self._known[key] = self._find(job, need)
        return self._known[key]

    def _find(self, job: JobRecord, need: Mapping[str, int]) -> tuple[str, ...]:
        capacity = self._store.facts.capacity.get(job.runtime)
        if capacity is not None and any(
            amount > capacity.get(name, 0) for name, amount in need.items() if name != JOBS
        ):
            return ()  # no job's end would help
        held = self._held(job.runtime)
        in_queue = [one for one in held if one.queue == job.queue]
        queue = self._shortfalls.queue(job)
        limits = [(capacity or {}, held), (ceilings(queue).milli, in_queue)]
        if per_user := share(queue).milli:
            own = self._store.holders_of_user(job.user)
            limits.append((per_user, [one for one in in_queue if one.id in own]))
        parts: dict[str, float] = {}
        for limit, holdings in limits:
            for name in limit.keys() & need.keys():
                if need[name] > limit[name]:
                    return ()
                amounts = {one.id: one.milli[name] for one in holdings if one.milli.get(name)}
                if need[name] and need[name] + sum(amounts.values()) > limit[name]:
                    for holder, amount in amounts.items():
                        parts[holder] = max(parts.get(holder, 0), amount / need[name])
        return tuple(sorted(parts, key=parts.__getitem__, reverse=True)[:MAX_HOLDERS])

    def _held(self, runtime: str) -> list[_Holding]:
        if runtime not in self._holdings:
            rows = self._store.holdings(runtime)
            milli = {text: {**json.loads(text), JOBS: 1000} for text in {row[2] for row in rows}}
            self._holdings[runtime] = [_Holding(*row[:2], milli[row[2]]) for row in rows]
        return self._holdings[runtime]


def with_restarts(host: Host, runtime: str, quota: QuotaSummary) -> QuotaSummary:
    """Between attempts a job has nothing in its runtime, but admission keeps its resources.

    They count against the nodes where its replicas last ran, and only on a runtime with a
    capacity: any other would give those nodes to the next job.
    """
    if host.store.facts.capacity.get(runtime) is None:
        return quota
    nodes = {node.name: node for node in quota.nodes}
    for job in host.store.page(statuses=[JobStatus.RESTARTING], runtime=runtime):
        for replica in () if job.open else job.replicas:
            node = quota.nodes[0].name if len(nodes) == 1 else replica.node or ""
            if node in nodes:
                nodes[node] = _hold(nodes[node], job.id, job.demand({replica.role: 1}))
    return replace(quota, nodes=tuple(nodes.values()))


def _hold(node: NodeQuota, job_id: str, wanted: Resources) -> NodeQuota:
    idle = node.idle.milli
    held = Resources.from_milli(
        {k: min(n, idle[k]) for k, n in wanted.milli.items() if n and idle.get(k)}
    )
    if not held.milli:
        return node
    held_for = {**node.held_for, job_id: node.held_for.get(job_id, Resources()) + held}
    return replace(node, idle=node.idle - held, pending=node.pending + held, held_for=held_for)
