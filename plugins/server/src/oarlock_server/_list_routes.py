"""Lists of jobs, sweeps and nodes."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Query, Response

from oarlock import Client, InputError, JobStatus, SweepInfo
from oarlock_server import _wire as wire
from oarlock_server._service import Call, new_router, reply

router = new_router("lists")


def _with_text_filters(route: Callable[..., Response]) -> Callable[..., Response]:
    """Gives the route a parameter for each keyword of `Client.list` that takes one text."""
    *own, _ = inspect.signature(route).parameters.values()
    taken = {parameter.name for parameter in own}
    filters = [
        parameter.replace(annotation=str | None)
        for parameter in inspect.signature(Client.list).parameters.values()
        if parameter.annotation == "str | None" and parameter.name not in taken
    ]
    route.__signature__ = inspect.Signature([*own, *filters])  # type: ignore[attr-defined]
    return route


@router.get("/jobs", response_model=wire.JobPage)
@_with_text_filters
def list_jobs(
    call: Call,
    status: Annotated[list[JobStatus] | None, Query()] = None,
    label: Annotated[list[str] | None, Query(description="KEY=VALUE", max_length=50)] = None,
    limit: Annotated[int, Query(ge=1, le=wire.MAX_JOBS)] = 100,
    before: Annotated[str | None, Query(description="The last page's `next`.")] = None,
    **filters: Any,
) -> Response:
    """Newest first. `search` is any part of the id or the name."""
    pairs = [pair.partition("=") for pair in label or ()]
    if not all(equals for _, equals, _ in pairs):
        raise InputError("expected KEY=VALUE", field="label")
    labels = {key: value for key, _, value in pairs}
    jobs = call.reader.list(
        statuses=status or (), labels=labels, limit=limit + 1, before=before, **filters
    )
    page = wire.JobPage(
        [*map(call.shown, jobs[:limit])], jobs[limit - 1].id if len(jobs) > limit else None
    )
    return reply(wire.JobPage, page)


@router.get("/sweeps", response_model=list[SweepInfo])
def list_sweeps(
    call: Call,
    name: Annotated[str | None, Query(description="Only the one with this id or name.")] = None,
    limit: Annotated[int | None, Query(ge=0, le=1 << 40, description="Finished ones.")] = None,
) -> Response:
    """Newest first. `/jobs?sweep=ID` lists the points of one."""
    found = call.reader.sweeps(limit=limit) if name is None else [call.reader.sweep(name)]
    return reply(list[SweepInfo], [*map(call.shown_sweep, found)])


@router.get("/nodes", response_model=wire.Nodes)
def list_nodes(call: Call, runtime: str | None = None) -> Response:
    quota = call.reader.nodes(runtime)
    return reply(wire.Nodes, wire.Nodes(quota.nodes, quota.unusable, quota.total, quota.idle))
