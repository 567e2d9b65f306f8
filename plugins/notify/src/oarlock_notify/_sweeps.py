"""One summary for a sweep, once its last point has ended and it has stayed quiet for a moment."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from oarlock import Client, JobEvent, NotFoundError, PluginStore, SweepInfo
from oarlock_notify import _text as text
from oarlock_notify._outbox import Outbox

_FINAL = ("succeeded", "failed", "terminated")
_MAX_NAMED = 5
_MAX_CAUSE = 200
_GROWTH_FACTOR = 10
_MAX_QUIET = 300.0
_RECHECK_SECONDS = 0.01


class _Point(NamedTuple):
    name: str
    job: str
    status: str
    reason: str
    parameters: str


class Summaries:
    def __init__(
        self,
        store: PluginStore,
        client: Client,
        outbox: Outbox,
        quiet_time: float,
        clock: Callable[[], float],
    ) -> None:
        self._store, self._client, self._outbox = store, client, outbox
        self._quiet_time, self._clock = quiet_time, clock
        self._begun = set[str]()
        self._seen_ended: dict[str, int] = {}

    def observe(self, event: JobEvent, sweep: str, on: Collection[str]) -> None:
        """It asks the home nothing, and writes only when a point ends."""
        store = self._store
        if sweep not in self._begun:
            name = text.one_line(event.name.rpartition("-")[0], text.MAX_NAME)
            store.insert("sweeps", {"id": sweep, "name": name, "time": event.time})
            store.update("sweeps", {"id": sweep, "began": None}, {"began": event.time})
            self._begun.add(sweep)
        if event.type not in _FINAL:
            return
        reason = text.one_line(event.message, _MAX_CAUSE)
        point = _Point(
            event.name, event.job or "", event.type, reason, text.values(event.parameters)
        )
        # A rerun has the name of the point whose place it takes.
        row = {
            "key": f"{sweep} {event.name}",
            "sweep": sweep,
            "time": event.time,
            **point._asdict(),
        }
        changes = {"kinds": json.dumps([*on]), "time": event.time, "event": event.id}
        with store.transaction():
            store.insert("points", row, existing="replace")
            store.update("sweeps", {"id": sweep}, {**changes, "due": event.time + self._quiet_time})

    def post_due(self) -> float | None:
        """Call it only when no event waits. Returns the seconds until it has more to do."""
        now, pauses = self._clock(), []
        for sweep, due in self._store.select("sweeps", ["id", "due"], {"due >": 0}):
            pauses.append(due - now if due > now else self._conclude(sweep, now))
        return min((pause for pause in pauses if pause is not None), default=None)

    def _conclude(self, sweep: str, now: float) -> float | None:
        store, row = self._store, {"id": sweep}
        columns = ["name", "kinds", "began", "time", "event", "reported_size", "growths"]
        [(name, kinds, began, ended, event, reported, growths)] = store.select(
            "sweeps", columns, row
        )
        try:
            info = self._client.sweep(sweep)
        except NotFoundError:  # all of its points have expired or been deleted
            info = None
        if info and not info.status.final:
            store.update("sweeps", row, {"due": None})  # until another point ends
            return None
        if info and 0 < reported < info.size:
            # It grew after its summary, as when calls are made one by one, and may do so again.
            growths += 1
            quiet = min(self._quiet_time * _GROWTH_FACTOR ** min(growths, 9), _MAX_QUIET)
            if now < ended + quiet:
                store.update("sweeps", row, {"due": ended + quiet})
                return float(ended + quiet - now)
        if self._seen_ended.get(sweep) != event:
            # A point may have ended just before that look. Its event then comes before the next.
            self._seen_ended[sweep] = event
            return _RECHECK_SECONDS
        points, message = self._points(sweep, info), None
        if all(point.status in _FINAL for point in points) and _kind(points) in json.loads(kinds):
            message = self._summary(sweep, name, text.after(began, ended), points, info)
        done = {"due": None, "began": None, "growths": growths}
        with store.transaction():
            if message:
                self._outbox.post(f"{sweep} ended {event}", message)
            store.update("sweeps", row, {**done, "reported_size": info.size if info else 0})
        self._begun.discard(sweep)
        del self._seen_ended[sweep]
        return None

    def _points(self, sweep: str, info: SweepInfo | None) -> list[_Point]:
        """In order. The home is read only if it knows of something that no event has told."""
        rows = self._store.select("points", _Point._fields, {"sweep": sweep})
        points = {row[0]: _Point(*row) for row in rows}
        if info and Counter(point.status for point in points.values()) != Counter(info.counts):
            for job in self._client.list(sweep=sweep, limit=None):
                if job.point and not job.point.replaced:
                    reason = text.one_line(job.reason, _MAX_CAUSE)
                    values = text.values(job.point.parameters)
                    points[job.name] = _Point(job.name, job.id, job.status, reason, values)
        return sorted(points.values(), key=lambda point: (len(point.name), point.name))

    def _summary(
        self, sweep: str, name: str, took: str, points: list[_Point], info: SweepInfo | None
    ) -> text.Message:
        counts = Counter(str(point.status) for point in points)
        verdict = next(status for status in ("failed", "terminated", "succeeded") if counts[status])
        tally = ", ".join(f"{counts[status]:,} {status}" for status in _FINAL if counts[status])
        if info and info.size > len(points):
            tally += f", {info.size - len(points):,} deleted"
        lines = [f"Sweep {name} ({sweep}) {verdict}{took}: {tally}."]
        if info:
            lines.append(f"user {info.user}, runtime {info.runtime}, queue {info.queue}")
        failures = sorted(_failures(points), key=lambda point: point.status != "failed")
        for point in failures[:_MAX_NAMED]:
            values = f" with {point.parameters}" if point.parameters else ""
            named = f"{text.one_line(point.name, text.MAX_NAME)} ({point.job})"
            lines.append(f"{named} {point.status}{values}: {point.reason}")
        if len(failures) > _MAX_NAMED:
            lines.append(f"... and {len(failures) - _MAX_NAMED:,} more")
        log = self._log_of(failures[0]) if failures else ""
        shade = "failed" if failures else verdict
        return text.Message(shade, f"Sweep {name} {verdict}: {tally}", "\n".join(lines), log)

    def _log_of(self, point: _Point) -> str:
        try:
            attempt = self._client.status(point.job).attempt
        except NotFoundError:
            return ""
        log = text.last_lines(self._client, point.job, attempt, point.reason)
        return log.replace(":\n", f" in {point.job}:\n", 1)


def _failures(points: list[_Point]) -> list[_Point]:
    return [p for p in points if p.status != "succeeded" and not text.stopped(p.status, p.reason)]


def _kind(points: list[_Point]) -> str | None:
    """The word in `on` that asks for their summary. There is none if a user stopped them all."""
    if _failures(points):
        return "failed"
    return "succeeded" if any(point.status == "succeeded" for point in points) else None
