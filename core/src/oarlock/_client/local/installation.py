"""What the host has: nodes, plugins and their schemas."""

from typing import Any

from oarlock._client.connection import Connection
from oarlock._host.holders import with_restarts
from oarlock._model.queue import QuotaSummary
from oarlock._plugins.registry import PluginInfo


def nodes(connection: Connection, runtime: str | None) -> QuotaSummary:
    host = connection.tended_host()
    runtime = runtime or host.config.default_runtime
    client = host.plugins.runtime(runtime)
    quota = host.plugins.gang(client, host.plugins.gang_choices(client)[0]).list_node_quota()
    return with_restarts(host, runtime, quota)


def plugins(connection: Connection) -> list[PluginInfo]:
    return [*connection.host.registry.plugins]


def schema(connection: Connection, of: str) -> dict[str, Any]:
    from oarlock._host.schema import config_schema, job_schema

    return {"job": job_schema, "config": config_schema}[of](connection.host.registry)
