"""The HTTP side of the server: a bare ASGI application, as Volcano calls it per task and node."""

import logging
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias
from urllib.parse import quote

import msgspec
import uvicorn

from oarlock import InputError, OarlockError, Policy
from oarlock_extender._caller import Caller
from oarlock_extender._panel import Panel
from oarlock_extender._protocol import Protocol, Reply
from oarlock_extender._verbs import CALLER_HEADER, METHODS, REASON_HEADER
from oarlock_extender._views import Views

_Event: TypeAlias = Mapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[_Event]]
_Send: TypeAlias = Callable[[_Event], Awaitable[None]]
_log = logging.getLogger(__name__)
_CALLER = CALLER_HEADER.encode()
_MAX_CALLERS = 32
_MAX_HOPS = 3
# Longer than Go's 90 s, so that Volcano never reuses a connection as it is being closed.
_KEEP_ALIVE_SECONDS = 120


class Application:
    """Reads each request, and hands it to its `Caller`."""

    def __init__(
        self,
        policies: Sequence[Policy],
        views: Views,
        *,
        timeout: float,
        permit_on_error: bool,
        max_body: int,
    ) -> None:
        self._policies = policies
        self._views = views
        self._timeout = timeout
        self._permit_on_error = permit_on_error
        self._max_body = max_body
        self._callers: dict[str, Caller] = {}
        # Volcano asks the same every second.
        self._log = lru_cache(maxsize=4096)(_log_line)

    async def __call__(self, scope: _Event, receive: _Receive, send: _Send) -> None:
        status, reply = await self._respond(scope, receive)
        body = msgspec.json.encode(reply.body)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if reply.reason:
            headers.append((REASON_HEADER.encode(), quote(reply.reason).encode()))
        if status == 405:
            headers.append((b"allow", b"POST"))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def close(self) -> None:
        for caller in self._callers.values():
            caller.close()

    async def _respond(self, scope: _Event, receive: _Receive) -> tuple[int, Reply]:
        path, headers = scope["path"], dict(scope["headers"])
        if path == "/healthz":
            return 200, Reply({"status": "ok"})
        body = await self._read(int(headers.get(b"content-length", 0)), receive)
        if body is None:
            return self._error(413, f"{path}: the body is over --max-body, {self._max_body} bytes")
        name = headers.get(_CALLER, b"").decode("latin-1")
        if name.count("/") > _MAX_HOPS:
            return self._error(508, f"{path}: [policies.extender] seems to lead round in a circle")
        caller = self._caller(name)
        if path not in caller.paths:
            return self._error(404, f"{path} is not a verb; use one of {', '.join(METHODS)}")
        if scope["method"] != "POST":
            return self._error(405, f"{path} takes only POST")
        try:
            reply = await caller.answer(path, body, hang_up=receive)
        except InputError as error:
            return self._error(400, f"{path}: {error}")
        if reply is None:
            return self._error(503, f"{path}: the caller gave up waiting for the policies")
        return 200, reply

    async def _read(self, declared: int, receive: _Receive) -> bytes | None:
        """None if it is too large."""
        chunks, size = [], 0
        while max(declared, size) <= self._max_body:
            event = await receive()
            chunks.append(event.get("body", b""))
            size += len(chunks[-1])
            if not event.get("more_body") and size <= self._max_body:
                return b"".join(chunks)
        return None

    def _caller(self, name: str) -> Caller:
        """Volcano has no name, and is never forgotten."""
        caller = self._callers.pop(name, None)
        if caller is None:
            panel = Panel(
                self._policies,
                caller=name,
                timeout=self._timeout,
                permit_on_error=self._permit_on_error,
                log=self._log,
            )
            caller = Caller(Protocol(panel, self._views, self._log, for_volcano=not name))
        self._callers[name] = caller
        if len(self._callers) > _MAX_CALLERS:
            self._callers.pop(next(filter(None, self._callers))).close()
        return caller

    def _error(self, status: int, message: str) -> tuple[int, Reply]:
        self._log(f"{status} for {message[:500]}")  # Volcano logs only the status
        return status, Reply({"error": message})


def _log_line(line: str) -> None:
    _log.warning("%s", line if line.isprintable() else ascii(line))


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        fix = "choose another --host or --port"
        raise OarlockError(f"cannot listen on {host}, port {port}: {error}; {fix}") from None
    # Connections inherit it. Without it, a reply's body waits 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def http_server(application: Callable[..., Awaitable[None]]) -> uvicorn.Server:
    config = uvicorn.Config(
        application,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    return uvicorn.Server(config)
