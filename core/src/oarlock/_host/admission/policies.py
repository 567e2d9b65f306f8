"""Puts admission's questions to the configured policies, each call with a deadline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from oarlock._contracts.guarded_policy import GuardedPolicy
from oarlock._contracts.policy import JobView, Refusal, Session, TaskView
from oarlock._host.admission.claims import Advisor, Amounts, Claim
from oarlock._host.store.record import JobRecord
from oarlock._model.errors import UnavailableError
from oarlock._model.queue import JOBS, QueueInfo
from oarlock._model.resources import Resources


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
            except UnavailableError as error:
                self._broken = self._broken or str(error)

    def close(self) -> list[str]:
        """Returns the errors, which concern no job."""
        errors = []
        for policy in self._policies:
            try:
                policy.ask("on_session_close", bool)
            except UnavailableError as error:
                errors.append(str(error))
        return errors

    def refusal(self, claim: Claim, queue: QueueInfo, used: Amounts) -> str:
        def overused(answer: bool) -> str:
            return f"queue {queue.name} is overused" if answer else ""

        resources = {name: amount for name, amount in used.items() if name != JOBS}
        view = replace(queue, used=Resources.from_milli(resources))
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
        except UnavailableError as error:
            self.errors[claim.id] = str(error)
            return []
        return [candidate for candidate in candidates if candidate.id not in spared]

    def _first(self, verb: str, read: Callable[[Any], str], view: object) -> str:
        try:
            for policy in self._policies:
                if reason := policy.ask(verb, read, view):
                    return f"policy {policy.name}: {reason}"
        except UnavailableError as error:
            return str(error)
        return ""


def _reason(answer: object) -> str:
    if answer is None:
        return ""
    if not isinstance(answer, Refusal):
        raise TypeError(f"it returned {answer!r}; return None or a Refusal")
    return answer.reason


def _task_keys(answer: Sequence[TaskView] | None) -> set[tuple[str, str]] | None:
    return None if answer is None else {(task.job, task.name) for task in answer}


def _job_view(job: JobRecord) -> JobView:
    smallest = job.sizes_with()
    return JobView(
        id=job.id,
        name=job.spec.name,
        queue=job.queue,
        user=job.user,
        namespace=_namespace(job),
        priority=job.spec.priority,
        min_replicas=sum(smallest.values()),
        request=job.demand(smallest),
        max_request=_max_request(job),
        allocated=job.held(),
        admitted=job.holding,
        labels=dict(job.spec.labels),
    )


def _max_request(job: JobRecord) -> Resources:
    role = job.spec.elastic_role
    return job.demand(job.sizes_with(job.spec.roles[role].bounds[1])) if role else Resources()


def _task_views(job: JobRecord) -> list[TaskView]:
    return [
        TaskView(
            name=f"{role}-{index}",
            job=job.id,
            role=role,
            user=job.user,
            namespace=_namespace(job),
            priority=job.spec.priority,
            request=job.spec.roles[role].resources,
            labels=dict(job.spec.labels),
        )
        for role, size in (job.sizes if job.holding else job.sizes_with()).items()
        for index in range(size)
    ]


def _namespace(job: JobRecord) -> str:
    return str(job.binding.pinned.get("namespace") or "")
