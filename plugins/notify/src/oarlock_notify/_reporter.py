"""Decides which events are worth a message, and writes those about one job."""

from collections.abc import Collection

from oarlock import Client, JobEvent, JobInfo, NotFoundError, ObserverContext
from oarlock_notify import _text as text
from oarlock_notify._options import NotifyOptions
from oarlock_notify._outbox import Outbox
from oarlock_notify._store import forget_old, open_store
from oarlock_notify._sweeps import Summaries

_FINAL = ("succeeded", "failed", "terminated")
_MAX_WARNINGS = 3
_TIDY_SECONDS = 86400.0


class Reporter:
    def __init__(self, options: NotifyOptions, context: ObserverContext) -> None:
        self._client = Client(context.home, context.config, warn=lambda _: None)
        self._store = open_store(context.folder)
        self._clock, self._tidied_at = context.clock, 0.0
        self._outbox = Outbox(self._store, options, context.clock)
        self._summaries = Summaries(
            self._store, self._client, self._outbox, options.quiet_time, context.clock
        )

    def observe(self, event: JobEvent, on: Collection[str]) -> None:
        if not (event.job and on):
            return
        if "started" in on:
            self._report_start(event, event.job)
        if kind := _kind(event, on):
            self._report(event, event.job, kind)
        if event.sweep:
            self._summaries.observe(event, event.sweep, on)
        elif event.type in ("pending", "running"):
            self._store.insert("starts", {"job": event.job, "time": event.time})
        elif event.type in _FINAL:
            self._store.delete("starts", {"job": event.job})
        self._outbox.send_if_idle()

    def run_pending(self) -> float | None:
        if (now := self._clock()) > self._tidied_at + _TIDY_SECONDS:
            forget_old(self._store, now)
            self._tidied_at = now
        pauses = [self._summaries.post_due(), self._outbox.send()]
        return min((pause for pause in pauses if pause is not None), default=None)

    def _report_start(self, event: JobEvent, job_id: str) -> None:
        """Once for a job or a sweep. A quick job may end without ever being seen to run."""
        key = f"{event.sweep or job_id} started"
        if event.type not in ("running", "restarting", *_FINAL) or not event.attempt:
            return
        if self._outbox.has_posted(key):
            return
        job = self._status(job_id)
        if event.type not in ("running", "succeeded") and not (job and job.started_at):
            return
        name = text.one_line(event.name, text.MAX_NAME)
        title, subject = name, f"Job {name} ({job_id})"
        if event.sweep:
            name = text.one_line(event.name.rpartition("-")[0], text.MAX_NAME)
            title, subject = f"Sweep {name}", f"Sweep {name} ({event.sweep})"
        body = f"{subject} started.\n{text.where(event, job.user if job else '')}"
        self._outbox.post(key, text.Message("started", f"{title} started", body))

    def _report(self, event: JobEvent, job_id: str, kind: str) -> None:
        # Only a sweep's first restart and first stall are told.
        key = f"{event.sweep} {kind}" if event.sweep else f"{job_id} {event.attempt} {event.type}"
        if self._outbox.has_posted(key):
            return
        job, name = self._status(job_id), text.one_line(event.name, text.MAX_NAME)
        verdict = "restarted" if event.type == "restarting" else event.type
        if event.message.startswith("stalled:"):
            verdict = f"stalled and {verdict}"
        took = self._duration(event, job)
        lines = [f"Job {name} ({job_id}) {verdict}{took}."]
        if event.message:
            lines.append(f"Cause: {text.one_line(event.message, text.MAX_CAUSE)}")
        if event.sweep:
            lines.append(f"Parameters: {text.values(event.parameters)}")
            lines.append(f"If more points of its sweep have {kind}, no message will say so.")
        warnings = job.warnings[:_MAX_WARNINGS] if job and event.type in _FINAL else ()
        lines += [f"Warning: {text.one_line(warning, text.MAX_CAUSE // 2)}" for warning in warnings]
        lines.append(text.where(event, job.user if job else ""))
        if job:
            log = text.last_lines(self._client, job_id, event.attempt, event.message)
        else:
            log = "The job has been deleted or has expired, so its log is gone."
        shade = "failed" if event.type == "failed" else kind
        self._outbox.post(key, text.Message(shade, f"{name} {verdict}", "\n".join(lines), log))

    def _duration(self, event: JobEvent, job: JobInfo | None) -> str:
        if job:
            end = job.finished_at if event.type in _FINAL else None
            if job.started_at is None:
                return ""
            # Without suspensions, and without what it has run since the event.
            return text.after(0, min(job.ran_for or 0, (end or event.time) - job.started_at))
        starts = self._store.select("starts", ["time"], {"job": event.job})
        return text.after(starts[0][0] if starts else None, event.time)

    def _status(self, job_id: str) -> JobInfo | None:
        try:
            return self._client.status(job_id)
        except NotFoundError:
            return None


def _kind(event: JobEvent, on: Collection[str]) -> str | None:
    """The word in `on` that asks for a message about this event, if one does."""
    kinds = []
    if event.type in ("restarting", "failed") and event.message.startswith("stalled:"):
        kinds.append("stalled")
    if event.type == "restarting":
        kinds.append("restarted")
    elif event.type in _FINAL and not event.sweep and not text.stopped(event.type, event.message):
        kinds.append("succeeded" if event.type == "succeeded" else "failed")
    return next((kind for kind in kinds if kind in on), None)
