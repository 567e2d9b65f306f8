"""Lists of jobs, sweeps and nodes."""

import inspect
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Query, Response

from oarlock import Client, InputError, JobStatus, NotFoundError, SweepInfo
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


@dataclass(frozen=True)
class JobList(wire.JobPage):
    """`folded` has, by a point's id, the sweep that it stands for."""

    folded: dict[str, SweepInfo] = field(default_factory=dict)


@router.get("/jobs", response_model=JobList)
@_with_text_filters
def list_jobs(
    call: Call,
    status: Annotated[list[JobStatus] | None, Query()] = None,
    label: Annotated[list[str] | None, Query(description="KEY[=VALUE]", max_length=50)] = None,
    limit: Annotated[int, Query(ge=1, le=wire.MAX_JOBS)] = 100,
    before: Annotated[str | None, Query(description="The last page's `next`.")] = None,
    fold: Annotated[bool, Query(description="One point stands for each sweep.")] = False,
    **filters: Any,
) -> Response:
    """Newest first. `search` is any part of the id or the name, and exact matches come first."""
    jobs = call.reader.list(
        statuses=status or (),
        labels=_labels(label or ()),
        limit=limit + 1,
        before=before,
        fold=fold,
        **filters,
    )
    search, folded = _caseless(filters["search"] or ""), {}
    for job in jobs[:limit] if fold and filters["sweep"] is None else ():
        if job.point and search not in (job.id, _caseless(job.name)):
            with suppress(NotFoundError):  # it has been deleted meanwhile
                folded[job.id] = call.reader.sweep(job.point.sweep)
    following = jobs[limit - 1].id if len(jobs) > limit else None
    return reply(JobList, JobList(jobs[:limit], following, folded))


def _labels(given: Iterable[str]) -> dict[str, str | None]:
    parts = [pair.partition("=") for pair in given]
    if not all(key for key, _, _ in parts):
        raise InputError("expected KEY or KEY=VALUE", field="label")
    exact = {key: value for key, equals, value in parts if equals}
    return {key: exact.get(key) for key, _, _ in parts}


def _caseless(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


@router.get("/sweeps", response_model=list[SweepInfo])
def list_sweeps(
    call: Call,
    name: Annotated[str | None, Query(description="Only the one with this id or name.")] = None,
    limit: Annotated[int | None, Query(ge=0, le=1 << 40, description="Finished ones.")] = None,
) -> Response:
    """Newest first. `/jobs?sweep=ID` lists the points of one."""
    found = call.reader.sweeps(limit=limit) if name is None else [call.reader.sweep(name)]
    return reply(list[SweepInfo], found)


@router.get("/nodes", response_model=wire.Nodes)
def list_nodes(call: Call, runtime: str | None = None) -> Response:
    quota = call.reader.nodes(runtime)
    return reply(wire.Nodes, wire.Nodes(quota.nodes, quota.unusable, quota.total, quota.idle))
