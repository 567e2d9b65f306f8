"""A client whose verbs all pass through one function, which may refuse them or edit results."""

from collections.abc import Callable
from typing import Any, TypeAlias

from oarlock._client.backend import Backend
from oarlock._client.client import Client

Screen: TypeAlias = Callable[[Callable[..., Any], str, dict[str, Any]], Any]
"""Gets `Backend.call`, a verb's name and its arguments. Returns the verb's result."""


class ScreenedClient(Client):
    """Shares the connection of `client`, so it is cheap to make and is never closed."""

    def __init__(self, client: Client, screen: Screen) -> None:
        self._screen = screen
        self._connect(client._connection)

    def _open_backend(self) -> Backend:
        return _Screened(super()._open_backend(), self._screen)


class _Screened(Backend):
    def __init__(self, backend: Backend, screen: Screen) -> None:
        self._backend = backend
        self._screen = screen

    def call(self, verb: str, /, **arguments: Any) -> Any:
        return self._screen(self._backend.call, verb, arguments)
