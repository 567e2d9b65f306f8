"""Keeps a runtime's queue plugin in step with the stored queues."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from oarlock._contracts.queue import QueueInterface
from oarlock._host.host import Host
from oarlock._host.store.record import Binding
from oarlock._model.errors import UnavailableError, describe
from oarlock._model.queue import QueueInfo


class QueueMirror:
    def __init__(
        self, host: Host, runtime: str, watch: Callable[[QueueInterface], None] | None = None
    ) -> None:
        self._host = host
        self._runtime = runtime
        self._watch = watch
        self._sent: dict[str, QueueInfo] = {}
        self._binding: Binding | None = None

    def aim(self, binding: Binding) -> None:
        """Reach the cluster that a job was submitted to; this process's context may differ."""
        if binding.pinned != (self._binding and self._binding.pinned):
            self._binding = binding
            self._sent.clear()
            vars(self).pop("_plugin", None)

    @cached_property
    def _plugin(self) -> QueueInterface | None:
        plugin = self._host.plugins.queue_mirror(self._runtime, self._binding)
        if plugin and self._watch:
            self._watch(plugin)
        return plugin

    def send(self, queue: QueueInfo) -> QueueInfo:
        """Returns it as it was sent: `closing`, if it is closed and still has jobs."""
        if self._plugin:
            if queue.state != "open" and (now := self._host.queues.get(queue.runtime, queue.name)):
                queue = replace(queue, state=now.state)
            if self._sent.get(queue.name) != queue:
                self._plugin.create(queue)
                self._plugin.update(queue)
                self._sent[queue.name] = queue
        return queue

    def delete(self, queue: QueueInfo) -> None:
        if self._plugin:
            self._plugin.delete(queue)

    def sync(self, queues: Sequence[QueueInfo]) -> Sequence[QueueInfo]:
        """Send what has changed. Returns the queues with the states that the plugin reports."""
        plugin = self._plugin
        if plugin is None:
            return queues
        seen, obstacles, outage = [], {}, ""
        for queue in queues:
            try:
                obstacle = outage or self._obstacle(plugin, queue)
            except UnavailableError as error:
                obstacle = outage = str(error)
            except Exception as error:  # one queue that is refused holds up no other
                obstacle = describe(error)
            if obstacle:
                obstacles[queue.name] = obstacle
            seen.append(replace(queue, state="unavailable", reason=obstacle) if obstacle else queue)
        self._host.store.facts.unavailable_queues.set(obstacles, self._runtime)
        return seen

    def _obstacle(self, plugin: QueueInterface, queue: QueueInfo) -> str:
        queue = self.send(queue)
        state = plugin.get_state(queue)
        if state == "unavailable":
            del self._sent[queue.name]  # it was removed behind our back; make it again
        blocked = state == "unavailable" or (state != "open" and queue.state != "closed")
        return f"{plugin.name} reports it {state}" if blocked else ""

    def tidy(self) -> None:
        """The runtime has no jobs left: its closing queues have drained."""
        for queue in [queue for queue in self._sent.values() if queue.state == "closing"]:
            if now := self._host.queues.get(queue.runtime, queue.name):
                self.send(now)
        for queue in self._host.queues.retired(self._runtime):
            self.delete(queue)
            self._host.queues.remove(queue.runtime, queue.name)
