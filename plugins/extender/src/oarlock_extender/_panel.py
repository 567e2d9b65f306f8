"""Puts one question to every policy that implements it, and combines the answers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from oarlock import (
    GuardedPolicy,
    NodeQuota,
    Policy,
    QueueInfo,
    Refusal,
    Session,
    TaskView,
    UnavailableError,
)
from oarlock_extender._client import instance_for, verbs_of
from oarlock_extender._verbs import METHODS

_Answer = TypeVar("_Answer")
_HIGHEST_SCORE = 1e15  # so that no sum overflows


class Panel:
    """One caller's own instances of the policies. Nothing that they do raises from here.

    A policy that fails refuses, or abstains if `permit_on_error`.
    """

    def __init__(
        self,
        policies: Sequence[Policy],
        *,
        caller: str,
        timeout: float,
        permit_on_error: bool,
        log: Callable[[str], None],
    ) -> None:
        self._guards = [
            GuardedPolicy(policy.name, partial(instance_for, caller, policy), timeout)
            for policy in policies
        ]
        pairs = list(zip(self._guards, map(verbs_of, policies), strict=True))
        self._by_verb = {verb: [g for g, verbs in pairs if verb in verbs] for verb in METHODS}
        self._permit_on_error = permit_on_error
        self._log = log
        self._unopened: dict[str, UnavailableError] = {}

    def close(self) -> None:
        for guard in self._guards:
            guard.close()

    def implements(self, verb: str) -> bool:
        return bool(self._by_verb[verb])

    def open_session(self, session: Session) -> None:
        # A policy that missed the session would judge by an older one.
        self._unopened = {}
        for name, answer in self._ask("onSessionOpen", _nothing, session):
            if isinstance(answer, UnavailableError):
                self._unopened[name] = answer

    def close_session(self) -> None:
        self._unopened = {}
        list(self._ask("onSessionClose", _nothing))

    def refusal(self, verb: str, *views: object) -> Refusal | None:
        for name, answer in self._ask(verb, _refusal, *views):
            if isinstance(answer, UnavailableError):
                return Refusal(str(answer), final=True)  # nobody is evicted over a bug
            if answer:
                return Refusal(f"policy {name}: {answer.reason}", answer.final)
        return None

    def overused(self, queue: QueueInfo) -> bool:
        return any(answer for _, answer in self._ask("queueOverused", bool, queue))

    def scores(self, task: TaskView, nodes: Sequence[NodeQuota]) -> dict[str, float]:
        names = {node.name for node in nodes}
        totals: dict[str, float] = {}
        for _, answer in self._ask("prioritize", partial(_scores, names), task, nodes):
            if not isinstance(answer, UnavailableError):
                for name, score in answer.items():
                    totals[name] = totals.get(name, 0.0) + score
        # Volcano looks for the best node only above -1, and may crash if there is none.
        best = max((totals.get(name, 0.0) for name in names), default=0.0)
        return {name: score - min(best, 0.0) for name, score in totals.items()}

    def victims(
        self, verb: str, evictor: TaskView, evictees: Sequence[TaskView]
    ) -> list[int] | None:
        """The positions of the tasks that every policy allows; None if all abstain."""
        keys = [_key(task) for task in evictees]
        allowed: set[tuple[str, str, str]] | None = None
        for _, answer in self._ask(verb, _keys, evictor, evictees):
            if isinstance(answer, UnavailableError):
                return []
            if answer is not None:
                allowed = answer if allowed is None else allowed & answer
        return None if allowed is None else [i for i, key in enumerate(keys) if key in allowed]

    def _ask(
        self, verb: str, read: Callable[[Any], _Answer], *views: object
    ) -> Iterator[tuple[str, _Answer | UnavailableError]]:
        for guard in self._by_verb[verb]:
            error = self._unopened.get(guard.name)
            if error is None:
                try:
                    yield guard.name, guard.ask(METHODS[verb], read, *views)
                    continue
                except UnavailableError as failure:
                    error = failure
                    self._log(str(error))
            if not self._permit_on_error or verb == "onSessionOpen":
                yield guard.name, error


def _nothing(_answer: object) -> None:
    return None


def _refusal(answer: object) -> Refusal | None:
    if answer is not None and not isinstance(answer, Refusal):
        raise TypeError(f"it returned {answer!r}; return None or a Refusal")
    return answer


def _scores(names: set[str], answer: object) -> dict[str, float]:
    if not isinstance(answer, Mapping):
        raise TypeError(f"it returned {answer!r}; return scores by node name")
    scores = {}
    for name in filter(answer.__contains__, sorted(names)):
        if not math.isfinite(score := float(answer[name])):
            raise ValueError(f"it scored {name} {score}; return finite numbers")
        scores[name] = max(-_HIGHEST_SCORE, min(_HIGHEST_SCORE, score))
    return scores


def _key(task: TaskView) -> tuple[str, str, str]:
    return task.namespace, task.job, task.name


def _keys(answer: Sequence[TaskView] | None) -> set[tuple[str, str, str]] | None:
    return None if answer is None else set(map(_key, answer))
