"""The queue verbs."""

import builtins
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from oarlock._client.connection import Connection
from oarlock._contracts.queue import QueueInterface
from oarlock._host.host import Host
from oarlock._host.queue_book import with_spec
from oarlock._host.queue_mirror import QueueMirror
from oarlock._model.errors import InputError, OarlockError
from oarlock._model.options import parse_options
from oarlock._model.queue import DEFAULT_QUEUE, JOBS, QueueInfo, QueueSpec, ceilings, check_name
from oarlock._model.resources import Resources


class Queues:
    """`Client.queues`. Every runtime has a `default`; `runtime` says which of those is meant."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def list(self) -> builtins.list[QueueInfo]:
        host = self._connection.tended_host()
        retired = host.queues.retired()
        return [_as_reported(host, queue) for queue in host.queues.all() if queue not in retired]

    def create(self, name: str, **settings: Any) -> QueueInfo:
        """`settings` are the keys of `[queues.NAME]`."""
        check_name(name, "name")
        spec = parse_options(QueueSpec, settings)
        host = self._connection.current_host()
        runtime = spec.runtime or host.config.default_runtime
        queue = with_spec(QueueInfo(name=name, runtime=runtime), spec)
        plugin = _stored(host, runtime)
        with host.store.transaction():
            for old in host.queues.retired():
                if old.name == name:
                    host.queues.remove(old.runtime, name)
            if any(old.name == name for old in host.queues.settings()):
                raise InputError(f"queue {name} exists already; see `oarlock queue update`")
            plugin.create(queue)
        return self._announce(host, queue)

    def update(self, name: str, *, runtime: str | None = None, **settings: Any) -> QueueInfo:
        """Change some settings. `max` and `min` merge; an amount of None removes that limit."""

        def change(queue: QueueInfo) -> QueueInfo:
            self._require_editable(queue)
            keys = {"weight": queue.weight, "preemption": queue.preemption, **settings}
            for key, old in (("max", ceilings(queue)), ("min", queue.min)):
                keys[key] = _merged(old, settings.get(key, {}), key)
            return with_spec(queue, parse_options(QueueSpec, keys))

        return self._change(name, runtime, change)

    def open(self, name: str, *, runtime: str | None = None) -> QueueInfo:
        def change(queue: QueueInfo) -> QueueInfo:
            if queue.reason:
                raise InputError(f"queue {name} was {queue.reason}; put it back there")
            return replace(queue, state="open")

        return self._change(name, runtime, change)

    def close(self, name: str, *, runtime: str | None = None) -> QueueInfo:
        """Refuse new jobs. Those already in it still run; it is `closing` until they are done."""
        return self._change(name, runtime, lambda queue: replace(queue, state="closed"))

    def delete(self, name: str) -> None:
        host = self._connection.current_host()
        if name == DEFAULT_QUEUE:
            raise InputError("a default queue cannot be deleted; close it instead")
        queue = host.queues.find(name, "")
        plugin = _stored(host, queue.runtime)
        with host.store.transaction():
            plugin.delete(queue)
            self._require_editable(queue)  # second, so that a queue in use says that first
        try:
            QueueMirror(host, queue.runtime).delete(queue)
        except OarlockError as error:
            host.queues.put(replace(queue, state="closed", reason="deleted"))
            self._connection.warn(f"its copy on {queue.runtime} will be removed later: {error}")

    def _change(
        self, name: str, runtime: str | None, change: Callable[[QueueInfo], QueueInfo]
    ) -> QueueInfo:
        host = self._connection.current_host()
        runtime = runtime or host.config.default_runtime
        host.config.check_runtime(runtime, "runtime")
        plugin = _stored(host, host.queues.find(name, runtime).runtime)
        with host.store.transaction():
            queue = change(host.queues.find(name, runtime))
            plugin.update(queue)
        return self._announce(host, queue)

    def _require_editable(self, queue: QueueInfo) -> None:
        if queue.source == "config":
            path = self._connection.host.config_path
            raise InputError(f"queue {queue.name} is defined in {path}; change it there")

    def _announce(self, host: Host, queue: QueueInfo) -> QueueInfo:
        try:
            QueueMirror(host, queue.runtime).send(queue)
        except OarlockError as error:
            self._connection.warn(f"{queue.runtime} will be told with its next job: {error}")
        if host.store.any_active():
            self._connection.wake_driver()
        return host.queues.get(queue.runtime, queue.name) or queue


def _stored(host: Host, runtime: str) -> QueueInterface:
    return host.queue_plugin(host.runtime(runtime), "stored")


def _merged(old: Resources, changes: Mapping[str, object], key: str) -> dict[str, object]:
    try:
        named = {*Resources(dict.fromkeys(changes.keys() - {JOBS}, 0)), *changes}
    except InputError as error:
        raise InputError(error.message, field=f"{key}.{error.field}") from None
    kept = {name: amount for name, amount in old.quantities().items() if name not in named}
    return {**kept, **{name: amount for name, amount in changes.items() if amount is not None}}


def _as_reported(host: Host, queue: QueueInfo) -> QueueInfo:
    reason = (host.store.get_meta(f"unavailable:{queue.runtime}") or {}).get(queue.name)
    return replace(queue, state="unavailable", reason=reason) if reason and queue.waiting else queue
