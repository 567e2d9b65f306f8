"""The conformance suite for `Policy`."""

import copy
import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from oarlock._contracts.policy import JobView, Policy, Refusal, Session, TaskView
from oarlock._model.queue import NodeQuota, QueueInfo
from oarlock._model.resources import Resources
from oarlock.testing._suite import Conformance, must_not_raise, require

_VERBS = [name for name in vars(Policy) if not name.startswith("_")]
_Question = tuple[str, tuple[Any, ...]]


class PolicyConformance(Conformance):
    """Tests for a `Policy`. They call each of its methods with busy, bare and empty clusters."""

    @pytest.fixture
    def session(self) -> Session:
        """The state that the questions are about. Override it to reach more of the policy."""
        small, large = Resources(cpu=1, memory="1Gi", gpu=1), Resources(cpu=64, memory="1Ti", gpu=8)
        return Session(
            jobs=[
                JobView(id="a", name="a", queue="team", user="u", request=small, allocated=small),
                JobView(id="b", name="b", queue="team", user="u", request=large, labels={"k": "v"}),
                JobView(id="bare", name="bare", queue="default"),
            ],
            queues=[
                QueueInfo(name="team", runtime="r", max=large, min=small, used=small, running=1),
                QueueInfo(name="default", runtime="r"),
            ],
            nodes=[
                NodeQuota(name="gpus", total=large, idle=large - small, labels={"zone": "a"}),
                NodeQuota(name="cpus", total=Resources(cpu=8), idle=Resources(cpu=0)),
                NodeQuota(name="bare", total=Resources(), idle=Resources()),
            ],
        )

    def _make(self) -> Policy:
        policy: Policy = self.plugin(self.parsed_options())
        return policy

    def _answers(self, policy: Policy, session: Session) -> list[tuple[_Question, Any]]:
        answers = []
        for verb, arguments in [
            ("on_session_open", (session,)),
            *_questions(session),
            ("on_session_close", ()),
        ]:
            given = copy.deepcopy(arguments)
            with must_not_raise(
                f"{verb} must cope with absent resources and labels, and empty lists"
            ):
                answers.append(((verb, arguments), copy.deepcopy(getattr(policy, verb)(*given))))
            require(given == arguments, f"{verb} changed its arguments, which other policies share")
        return answers

    def test_it_overrides_real_verbs(self) -> None:
        for name in set(dir(self.plugin)) - set(dir(Policy)):
            close = [] if name.startswith("_") else difflib.get_close_matches(name, _VERBS, 1, 0.8)
            require(not close, f"{name} is never called; did you mean {''.join(close)}?")
        require(
            any(getattr(self.plugin, verb) is not getattr(Policy, verb) for verb in _VERBS),
            f"it has no effect; override one of {', '.join(_VERBS)}",
        )

    def test_answers_have_the_right_form(self, session: Session) -> None:
        for (verb, arguments), answer in self._answers(self._make(), session):
            if verb in ("job_enqueueable", "job_ready", "predicate"):
                sound = answer is None or (isinstance(answer, Refusal) and answer.reason)
                require(
                    sound, f"{verb} returned {answer!r}; return None, or a Refusal with a reason"
                )
            elif verb == "queue_overused":
                require(isinstance(answer, bool), f"{verb} returned {answer!r}; return a bool")
            elif verb == "prioritize":
                sound = _are_scores(answer, arguments[1])
                require(
                    sound,
                    f"{verb} returned {answer!r}; map the given nodes' names to finite numbers",
                )
            elif verb in ("preemptable", "reclaimable") and answer is not None:
                sound = isinstance(answer, Sequence) and all(
                    task in arguments[1] for task in answer
                )
                require(
                    sound,
                    f"{verb} returned {answer!r}; return None, or a list of the given evictees",
                )

    def test_the_same_session_gets_the_same_answers(self, session: Session) -> None:
        policy = self._make()
        first = self._answers(policy, session)
        for asked in (policy, policy, policy, self._make()):
            for ((verb, _), old), (_, new) in zip(
                first, self._answers(asked, session), strict=True
            ):
                require(
                    old == new,
                    f"{verb} differs between calls ({old!r}, then {new!r}); "
                    "use no chance, and reset what you count in on_session_open",
                )

    def test_an_empty_session(self) -> None:
        self._answers(self._make(), Session())


def _questions(session: Session) -> list[_Question]:
    tasks = [
        TaskView(name="worker-0", job=job.id, user=job.user, request=job.request, labels=job.labels)
        for job in session.jobs
    ]
    questions: list[_Question] = [("queue_overused", (queue,)) for queue in session.queues]
    questions += [
        (verb, (job,)) for job in session.jobs for verb in ("job_enqueueable", "job_ready")
    ]
    for task in tasks:
        others = [other for other in tasks if other is not task]
        questions += [("predicate", (task, node)) for node in session.nodes]
        questions += [("prioritize", (task, nodes)) for nodes in (list(session.nodes), [])]
        questions += [(v, (task, e)) for v in ("preemptable", "reclaimable") for e in (others, [])]
    return questions


def _are_scores(answer: object, nodes: Sequence[NodeQuota]) -> bool:
    return (
        isinstance(answer, Mapping)
        and answer.keys() <= {node.name for node in nodes}
        and all(isinstance(n, int | float) and math.isfinite(n) for n in answer.values())
    )
