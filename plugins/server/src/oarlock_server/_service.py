"""What routes share: the server's parts, the request that carries them, and replies."""

import json
import threading
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import pydantic_core
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool

from oarlock import Client, Hosting, InputError, JobInfo, OarlockError, QueueInfo, Source
from oarlock_server._errors import ErrorReply, RefusedError, to_problem
from oarlock_server._grants import (
    Submitter,
    check_account,
    check_member,
    check_owner,
    check_priority,
    check_queue,
)
from oarlock_server._metrics import Metrics
from oarlock_server._options import ServerOptions
from oarlock_server._privacy import Privacy
from oarlock_server._tokens import Token, Tokens
from oarlock_server._uploads import Uploads
from oarlock_server._wire import PREFIX, adapter

JSON = "application/json"
warnings: ContextVar[list[str]] = ContextVar("warnings")
"""What the host has had to say during this request."""


@dataclass(kw_only=True)
class Service:
    hosting: Hosting
    tokens: Tokens
    uploads: Uploads
    metrics: Metrics
    listening_on: str
    closing: bool = False
    streams: set[object] = field(default_factory=set)
    # A job's queue and priority are checked together, so two requests must not change one each.
    requeueing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def options(self) -> ServerOptions:
        options: ServerOptions = self.hosting.options("server")
        return options


class Call(Request):
    """A request that has passed the guard."""

    @property
    def service(self) -> Service:
        service: Service = self.scope["oarlock.service"]
        return service

    @property
    def token(self) -> Token:
        token: Token = self.scope["oarlock.token"]
        return token

    @property
    def privacy(self) -> Privacy:
        return Privacy(self.service.hosting, self.token)

    @property
    def reader(self) -> Client:
        """It shows only what the caller may see of private queues' jobs, and refuses the rest."""
        return self.screened("")

    @property
    def actor(self) -> Client:
        """The client whose events name the caller. For what the route has checked."""
        return self.service.hosting.client(self.token.user)

    def submitter(self, runtime_type: str = "") -> Submitter:
        return Submitter(self.token, runtime_type, self.service.options)

    def screened(self, user: str) -> Client:
        hosting = self.service.hosting
        if self.token.role == "admin":
            return hosting.client(user)
        return hosting.screened(user, self.privacy.screen)

    def readable(self, job: str) -> JobInfo:
        """The job, if the caller may see its details. Act on its id: a name may move on."""
        info = self.reader.status(job)
        self.privacy.require(info)
        return info

    @cached_property
    def _queues(self) -> dict[tuple[str, str], QueueInfo]:
        return {(queue.runtime, queue.name): queue for queue in self.reader.queues.list()}

    def check_queue(self, runtime: str, name: str, priority: int | None = None) -> None:
        """Refuse a queue, or a priority in it, that is beyond the caller."""
        if self.token.role != "admin":
            check_queue(self.token, name)
            if queue := self._queues.get((runtime, name)):
                check_member(self.token, queue)
        if priority is not None:
            self.check_priority(runtime, name, priority)

    def check_priority(self, runtime: str, name: str, priority: int) -> None:
        if self.token.role != "admin" and (queue := self._queues.get((runtime, name))):
            check_priority(queue, priority)

    def own(self, job: str, action: str = "change it") -> JobInfo:
        """The job, if the caller may change it. Act on its id: a name may move on."""
        info = self.reader.status(job)
        check_owner(self.token, info, action)
        return info

    def enter(self, job: str, action: str) -> JobInfo:
        """As `own`, for what reaches the job's processes or files."""
        info = self.own(job, action)
        if self.token.role != "admin":
            check_account(self.token, info, self.service.hosting.account_of(info.id), action)
        return info

    async def json(self) -> Any:
        body = await self.body()
        return _parse(body) if len(body) < 1 << 16 else await run_in_threadpool(_parse, body)


def _parse(body: bytes) -> Any:
    """As strictly as a job file, and without what could not be stored: NaN, lone surrogates."""
    try:
        found = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"is not valid JSON: {error}", field="body") from None
    return Source("", body.decode()).documents("JSON")[0] if isinstance(found, dict) else found


def _warn_of_unknown(request: Request, route: APIRoute) -> None:
    """Not an error, so that a later client can still use this server."""
    if request.scope["query_string"]:
        known = {parameter.alias for parameter in route.dependant.query_params}
        for name in sorted(request.query_params.keys() - known):
            warnings.get().append(f"the server ignored the unknown parameter {name[:60]!r}")


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def as_call(request: Request) -> Response:
            _warn_of_unknown(request, self)
            return await handle(Call(request.scope, request.receive))

        return as_call


class HotRoute(APIRoute):
    """For a coroutine that takes only the call and strings from its path: nothing to resolve."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def directly(request: Request) -> Response:
            _warn_of_unknown(request, self)
            response: Response = await self.endpoint(Call(request.scope), **request.path_params)
            return response

        return directly


def new_router(tag: str) -> APIRouter:
    return APIRouter(
        prefix=PREFIX,
        tags=[tag],
        route_class=_Route,
        responses={"4XX": {"model": ErrorReply}},
        generate_unique_id_function=lambda route: route.name,
    )


async def _require_admin(call: Call) -> None:
    if call.token.role != "admin":
        raise RefusedError(403, f"this is for administrators, and {call.token.user} is not one")


ADMIN = [Depends(_require_admin)]


def reply(kind: Any, value: object, status: int = 200) -> Response:
    """Serialised once. FastAPI would first validate it again, on another thread."""
    return Response(adapter(kind).dump_json(value), status, media_type=JSON)


def error_reply(error: OarlockError) -> Response:
    status, problem = to_problem(error)
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    return Response(json.dumps({"error": asdict(problem)}), status, headers, JSON)
