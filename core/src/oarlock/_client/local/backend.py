"""Finds the function or the plugin that carries out a verb."""

import importlib
from typing import Any

from oarlock._client.backend import Backend
from oarlock._client.connection import Connection
from oarlock._plugins.names import BUILT_IN_VERBS


class LocalBackend(Backend):
    """`client` is lent to plugins' verbs."""

    def __init__(self, connection: Connection, client: Any) -> None:
        self._connection = connection
        self._client = client

    def call(self, verb: str, /, **arguments: Any) -> Any:
        if verb not in BUILT_IN_VERBS:
            from oarlock._client.local.plugin_verbs import run_verb

            return run_verb(self._connection, self._client, verb, arguments)
        # Imported only now, so that `list` does not pay for what `submit` needs.
        module = importlib.import_module(f"{__package__}.{BUILT_IN_VERBS[verb]}")
        return getattr(module, verb.rpartition(".")[2])(self._connection, **arguments)
