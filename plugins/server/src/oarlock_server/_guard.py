"""What every request passes before it is routed or its body is read."""

import ipaddress
import json
import re
import time
from functools import lru_cache

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oarlock import OarlockError
from oarlock_server._errors import RefusedError
from oarlock_server._page import PAGE_HEADERS
from oarlock_server._service import Call, Service, error_reply, warnings
from oarlock_server._tokens import Token
from oarlock_server._wire import PREFIX, WARNINGS

_ALWAYS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]
_WARNING_BYTES = 3000  # proxies allow a reply few headers


class Guard:
    """Closed by default: a new route needs a token, and a viewer can only read it."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_page = scope["path"] == "/" or scope["path"].startswith("/static/")
        said: list[str] = []
        warnings.set(said)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *(PAGE_HEADERS if is_page else _ALWAYS)]
                if said:
                    message["headers"].append((WARNINGS.encode(), _fit(said)))
            await send(message)

        try:
            receive = self._admit(scope, receive, is_page=is_page)
        except OarlockError as error:
            await error_reply(error)(scope, receive, send_with_headers)
            return
        await self._app(scope, receive, send_with_headers)

    def _admit(self, scope: Scope, receive: Receive, *, is_page: bool) -> Receive:
        service, path, headers = self._service, scope["path"], dict(scope["headers"])
        options, host = service.options, headers.get(b"host", b"")
        scope["oarlock.service"] = service
        if not _is_known(host, (service.listening_on, *options.names)):
            message = "is not a name of this server; add it to options.server.names"
            raise RefusedError(421, message, field="Host")
        if is_page:
            return receive
        origin = headers.get(b"origin")
        foreign = origin is not None and origin.partition(b"://")[2].lower() != host.lower()
        if foreign or headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
            raise RefusedError(403, "requests from other sites are refused", field="Origin")
        if path == "/healthz":
            return receive
        token = scope["oarlock.token"] = authenticate(service, headers.get(b"authorization", b""))
        if scope["method"] in ("GET", "HEAD"):
            return receive
        # A verb says itself whether viewers may call it.
        reads = path == f"{PREFIX}/forecasts" or path.startswith(f"{PREFIX}/verbs/")
        if token.role == "viewer" and not reads:
            raise RefusedError(403, f"{token.user} is a viewer, and can change nothing")
        limit = options.max_snapshot if scope["method"] == "PUT" else options.max_body
        if int(headers.get(b"content-length", 0)) > limit:
            raise _too_large(limit)
        return _limited(receive, limit)


def authenticate(service: Service, authorization: bytes) -> Token:
    scheme, _, secret = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not secret.strip():
        raise RefusedError(401, "a bearer token is required; set $OARLOCK_TOKEN")
    token = service.tokens.find(secret.strip())
    if token is None:
        raise RefusedError(401, "the token is wrong, or was revoked; check $OARLOCK_TOKEN")
    if token.expired:
        when = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(token.expires_at))
        raise RefusedError(401, f"the token expired on {when}; ask an administrator for a new one")
    return token


def authenticate_again(call: Call) -> None:
    """For a long reply: its token may have been revoked, or have expired."""
    authenticate(call.service, dict(call.scope["headers"])[b"authorization"])


@lru_cache(maxsize=64)
def _is_known(host: bytes, names: tuple[str, ...]) -> bool:
    """Against DNS rebinding, which needs a name; so any address will do."""
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+?)\.?)(?::\d+)?", host.decode("latin-1").lower())
    name = (match[1] or match[2]) if match else ""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return bool(name) and name in ("localhost", *map(str.lower, names))
    return True


def _limited(receive: Receive, limit: int) -> Receive:
    left = limit

    async def counted() -> Message:
        nonlocal left
        message = await receive()
        left -= len(message.get("body", b""))
        if left < 0:
            raise _too_large(limit)
        return message

    return counted


def _too_large(limit: int) -> RefusedError:
    return RefusedError(413, f"is larger than the server's limit of {limit:,} bytes", field="body")


def _fit(said: list[str]) -> bytes:
    kept: list[str] = []
    for number, message in enumerate(said):
        if len(json.dumps([*kept, message[:1000]])) > _WARNING_BYTES:
            kept.append(f"and {len(said) - number} more warnings")
            break
        kept.append(message[:1000])
    return json.dumps(kept).encode()
