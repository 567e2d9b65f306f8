"""The queue verbs."""

import builtins
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from oarlock._client.connection import Connection
from oarlock._contracts.queue import QueueInterface
from oarlock._host.admission.queue_mirror import QueueMirror
from oarlock._host.config import QueueSpec
from oarlock._host.host import Host
from oarlock._model.errors import InputError, OarlockError
from oarlock._model.options import parse_options
from oarlock._model.queue import DEFAULT_QUEUE, JOBS, QueueInfo, ceilings, check_name, share
from oarlock._model.resources import Resources


def list(connection: Connection) -> builtins.list[QueueInfo]:
    host = connection.tended_host()
    retired = host.queues.retired()
    return [_as_reported(host, queue) for queue in host.queues.all() if queue not in retired]


def create(connection: Connection, name: str, settings: Mapping[str, Any]) -> QueueInfo:
    check_name(name, "name")
    spec = parse_options(QueueSpec, settings)
    host = connection.current_host()
    runtime = spec.runtime or host.config.default_runtime
    queue = spec.applied_to(QueueInfo(name=name, runtime=runtime))
    plugin = _stored(host, runtime)
    with host.store.transaction():
        for old in host.queues.retired():
            if old.name == name:
                host.queues.remove(old.runtime, name)
        if any(old.name == name for old in host.queues.settings()):
            raise InputError(f"queue {name} exists already; see `oarlock queue update`")
        plugin.create(queue)
    return _announce(connection, host, queue)


def update(
    connection: Connection, name: str, runtime: str | None, settings: Mapping[str, Any]
) -> QueueInfo:

    def change(queue: QueueInfo) -> QueueInfo:
        _require_editable(connection, queue)
        plain = ("weight", "preemption", "max_priority", "private")
        keys = {**{key: getattr(queue, key) for key in plain}, **settings}
        tables = {"max": ceilings(queue), "min": queue.min, "max_per_user": share(queue)}
        for key, old in tables.items():
            keys[key] = _merged(old, settings.get(key, {}), key)
        return parse_options(QueueSpec, keys).applied_to(queue)

    return _change(connection, name, runtime, change)


def open(connection: Connection, name: str, runtime: str | None) -> QueueInfo:
    def change(queue: QueueInfo) -> QueueInfo:
        if queue.reason:
            raise InputError(f"queue {name} was {queue.reason}; put it back there")
        return replace(queue, state="open")

    return _change(connection, name, runtime, change)


def close(connection: Connection, name: str, runtime: str | None) -> QueueInfo:
    return _change(connection, name, runtime, lambda queue: replace(queue, state="closed"))


def delete(connection: Connection, name: str) -> None:
    host = connection.current_host()
    if name == DEFAULT_QUEUE:
        raise InputError("a default queue cannot be deleted; close it instead")
    queue = host.queues.find(name, "")
    plugin = _stored(host, queue.runtime)
    with host.store.transaction():
        plugin.delete(queue)
        _require_editable(connection, queue)  # second, so that a queue in use says that first
    try:
        QueueMirror(host, queue.runtime).delete(queue)
    except OarlockError as error:
        host.queues.put(replace(queue, state="closed", reason="deleted"))
        connection.warn(f"its copy on {queue.runtime} will be removed later: {error}")


def _change(
    connection: Connection, name: str, runtime: str | None, change: Callable[[QueueInfo], QueueInfo]
) -> QueueInfo:
    host = connection.current_host()
    runtime = runtime or host.config.default_runtime
    host.config.check_runtime(runtime, "runtime")
    plugin = _stored(host, host.queues.find(name, runtime).runtime)
    with host.store.transaction():
        queue = change(host.queues.find(name, runtime))
        plugin.update(queue)
    return _announce(connection, host, queue)


def _require_editable(connection: Connection, queue: QueueInfo) -> None:
    if queue.source == "config":
        path = connection.host.config_path
        raise InputError(f"queue {queue.name} is defined in {path}; change it there")


def _announce(connection: Connection, host: Host, queue: QueueInfo) -> QueueInfo:
    try:
        QueueMirror(host, queue.runtime).send(queue)
    except OarlockError as error:
        connection.warn(f"{queue.runtime} will be told with its next job: {error}")
    if host.store.any_active():
        connection.wake_controller()
    return host.queues.get(queue.runtime, queue.name) or queue


def _stored(host: Host, runtime: str) -> QueueInterface:
    return host.plugins.queue_plugin(host.plugins.runtime(runtime), "stored")


def _merged(old: Resources, changes: Mapping[str, object], key: str) -> dict[str, object]:
    try:
        named = {*Resources(dict.fromkeys(changes.keys() - {JOBS}, 0)), *changes}
    except InputError as error:
        raise InputError(error.message, field=f"{key}.{error.field}") from None
    kept = {name: amount for name, amount in old.quantities().items() if name not in named}
    return {**kept, **{name: amount for name, amount in changes.items() if amount is not None}}


def _as_reported(host: Host, queue: QueueInfo) -> QueueInfo:
    reason = (host.store.facts.unavailable_queues.get(queue.runtime) or {}).get(queue.name)
    return replace(queue, state="unavailable", reason=reason) if reason and queue.waiting else queue
