"""Answers each verb's request body, in a form that every Volcano version obeys."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from oarlock import InputError, Refusal
from oarlock_extender import _wire as wire
from oarlock_extender._panel import Panel
from oarlock_extender._verbs import UNRESOLVABLE, UNSCHEDULABLE
from oarlock_extender._views import Views

_Message = TypeVar("_Message")


class Reply(NamedTuple):
    """`reason` explains a refusal for which the body has no place."""

    body: Mapping[str, object]
    reason: str = ""


_EMPTY = Reply({})


class Protocol:
    """`routes` maps a path to what answers it. That raises `InputError` for a malformed body."""

    def __init__(
        self, panel: Panel, views: Views, log: Callable[[str], None], *, for_volcano: bool
    ) -> None:
        self.close = panel.close
        self._panel = panel
        self._views = views
        self._log = log
        self._for_volcano = for_volcano
        self.routes: dict[str, Callable[[bytes], Reply]] = {
            "/onSessionOpen": self._open,
            "/onSessionClose": self._close,
            "/jobEnqueueable": self._enqueueable,
            "/queueOverused": self._overused,
            "/predicate": self._predicate,
            "/prioritize": self._prioritize,
            "/jobReady": self._ready,
            "/preemptable": partial(self._evictable, "preemptable"),
            "/reclaimable": self._reclaimable,
            "/": self._reclaimable,  # its URL when reclaimableVerb is not set
            "/jobEnqueued": self._notice,
            "/allocateFunc": self._notice,
            "/deallocateFunc": self._notice,
        }

    def _open(self, body: bytes) -> Reply:
        request = _decode(body, wire.SessionRequest)
        if self._panel.implements("onSessionOpen"):
            self._panel.open_session(self._views.session(request, enqueue_admits=self._for_volcano))
        return _EMPTY

    def _close(self, body: bytes) -> Reply:
        _decode(body, wire.EmptyMessage)
        self._panel.close_session()
        return _EMPTY

    def _notice(self, body: bytes) -> Reply:
        _decode(body, wire.EmptyMessage)
        return _EMPTY

    def _enqueueable(self, body: bytes) -> Reply:
        reason = self._objection("jobEnqueueable", body)
        # Never 1: a permit would skip the quota checks of later tiers.
        return Reply({"status": -1 if reason else 0}, reason)

    def _ready(self, body: bytes) -> Reply:
        reason = self._objection("jobReady", body)
        return Reply({"status": not reason}, reason)

    def _objection(self, verb: str, body: bytes) -> str:
        job = self._views.job(_decode(body, wire.JobRequest).job)
        refusal = self._panel.refusal(verb, job)
        if refusal:
            self._log(f"{verb} refused {job.id}: {refusal.reason}")
        return refusal.reason if refusal else ""

    def _overused(self, body: bytes) -> Reply:
        queue = self._views.queue(_decode(body, wire.QueueRequest).queue)
        return Reply({"overused": self._panel.overused(queue)})

    def _predicate(self, body: bytes) -> Reply:
        request = _decode(body, wire.PredicateRequest)
        task, node = self._views.task(request.task), self._views.node(request.node)
        refusal = self._panel.refusal("predicate", task, node)
        return Reply(_node_refusal(request, refusal)) if refusal else _EMPTY

    def _prioritize(self, body: bytes) -> Reply:
        request = _decode(body, wire.PrioritizeRequest)
        nodes = [self._views.node(node) for node in request.nodes or () if node]
        return Reply({"nodeScore": self._panel.scores(self._views.task(request.task), nodes)})

    def _reclaimable(self, body: bytes) -> Reply:
        """v1.7.0 also posts two other verbs here."""
        subject = _decode(body, wire.Subject)
        if subject.job:
            return self._enqueueable(body)
        return self._overused(body) if subject.queue else self._evictable("reclaimable", body)

    def _evictable(self, verb: str, body: bytes) -> Reply:
        request = _decode(body, wire.EvictionRequest)
        evictees = request.evictees or []
        tasks = [self._views.task(_decode(bytes(raw), wire.Task)) for raw in evictees]
        allowed = self._panel.victims(verb, self._views.task(request.evictor), tasks)
        if allowed is None:
            return Reply({"status": 0})
        # Volcano uses these objects as they come, and crashes on a partial one.
        victims = [evictees[position] for position in allowed]
        return Reply({"status": 1 if victims else -1, "victims": victims})


def _decode(body: bytes, shape: type[_Message]) -> _Message:
    try:
        # msgspec does not check the encoding of what it skips, and victims are echoed.
        return msgspec.json.decode(body if body.isascii() else body.decode(), type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"malformed body: {error}") from None
    except RecursionError:
        raise InputError("malformed body: it is nested too deeply") from None


def _node_refusal(request: wire.PredicateRequest, refusal: Refusal) -> dict[str, object]:
    """Up to v1.7 only `errorMessage` is read. `status` is a list in v1.8 and v1.9, then text."""
    why, code = refusal.reason, UNRESOLVABLE if refusal.final else UNSCHEDULABLE
    if request.task.TaskRole is msgspec.UNSET and request.node.Capacity is not msgspec.UNSET:
        return {"errorMessage": why, "status": [{"Code": code, "Reason": why}]}
    return {"errorMessage": why, "status": why, "code": code}
