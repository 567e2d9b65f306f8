"""Puts placement's questions to the configured policies."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from oarlock import (
    GuardedPolicy,
    JobView,
    NodeQuota,
    Refusal,
    Resources,
    Session,
    TaskView,
    UnavailableError,
)
from oarlock_placement._candidates import Candidates, normalised
from oarlock_placement._engine import Advice
from oarlock_placement._objects import resources_in
from oarlock_placement._request import Request, Shape


def node_quota(candidates: Candidates, index: int) -> NodeQuota:
    node = candidates.fleet.nodes[index]
    total = resources_in(node.total)
    return NodeQuota(
        name=node.name,
        total=total,
        idle=total - Resources.from_milli(candidates.usage(index)),
        labels=node.labels,
        taints=tuple(map(str, node.taints)),
        problem=node.problem,
    )


class Advisor:
    """One session, which opens with the first question. Failures are `UnavailableError`."""

    def __init__(
        self, policies: Sequence[GuardedPolicy], requests: Sequence[Request], weight: float
    ) -> None:
        self._policies = policies
        self._requests = requests
        self._weight = weight
        self._opened: list[GuardedPolicy] = []
        self._broken: UnavailableError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for policy in self._opened:
            with contextlib.suppress(UnavailableError):  # the decisions stand
                policy.ask("on_session_close", bool)

    def advise(self, candidates: Candidates, request: Request) -> dict[str, Advice]:
        if not self._policies:
            return {}
        nodes = [node_quota(candidates, index) for index in range(len(candidates.fleet.nodes))]
        self._open([node for node in nodes if not node.problem])
        return {s.role: self._judge(candidates, request, s, nodes) for s in request.shapes}

    def _open(self, nodes: Sequence[NodeQuota]) -> None:
        if not self._opened:
            session = Session(jobs=[_job_view(request) for request in self._requests], nodes=nodes)
            try:
                for policy in self._policies:
                    self._opened.append(policy)
                    policy.ask("on_session_open", bool, session)
            except UnavailableError as error:
                self._broken = error
        if self._broken:
            raise self._broken

    def _judge(
        self, candidates: Candidates, request: Request, shape: Shape, nodes: Sequence[NodeQuota]
    ) -> Advice:
        task = _task_view(request, shape)
        left = [int(index) for index in np.flatnonzero(candidates.capacity(shape))]
        refusals: dict[int, tuple[str, str]] = {}
        for policy in self._policies:
            for index in left:
                if reason := policy.ask("predicate", _reason, task, nodes[index]):
                    refusals[index] = (policy.name, reason)
            left = [index for index in left if index not in refusals]
        scores = np.zeros(len(left))
        for policy in self._policies if left else ():
            given = policy.ask("prioritize", _scores, task, [nodes[index] for index in left])
            scores += normalised(np.array([given.get(nodes[index].name, 0.0) for index in left]))
        weighted = zip(left, (self._weight * scores).tolist(), strict=True)
        return Advice(refusals, {index: score for index, score in weighted if score})


def _reason(answer: object) -> str:
    if answer is not None and not isinstance(answer, Refusal):
        raise TypeError(f"it returned {answer!r}; return None or a Refusal")
    return "" if answer is None else str(answer.reason) or "refused"


def _scores(answer: Mapping[str, float]) -> dict[str, float]:
    scores = {name: float(score) for name, score in answer.items()}
    if not all(map(math.isfinite, scores.values())):
        raise ValueError("its scores must be finite numbers")
    return scores


def _job_view(request: Request) -> JobView:
    each = (resources_in(shape.usage) * shape.count for shape in request.shapes)
    return JobView(
        id=request.job,
        name=request.name,
        queue=request.queue,
        user=request.user,
        namespace=request.namespace,
        priority=request.priority,
        min_replicas=request.replicas,
        request=sum(each, Resources()),
        labels=request.labels,
    )


def _task_view(request: Request, shape: Shape) -> TaskView:
    return TaskView(
        name=f"{shape.role}-0",
        job=request.job,
        role=shape.role,
        user=request.user,
        namespace=request.namespace,
        priority=request.priority,
        request=resources_in(shape.usage),
        labels=request.labels,
    )
