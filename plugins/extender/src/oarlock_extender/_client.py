"""The policy that hands every question to a Volcano extender."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from oarlock import (
    JobView,
    NodeQuota,
    Policy,
    QueueInfo,
    Refusal,
    Session,
    TaskView,
)
from oarlock_extender._options import ExtenderOptions
from oarlock_extender._verbs import METHODS, overridden

if TYPE_CHECKING:
    from oarlock_extender._remote import Remote


class Extender(Policy):
    name = "extender"
    options_model = ExtenderOptions
    options: ExtenderOptions
    _via = ""

    @cached_property
    def _remote(self) -> "Remote":
        from oarlock_extender._remote import Remote

        return Remote(self.options, self._via)

    def on_session_open(self, session: Session) -> None:
        self._remote.open_session(session)

    def on_session_close(self) -> None:
        self._remote.close_session()

    def job_enqueueable(self, job: JobView) -> Refusal | None:
        return self._remote.enqueueable(job)

    def queue_overused(self, queue: QueueInfo) -> bool:
        return self._remote.overused(queue)

    def job_ready(self, job: JobView) -> Refusal | None:
        return self._remote.ready(job)

    def predicate(self, task: TaskView, node: NodeQuota) -> Refusal | None:
        return self._remote.predicate(task, node)

    def prioritize(self, task: TaskView, nodes: Sequence[NodeQuota]) -> Mapping[str, float]:
        return self._remote.scores(task, nodes)

    def preemptable(
        self, evictor: TaskView, evictees: Sequence[TaskView]
    ) -> Sequence[TaskView] | None:
        return self._remote.victims("preemptable", evictor, evictees)

    def reclaimable(
        self, evictor: TaskView, evictees: Sequence[TaskView]
    ) -> Sequence[TaskView] | None:
        return self._remote.victims("reclaimable", evictor, evictees)


def instance_for(caller: str, policy: Policy) -> Policy:
    """A new instance of the policy, to answer that caller of the server."""
    instance = type(policy)(policy.options)
    if isinstance(instance, Extender):
        instance._via = caller
    return instance


def verbs_of(policy: Policy) -> list[str]:
    """The verbs on which the policy may have something to say."""
    if isinstance(policy, Extender):
        return [verb for verb in METHODS if policy.options.path(verb)]
    return overridden(policy)
