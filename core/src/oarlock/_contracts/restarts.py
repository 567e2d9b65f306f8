"""Turns a framework's rules into data, for a runtime that restarts a failed gang by itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from oarlock._model.attempt import Job, RestartPlan, RetryBudget
from oarlock._model.job import ReplicaState
from oarlock._model.pod import Pod

# Frameworks take these as numbers, so they are given ones that no other text is likely to hold.
_NUMBERS = {"attempt": 907_318_241, "restarts": 907_546_813}


class Framework(Protocol):
    """What is asked of a `ReplicatedJob`."""

    def succeeded(self, job: Job, replicas: Sequence[ReplicaState]) -> bool: ...
    def tolerates(
        self, job: Job, failed: ReplicaState, replicas: Sequence[ReplicaState]
    ) -> bool: ...
    def retry_budget(self, job: Job, failed: ReplicaState) -> RetryBudget | None: ...


def with_restart_plan(
    framework: Framework, job: Job, pods: Sequence[Pod], pods_of: Callable[[Job], Sequence[Pod]]
) -> tuple[Job, Sequence[Pod]]:
    """The job with its plan, and pods that serve for any attempt.

    A framework that computes something from the attempt's number gets no plan.
    """
    marked = pods_of(replace(job, attempt=_NUMBERS["attempt"], restarts=_NUMBERS["restarts"]))
    marks = {str(number): job.placeholder(name) for name, number in _NUMBERS.items()}
    general = [pod.fill(marks) for pod in marked]
    later = replace(job, attempt=job.attempt + 1, restarts=job.restarts + 1)
    for one, expected in ((job, pods), (later, pods_of(later))):
        values = {job.placeholder(name): str(getattr(one, name)) for name in _NUMBERS}
        if [pod.fill(values) for pod in general] != [*expected]:
            return job, pods
    return replace(job, restart_plan=_plan(framework, job)), general


def _plan(framework: Framework, job: Job) -> RestartPlan:
    """By asking what would follow if one replica failed, or if some succeeded."""
    running = [ReplicaState(role=r, index=n, status="running", live=True) for r, n in job.members()]
    workers = [one for one in running if not job.spec.roles[one.role].service]
    budgets, tolerated, decisive = {}, [], []
    for role in job.sizes:
        members = [one for one in running if one.role == role]
        failed = replace(members[0], status="failed", exit_code=1, live=False)
        default = RetryBudget("max_restarts", job.spec.max_restarts)
        budgets[role] = framework.retry_budget(job, failed) or default
        if framework.tolerates(job, failed, [failed if r is members[0] else r for r in running]):
            tolerated.append(role)
        for names in ({members[0].name}, {one.name for one in members}):
            states = [
                replace(one, status="succeeded", exit_code=0, live=False)
                if one.name in names
                else one
                for one in workers
            ]
            if framework.succeeded(job, states):
                decisive.append(sorted(names))
                break
    return RestartPlan(budgets=budgets, tolerated=tolerated, decisive=decisive)
