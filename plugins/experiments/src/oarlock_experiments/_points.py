"""A sweep's points for the web page, which asks only for what has changed since it last did."""

import contextlib
from typing import Annotated

from pydantic import Field

from oarlock import Client, JobInfo, NotFoundError, Options, Text, Verb, VerbContext

PAGE = 1000


class _Arguments(Options):
    sweep: Text
    before: Text | None = None
    since: Annotated[int | None, Field(ge=0, le=1 << 40)] = None


class Points(Verb):
    """`points` has a page of them, without those that a rerun has replaced.

    Pass `next` as `before` for the next page. Then pass the first page's `event` as `since`, to get
    the points that have changed and a new `event`. With `behind`, more have.
    """

    name = "points"
    arguments_model = _Arguments
    access = "read"

    def run(self, context: VerbContext, arguments: _Arguments) -> object:
        client = context.client
        sweep = client.sweep(arguments.sweep).id
        if arguments.since is None:
            # Read first, so that a change during the listing is reported later.
            event = max((e.id for e in client.events(limit=1, newest=True)), default=0)
            jobs = client.list(sweep=sweep, limit=PAGE, before=arguments.before)
            rest = {"event": event, "next": jobs[-1].id if len(jobs) == PAGE else None}
        else:
            events = client.events(after=arguments.since, limit=PAGE)
            jobs = _existing(client, {event.job for event in events if event.job})
            event = events[-1].id if events else arguments.since
            rest = {"event": event, "behind": len(events) == PAGE}
        keys = ("id", "name", "status", "attempt", "ran_for", "point")
        points = [
            {key: getattr(job, key) for key in keys}
            for job in jobs
            if job.point and job.point.sweep == sweep and not job.point.replaced
        ]
        return {"points": points, **rest}


def _existing(client: Client, ids: set[str]) -> list[JobInfo]:
    jobs = []
    for job in ids:
        with contextlib.suppress(NotFoundError):
            jobs.append(client.status(job))
    return jobs
