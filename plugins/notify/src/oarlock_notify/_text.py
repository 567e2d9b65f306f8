"""The words of a message, and the last lines of a log."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from oarlock import Client, JobEvent, LogRequest, OarlockError, shown_lines

MAX_CAUSE = 600
MAX_NAME = 80
_MAX_LINES = 20
_MAX_LINE = 240
_TAIL_BYTES = 1 << 16
_MAX_LOGS_TRIED = 3
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Message(NamedTuple):
    """`log` is a heading and lines, of which the oldest go if a service needs a shorter text."""

    kind: str
    title: str
    body: str
    log: str = ""


def one_line(text: str, limit: int) -> str:
    text = _CONTROL.sub(" ", text).rstrip()
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def after(start: float | None, end: float) -> str:
    """A duration, as it follows a verdict."""
    if start is None:
        return ""
    seconds = max(0.0, end - start)
    if seconds < 60:
        return f" after {seconds:.1f}s"
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86400)
    if days:
        return f" after {days}d{hours % 24}h"
    return f" after {hours}h{minutes % 60}m" if hours else f" after {minutes}m{int(seconds % 60)}s"


def values(parameters: Mapping[str, str]) -> str:
    return one_line(" ".join(f"{key}={value}" for key, value in parameters.items()), _MAX_LINE)


def stopped(status: str, reason: str) -> bool:
    """Whether a user ended it, who then needs no message."""
    return status == "terminated" and reason.startswith(("stopped on request", "abandoned"))


def last_lines(client: Client, job: str, attempt: int, cause: str) -> str:
    """Of the replica that `cause` blames; or else of the first that failed, or has any."""
    try:
        replicas = [
            r for one in client.attempts(job) if one.number == attempt for r in one.replicas
        ]
        blamed = [r for r in replicas if cause.startswith(f"{r.name} ")]
        for replica in (
            blamed or sorted(replicas, key=lambda r: r.status != "failed")[:_MAX_LOGS_TRIED]
        ):
            request = LogRequest(replica=replica.name, position="end", max_bytes=_TAIL_BYTES)
            text = client.read_log(job, request, attempt=attempt).data.decode(errors="replace")
            lines = [one_line(line, _MAX_LINE) for line in shown_lines(text)]
            if lines := [line for line in lines if line][-_MAX_LINES:]:
                return "\n".join([f"Last lines of {replica.name}:", *lines])
    except (OarlockError, OSError):
        return "Its log could not be read."
    return ""


def where(event: JobEvent, user: str) -> str:
    parts = {"user": user, "runtime": event.runtime, "queue": event.queue}
    if event.attempt > 1:
        parts["attempt"] = str(event.attempt)
    return ", ".join(f"{key} {one_line(value, 80)}" for key, value in parts.items() if value)
