"""Keeps a runtime's queue plugin in step with the stored queues."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from oarlock._contracts.queue import QueueInterface
from oarlock._host.host import Host
from oarlock._model.queue import QueueInfo


class QueueMirror:
    def __init__(
        self, host: Host, runtime: str, watch: Callable[[QueueInterface], None] | None = None
    ) -> None:
        self._host = host
        self._runtime = runtime
        self._watch = watch
        self._sent: dict[str, QueueInfo] = {}

    @cached_property
    def _plugin(self) -> QueueInterface | None:
        plugin = self._host.queue_mirror(self._runtime)
        if plugin and self._watch:
            self._watch(plugin)
        return plugin

    def send(self, queue: QueueInfo) -> None:
        if self._plugin and self._sent.get(queue.name) != queue:
            self._plugin.create(queue)
            self._plugin.update(queue)
            self._sent[queue.name] = queue

    def delete(self, queue: QueueInfo) -> None:
        if self._plugin:
            self._plugin.delete(queue)

    def sync(self, queues: Sequence[QueueInfo]) -> Sequence[QueueInfo]:
        """Send what has changed. Returns the queues with the states that the plugin reports."""
        plugin = self._plugin
        if plugin is None:
            return queues
        seen, obstacles = [], {}
        for queue in queues:
            self.send(queue)
            state = plugin.get_state(queue)
            if state == "unavailable":
                del self._sent[queue.name]  # it was removed behind our back; make it again
            if state == "unavailable" or (state != "open" and queue.state == "open"):
                obstacles[queue.name] = f"{plugin.name} reports it {state}"
                queue = replace(queue, state="unavailable", reason=obstacles[queue.name])
            seen.append(queue)
        self._host.store.set_meta(f"unavailable:{self._runtime}", obstacles)
        return seen

    def remove_retired(self) -> None:
        for queue in self._host.queues.retired(self._runtime):
            self.delete(queue)
            self._host.queues.remove(queue.runtime, queue.name)
