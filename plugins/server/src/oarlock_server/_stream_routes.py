"""Logs and events: in pages, and as server-sent events.

A stream holds no thread while it waits. It is complete only if it closes with `end`.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import Header, Query, Response
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event
from starlette.concurrency import run_in_threadpool

from oarlock import Event, InputError, JobInfo, LogChunk, LogRequest, OarlockError
from oarlock_server import _wire as wire
from oarlock_server._errors import to_problem
from oarlock_server._guard import authenticate_again
from oarlock_server._service import Call, new_router, reply

router = new_router("logs and events")

_HEARTBEAT_SECONDS = 10.0
_POLLS_A_SECOND = 150  # over all streams
_BACKLOG_BYTES = 1 << 14
_Count = Annotated[int | None, Query(ge=0, le=1 << 40)]
_Resume = Annotated[str | None, Header(description="The last `id` that was received.")]


class EventStream(StreamingResponse):
    """FastAPI's own wants a generator, which would start too late to refuse a bad request."""

    media_type = "text/event-stream"


@router.get("/jobs/{job}/logs", response_model=wire.LogText)
def read_log(
    call: Call,
    job: str,
    replica: Annotated[str, Query(examples=["worker-0"])],
    attempt: _Count = None,
    position: Literal["begin", "end"] = "begin",
    cursor: Annotated[int | None, Query(ge=0, le=1 << 53)] = None,
    lines: _Count = None,
    max_bytes: Annotated[int, Query(ge=1, le=1 << 22)] = 1 << 20,
) -> Response:
    """A page of a replica's log. From `begin` it starts at `cursor`; from `end` it ends there."""
    request = LogRequest(
        replica=replica, position=position, cursor=cursor, lines=lines, max_bytes=max_bytes
    )
    page = call.reader.read_log(job, request, attempt=attempt)
    keys = {key: getattr(page, key) for key in ("start", "end", "has_next_page", "truncated")}
    return reply(wire.LogText, wire.LogText(**keys, **wire.encode_bytes(page.data)))


@router.get("/jobs/{job}/logs/stream", response_class=EventStream)
def stream_logs(
    call: Call,
    job: str,
    replica: str | None = None,
    attempt: _Count = None,
    tail: _Count = None,
    from_start: Annotated[bool, Query(description="Begin with the first attempt.")] = False,
    follow: Annotated[bool, Query(description="If false, only what is there now.")] = True,
    head: _Count = None,
    page: Annotated[int, Query(ge=1, le=1 << 20, description="Of `head` or `tail` lines.")] = 1,
    last_event_id: _Resume = None,
) -> Response:
    """`output` messages, each a list of log chunks and events, and then `end` or `error`."""
    where: dict[str, Any] = {"replica": replica, "attempt": attempt, "tail": tail}
    info = call.readable(job)
    if not follow:
        chunks = call.reader.logs(info.id, head=head, page=page, **where)
        frames = (_frame("output", [wire.encode_item(chunk)]) for chunk in chunks)
        return _stream(call, ((frame, True) for frame in frames), info, endless=False)
    if head is not None or page > 1:
        raise InputError("head and page need follow=false", field="follow")
    batches = call.service.hosting.follow(info.id, last_event_id, from_start=from_start, **where)
    return _stream(call, _output(batches), info, endless=True)


def _output(batches: Iterator[tuple[list[LogChunk | Event], str]]) -> Iterator[tuple[bytes, bool]]:
    sent = ""
    for items, position in batches:
        news, sent = bool(items) or position != sent, position
        behind = any(isinstance(i, LogChunk) and len(i.data) > _BACKLOG_BYTES for i in items)
        yield _frame("output", [*map(wire.encode_item, items)], position) if news else b"", behind


@router.get("/events", response_model=list[Event])
def list_events(
    call: Call,
    job: str | None = None,
    after: _Count = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    newest: Annotated[bool, Query(description="`limit` keeps the newest.")] = False,
) -> Response:
    """Oldest first. For the next page, pass the last id as `after`."""
    return reply(list[Event], call.reader.events(job, after=after or 0, limit=limit, newest=newest))


@router.get("/events/stream", response_class=EventStream)
def stream_events(
    call: Call,
    job: str | None = None,
    after: Annotated[int | None, Query(ge=0, le=1 << 40, description="Default: now.")] = None,
    last_event_id: Annotated[int | None, Header(ge=0, le=1 << 40)] = None,
) -> Response:
    """A `ready` message, and then an `event` message for each event as it is committed."""
    client = call.reader
    job = None if job is None else call.readable(job).id
    start = after if last_event_id is None else last_event_id
    if start is None:
        start = max((event.id for event in client.events(limit=1, newest=True)), default=0)

    def frames(seen: int) -> Iterator[tuple[bytes, bool]]:
        yield _frame("ready", {}, seen), True
        while True:
            events = client.events(job, after=seen, limit=500)
            seen = events[-1].id if events else seen
            yield b"".join(_frame("event", vars(e), e.id) for e in events), len(events) == 500

    return _stream(call, frames(start), None, endless=True)


def _frame(kind: str, data: object, position: object = None) -> bytes:
    at = None if position is None else str(position)
    return format_sse_event(data_str=json.dumps(data), event=kind, id=at)


def _stream(
    call: Call, frames: Iterator[tuple[bytes, bool]], job: JobInfo | None, *, endless: bool
) -> Response:
    """Each frame comes with whether more is ready. An `endless` one is cut at shutdown.

    It ends too if the `job` that it tells of becomes private.
    """
    service, privacy = call.service, call.privacy

    def read() -> tuple[bytes, bool] | None:
        step = next(frames, None)
        if job and step:
            privacy.require(job)  # after reading, so that nothing written since gets out
        return step

    async def pump() -> AsyncIterator[bytes]:
        service.streams.add(call)
        sent_at = time.monotonic()
        try:
            while not (endless and service.closing):
                authenticate_again(call)
                step = await run_in_threadpool(read)
                if step is None:
                    yield _frame("end", {})
                    return
                quiet = time.monotonic() - sent_at
                if step[0] or quiet > _HEARTBEAT_SECONDS:
                    yield step[0] or format_sse_event(comment="")
                    sent_at, quiet = time.monotonic(), 0
                if not step[1]:
                    share = len(service.streams) / _POLLS_A_SECOND
                    await asyncio.sleep(max(min(0.02 + quiet / 10, 0.2), share))
        except OarlockError as error:
            yield _frame("error", {"error": asdict(to_problem(error)[1])})
        finally:
            service.streams.discard(call)

    return EventStream(pump(), headers={"x-accel-buffering": "no"})
