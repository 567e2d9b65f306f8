"""A server's queues and tokens, with the verbs of the local ones."""

import builtins
from typing import Any
from urllib.parse import quote

from oarlock import NotFoundError, QueueInfo
from oarlock_server._tokens import Token
from oarlock_server._transport import Transport
from oarlock_server._wire import CreatedToken


class RemoteQueues:
    def __init__(self, transport: Transport) -> None:
        self._call = transport.call

    def list(self) -> builtins.list[QueueInfo]:
        return [*self._call(builtins.list[QueueInfo], "GET", "/queues")]

    def create(self, name: str, **settings: Any) -> QueueInfo:
        return self._queue("POST", "/queues", body={"name": name, **settings})

    def update(self, name: str, *, runtime: str | None = None, **settings: Any) -> QueueInfo:
        return self._queue("PATCH", _path("queue", name), runtime=runtime, body=settings)

    def open(self, name: str, *, runtime: str | None = None) -> QueueInfo:
        return self._queue("POST", f"{_path('queue', name)}/open", runtime=runtime)

    def close(self, name: str, *, runtime: str | None = None) -> QueueInfo:
        return self._queue("POST", f"{_path('queue', name)}/close", runtime=runtime)

    def delete(self, name: str) -> None:
        self._call(None, "DELETE", _path("queue", name))

    def _queue(self, method: str, path: str, **request: Any) -> QueueInfo:
        queue: QueueInfo = self._call(QueueInfo, method, path, **request)
        return queue


class RemoteTokens:
    def __init__(self, transport: Transport) -> None:
        self._call = transport.call

    def all(self) -> list[Token]:
        return [*self._call(list[Token], "GET", "/tokens")]

    def create(self, **keys: Any) -> tuple[Token, str]:
        made = self._call(CreatedToken, "POST", "/tokens", body=keys)
        return made.token, made.secret

    def revoke(self, name: str) -> list[Token]:
        return [*self._call(list[Token], "DELETE", _path("token", name))]


def _path(noun: str, name: str) -> str:
    if "/" in name or not name.strip("."):  # it would be another route
        raise NotFoundError(f"no {noun} is named {name[:60]!r}")
    return f"/{noun}s/{quote(name, errors='replace')}"
