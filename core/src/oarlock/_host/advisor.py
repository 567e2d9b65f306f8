"""Puts admission's questions to the configured policies, each call with a deadline."""

import queue as queues
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from oarlock._contracts.policy import JobView, Policy, Refusal, Session, TaskView
from oarlock._host.admission.claims import Advisor, Amounts, Claim
from oarlock._host.record import JobRecord
from oarlock._model.duration import format_duration
from oarlock._model.errors import describe
from oarlock._model.queue import QueueInfo
from oarlock._model.resources import Resources


class _PolicyError(Exception):
    pass


class GuardedPolicy:
    """Runs one policy on a thread of its own, so that a hung call can be left behind."""

    def __init__(self, name: str, make: Callable[[], Policy], timeout: float) -> None:
        self.name = name
        self._make = make
        self._policy: Policy | None = None
        self._timeout = timeout
        self._calls: queues.SimpleQueue[Callable[[], None] | None] = queues.SimpleQueue()
        self._idle = threading.Event()
        self._idle.set()
        threading.Thread(target=self._serve, daemon=True).start()

    def ask(self, verb: str, read: Callable[[Any], Any], *arguments: object) -> Any:
        """`read` of the policy's answer, so that a malformed one is also the policy's error."""
        outcome: list[Any] = []

        def call() -> None:
            try:
                self._policy = self._policy or self._make()
                outcome.append(read(getattr(self._policy, verb)(*arguments)))
            except (Exception, SystemExit) as error:
                outcome.append(
                    _PolicyError(f"policy {self.name} failed in {verb}: {describe(error)}")
                )
            self._idle.set()

        if self._idle.is_set():
            self._idle.clear()
            self._calls.put(call)
            self._idle.wait(self._timeout)
        if not outcome:
            limit = format_duration(self._timeout)
            raise _PolicyError(f"policy {self.name} did not answer within {limit}")
        if isinstance(outcome[0], _PolicyError):
            raise outcome[0]
        return outcome[0]

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()


class PolicyAdvisor(Advisor):
    """One session. A policy that fails holds jobs back, since it may guard something."""

    def __init__(
        self,
        policies: Sequence[GuardedPolicy],
        jobs: Mapping[str, JobRecord],
        queue_infos: Sequence[QueueInfo],
    ) -> None:
        self._policies = policies
        self._jobs = jobs
        self._broken = ""
        self.errors: dict[str, str] = {}
        session = Session(jobs=[_job_view(job) for job in jobs.values()], queues=queue_infos)
        for policy in policies:
            try:
                policy.ask("on_session_open", bool, session)
            except _PolicyError as error:
                self._broken = self._broken or str(error)

    def close(self) -> list[str]:
        """Returns the errors, which concern no job."""
        errors = []
        for policy in self._policies:
            try:
                policy.ask("on_session_close", bool)
            except _PolicyError as error:
                errors.append(str(error))
        return errors

    def bars(self, claim: Claim, queue: QueueInfo, used: Amounts) -> str:
        def overused(answer: bool) -> str:
            return f"queue {queue.name} is overused" if answer else ""

        view = replace(queue, used=Resources.from_milli(used))
        return (
            self._broken
            or self._first("queue_overused", overused, view)
            or self._first("job_enqueueable", _reason, _job_view(self._jobs[claim.id]))
        )

    def unready(self, claim: Claim) -> str:
        return self._first("job_ready", _reason, _job_view(self._jobs[claim.id]))

    def evictable(self, claim: Claim, candidates: Sequence[Claim]) -> Sequence[Claim]:
        evictor = _task_views(self._jobs[claim.id])[0]
        spared = set()
        try:
            for verb, own in (("preemptable", True), ("reclaimable", False)):
                jobs = [self._jobs[c.id] for c in candidates if (c.queue == claim.queue) == own]
                tasks = [task for job in jobs for task in _task_views(job)]
                for policy in self._policies if tasks else ():
                    allowed = policy.ask(verb, _task_keys, evictor, tasks)
                    if allowed is not None:
                        spared |= {t.job for t in tasks if (t.job, t.name) not in allowed}
        except _PolicyError as error:
            self.errors[claim.id] = str(error)
            return []
        return [candidate for candidate in candidates if candidate.id not in spared]

    def _first(self, verb: str, read: Callable[[Any], str], view: object) -> str:
        try:
            for policy in self._policies:
                if reason := policy.ask(verb, read, view):
                    return f"policy {policy.name}: {reason}"
        except _PolicyError as error:
            return str(error)
        return ""


def _reason(answer: object) -> str:
    if answer is None:
        return ""
    if not isinstance(answer, Refusal):
        raise TypeError(f"it returned {answer!r}; return None or a Refusal")
    return str(answer.reason) or "refused"


def _task_keys(answer: Sequence[TaskView] | None) -> set[tuple[str, str]] | None:
    return None if answer is None else {(task.job, task.name) for task in answer}


def _job_view(job: JobRecord) -> JobView:
    smallest = job.sizes_with()
    return JobView(
        id=job.id,
        name=job.spec.name,
        queue=job.queue,
        user=job.user,
        priority=job.spec.priority,
        min_replicas=sum(smallest.values()),
        request=job.demand(smallest),
        allocated=job.held(),
        labels=dict(job.spec.labels),
    )


def _task_views(job: JobRecord) -> list[TaskView]:
    return [
        TaskView(
            name=f"{role}-{index}",
            job=job.id,
            role=role,
            user=job.user,
            priority=job.spec.priority,
            request=job.spec.roles[role].resources,
            labels=dict(job.spec.labels),
        )
        for role, size in (job.sizes if job.holding else job.sizes_with()).items()
        for index in range(size)
    ]
