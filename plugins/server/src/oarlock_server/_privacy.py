"""What a token may see of the jobs of private queues.

Routes and plugins' verbs read through a client whose every call passes `Privacy.screen`. What is
shown of a private job is listed here, so a field that is added elsewhere is hidden.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from oarlock import Event, Hosting, JobInfo, NotFoundError, Point, ReplicaState, SweepInfo
from oarlock_server._errors import RefusedError
from oarlock_server._tokens import Token

_OF_JOB = (
    *("id", "name", "user", "status", "framework", "runtime", "queue", "gang_scheduler"),
    *("priority", "place", "resources", "elastic", "target", "attempt", "restarts"),
    *("submitted_at", "started_at", "finished_at", "ran_for", "holders"),
)
_OF_REPLICA = ("status", "live", "node", "started_at", "finished_at")
_OF_SWEEP = (
    *("id", "name", "user", "status", "runtime", "queue", "submitted_at"),
    *("counts", "deleted", "size", "max_parallel"),
)
_OF_EVENT = ("id", "time", "type", "job", "attempt", "runtime", "queue", "actor")
_OF_DECISION = (
    *("id", "time", "decided_at", "status", "forecast", "runtime", "job", "name", "attempt"),
    *("user", "priority", "strategy", "replicas", "nodes"),
)
# Any other argument of `list`, such as `labels`, could be used to guess what is hidden.
_HARMLESS_FILTERS = {
    *("statuses", "queue", "runtime", "user", "name", "search", "sweep"),
    *("limit", "before", "fold"),
}
_Carry = Callable[..., Any]


class Privacy:
    """It keeps nothing, so a change to a queue applies at once, to open streams too."""

    def __init__(self, hosting: Hosting, token: Token) -> None:
        self._hosting = hosting
        self._token = token
        self._owner = token.user if token.role == "user" else ""

    def shown(self, job: JobInfo) -> JobInfo:
        return _outline(job) if not self._owns(job.user) and self._hidden([job.id]) else job

    def require(self, found: JobInfo | SweepInfo) -> None:
        if not self._owns(found.user):
            self._require(found.id)

    def screen(self, carry_out: _Carry, verb: str, arguments: dict[str, Any]) -> Any:
        if not self._any_hidden():
            return carry_out(verb, **arguments)
        if verb == "list":
            return self._list(carry_out, arguments)
        if verb not in ("status", "wait"):
            arguments = self._checked(carry_out, arguments)
        result = carry_out(verb, **arguments)
        match verb:
            case "status" | "wait":
                return self.shown(result)
            case "sweep":
                return self._sweeps([result])[0]
            case "sweeps":
                return self._sweeps(result)
            case "events":
                return self._events(result)
            case "history":
                return self._history(result, in_full=arguments["decision"] is not None)
        return result

    def _owns(self, user: str) -> bool:
        return bool(self._owner) and user == self._owner

    def _hidden(self, ids: Collection[str]) -> Mapping[str, str]:
        if self._token.role == "admin":
            return {}
        return self._hosting.hidden(ids, user=self._owner, queues=self._token.queues)

    def _any_hidden(self) -> bool:
        return bool(self._hidden([""]))  # an id that is gone is hidden if any job may be

    def _require(self, name: str) -> None:
        queue = self._hidden([name]).get(name)
        if queue == "":
            raise NotFoundError(f"{name} has been deleted")
        if queue:
            who = "its owner, administrators and tokens that name that queue"
            message = f"{name} is in the private queue {queue}; only {who} may see its details"
            raise RefusedError(403, message)

    def _checked(self, carry_out: _Carry, arguments: dict[str, Any]) -> dict[str, Any]:
        """Refuse the jobs and sweeps that they name. One goes on by id: a name may move on."""

        def readable(word: str) -> str:
            try:
                found = carry_out("status", job=word)
            except NotFoundError as error:
                try:
                    found = carry_out("sweep", name=word)
                except NotFoundError:
                    raise error from None
            self.require(found)
            return str(found.id)

        checked = dict(arguments)
        for key in arguments.keys() & {"job", "jobs", "sweep"}:
            if isinstance(arguments[key], str):
                checked[key] = readable(arguments[key])
                continue
            for word in _words(arguments[key]):
                with suppress(NotFoundError):  # the verb may go on with the others
                    readable(word)
        return checked

    def _list(self, carry_out: _Carry, arguments: dict[str, Any]) -> list[JobInfo]:
        guesses = any(arguments[key] for key in arguments.keys() - _HARMLESS_FILTERS)
        limit = asked = arguments["limit"]
        while True:
            jobs: list[JobInfo] = carry_out("list", **arguments | {"limit": asked})
            hidden = self._hidden([job.id for job in jobs if not self._owns(job.user)])
            if not guesses:
                return [_outline(job) if job.id in hidden else job for job in jobs]
            kept = [job for job in jobs if job.id not in hidden]
            if len(jobs) != asked or len(kept) >= limit:
                return kept[:limit]
            asked *= 4

    def _sweeps(self, sweeps: Sequence[SweepInfo]) -> list[SweepInfo]:
        hidden = self._hidden([sweep.id for sweep in sweeps])
        return [
            SweepInfo(**_only(sweep, _OF_SWEEP), commands={}) if sweep.id in hidden else sweep
            for sweep in sweeps
        ]

    def _events(self, events: Sequence[Event]) -> list[Event]:
        """None is left out, since a short page would be taken for the last."""
        hidden = self._hidden({event.job for event in events if event.job})
        return [
            Event(**_only(event, _OF_EVENT), message="") if event.job in hidden else event
            for event in events
        ]

    def _history(self, decisions: Sequence[Mapping[str, Any]], *, in_full: bool) -> list[Any]:
        """A forecast and a deleted job have no queue, so they may have been private."""
        hidden, shown = self._hidden({one.get("job") or "" for one in decisions}), []
        for one in decisions:
            job = one.get("job") or ""
            if job not in hidden or self._owns(one.get("user", "")):
                shown.append(one)
            elif not in_full:
                shown.append({key: one[key] for key in _OF_DECISION if key in one} | {"reason": ""})
            else:
                if hidden[job]:
                    self._require(job)
                why = "its job is not stored, and may have been for a private queue"
                raise RefusedError(403, f"this decision is for administrators: {why}")
        return shown


def _outline(job: JobInfo) -> JobInfo:
    point = job.point and Point(**_only(job.point, ("sweep", "index", "replaced")))
    nowhere: dict[str, Any] = dict.fromkeys(("working_dir", "output_dir", "git_commit"))
    empty: dict[str, Any] = {"reason": "", "labels": {}, "annotations": {}}
    replicas = tuple(  # numbered afresh, since a role's name is its owner's text
        ReplicaState(role="replica", index=index, **_only(replica, _OF_REPLICA))
        for index, replica in enumerate(job.replicas)
    )
    return JobInfo(**_only(job, _OF_JOB), **nowhere, **empty, point=point, replicas=replicas)


def _only(record: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _words(value: object) -> Iterator[str]:
    """As a verb would read them, which takes a number for text."""
    if isinstance(value, list | tuple | dict):
        for item in value:
            yield from _words(item)
    elif value is not None:
        yield str(value).lower() if isinstance(value, bool) else str(value)
