"""Asks an extender each verb, and reads the replies of any Volcano version."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from oarlock import JobView, NodeQuota, QueueInfo, Refusal, Session, TaskView, UnavailableError
from oarlock_extender import _replies as replies
from oarlock_extender._bodies import Bodies, task_uid
from oarlock_extender._options import ExtenderOptions
from oarlock_extender._transport import Transport
from oarlock_extender._verbs import UNSCHEDULABLE

_log = logging.getLogger(__name__)
_REFUSING_CODES = range(6)  # Volcano accepts the node on any other


class Remote:
    """A failed call raises `UnavailableError`, or with `ignorable` gives the neutral answer."""

    def __init__(self, options: ExtenderOptions, via: str) -> None:
        self._options = options
        self._bodies = Bodies(options.gpuResource)
        self._transport = Transport(options.urlPrefix, options.httpTimeout, via)
        self._ignored: dict[str, str] = {}

    def open_session(self, session: Session) -> None:
        self._transport.retry_all()
        if path := self._options.onSessionOpenVerb:
            with self._ignoring(path):
                self._transport.post(path, self._bodies.session(session))

    def close_session(self) -> None:
        if path := self._options.onSessionCloseVerb:
            with self._ignoring(path):
                self._transport.post(path, {})

    def enqueueable(self, job: JobView) -> Refusal | None:
        if path := self._options.jobEnqueueableVerb:
            with self._ignoring(path):
                reply, why = self._transport.ask(path, {"job": self._bodies.job(job)}, replies.Vote)
                if reply.status < 0:
                    return Refusal(why or f"{self._transport.address} rejected the job")
        return None

    def ready(self, job: JobView) -> Refusal | None:
        if path := self._options.jobReadyVerb:
            with self._ignoring(path):
                request = {"job": self._bodies.job(job)}
                reply, why = self._transport.ask(path, request, replies.Ready)
                if not reply.status:
                    return Refusal(why or f"{self._transport.address} says the job is not ready")
        return None

    def overused(self, queue: QueueInfo) -> bool:
        if path := self._options.queueOverusedVerb:
            with self._ignoring(path):
                request = {"queue": self._bodies.queue(queue)}
                return self._transport.ask(path, request, replies.Overused).body.overused
        return False

    def predicate(self, task: TaskView, node: NodeQuota) -> Refusal | None:
        if (path := self._options.predicateVerb) and self._manages(task):
            with self._ignoring(path):
                request = {"task": self._bodies.task(task), "node": self._bodies.node(node)}
                return _refusal(self._transport.ask(path, request, replies.Predicate).body)
        return None

    def scores(self, task: TaskView, nodes: Sequence[NodeQuota]) -> dict[str, float]:
        if (path := self._options.prioritizeVerb) and nodes and self._manages(task):
            with self._ignoring(path):
                request = {
                    "task": self._bodies.task(task),
                    "nodes": [*map(self._bodies.node, nodes)],
                }
                reply = self._transport.ask(path, request, replies.Prioritize).body
                if reply.errorMessage or reply.nodeScore is None:
                    problem = reply.errorMessage or "its reply has no nodeScore"
                    raise self._transport.failure(path, f"failed: {problem}")
                scores = reply.nodeScore
                return {n.name: scores[n.name] or 0.0 for n in nodes if n.name in scores}
        return {}

    def victims(
        self, verb: str, evictor: TaskView, evictees: Sequence[TaskView]
    ) -> list[TaskView] | None:
        path = self._options.path(verb)
        if not path or not self._manages(evictor):
            return None
        request = {
            "evictor": self._bodies.task(evictor),
            "evictees": [self._bodies.task(task, running=True) for task in evictees],
        }
        with self._ignoring(path):
            reply = self._transport.ask(path, request, replies.Eviction).body
            if reply.status == 0:
                return None
            allowed = {victim.UID for victim in reply.victims}
            return [task for task in evictees if task_uid(task) in allowed]
        return []  # as in Volcano: an eviction cannot be taken back

    def _manages(self, task: TaskView) -> bool:
        managed = set(map(self._bodies.name, self._options.managedResources))
        requested = (self._bodies.name(name) for name, n in task.request.milli.items() if n)
        return not managed or not managed.isdisjoint(requested)

    @contextlib.contextmanager
    def _ignoring(self, path: str) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            if not self._options.ignorable:
                raise
            if self._ignored.get(path) != str(error):
                self._ignored[path] = str(error)
                _log.warning("policy extender is ignored: %s", error)


def _refusal(reply: replies.Predicate) -> Refusal | None:
    if isinstance(reply.status, list):
        for status in reply.status:
            if status.Code:
                return Refusal(status.Reason or "refused", final=status.Code != UNSCHEDULABLE)
    elif reply.status:
        refused = reply.code in _REFUSING_CODES
        return Refusal(reply.status, final=reply.code != UNSCHEDULABLE) if refused else None
    return Refusal(reply.errorMessage) if reply.errorMessage else None
