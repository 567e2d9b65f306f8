"""What `oarlock.Client()` is when `$OARLOCK_SERVER` is set."""

from collections.abc import Callable
from typing import Any

from oarlock import Backend, RemoteClient
from oarlock_server._backend import HttpBackend, resource_path
from oarlock_server._tokens import Token
from oarlock_server._transport import Transport
from oarlock_server._wire import CreatedToken


class HttpClient(RemoteClient):
    def open_backend(self, warn: Callable[[str], None]) -> Backend:
        transport = Transport(warn)
        self.tokens = RemoteTokens(transport)
        return HttpBackend(transport, self)


class RemoteTokens:
    """A server's tokens, with the verbs of the local ones."""

    def __init__(self, transport: Transport) -> None:
        self._call = transport.call

    def all(self) -> list[Token]:
        return [*self._call(list[Token], "GET", "/tokens")]

    def create(self, **keys: Any) -> tuple[Token, str]:
        given = {key: value for key, value in keys.items() if value is not None}
        made = self._call(CreatedToken, "POST", "/tokens", body=given)
        return made.token, made.secret

    def revoke(self, name: str) -> list[Token]:
        return [*self._call(list[Token], "DELETE", resource_path("token", name))]
