"""The built-in queues, which live in the host's store."""

from oarlock._contracts.queue import QueueInterface
from oarlock._model.errors import NotFoundError, OarlockError
from oarlock._model.job import FrameworkVersion
from oarlock._model.queue import QueueInfo, QueueState
from oarlock._model.resources import Resources
from oarlock._plugins.hookspecs import hookimpl


class StoredQueue(QueueInterface):
    name = "stored"
    framework_version = FrameworkVersion("Queue")

    def create(self, queue: QueueInfo) -> None:
        if self._stored(queue) is None:
            self._put(queue)

    def update(self, queue: QueueInfo) -> None:
        stored = self._stored(queue)
        if stored is None:
            raise NotFoundError(f"no queue is named {queue.name!r}")
        for name, most in queue.max.milli.items():
            used = stored.used.milli.get(name, 0)
            if used > most != stored.max.milli.get(name):
                raise OarlockError(
                    f"queue {queue.name} is using {Resources.from_milli({name: used})}, more than "
                    "the new max; wait for its jobs, or suspend some first"
                )
        self._put(queue)

    def delete(self, queue: QueueInfo) -> None:
        stored = self._stored(queue)
        if stored is None:
            return
        if stored.running or stored.waiting:
            raise OarlockError(
                f"queue {queue.name} is in use: {stored.running} running, {stored.waiting} waiting"
                f" or suspended. `oarlock queue close {queue.name}` lets it drain"
            )
        self.runtime.context.queues.remove(queue.runtime, queue.name)
        self.runtime.notify("queue", queue.name)

    def get_state(self, queue: QueueInfo) -> QueueState:
        stored = self._stored(queue)
        return stored.state if stored else "unavailable"

    def _stored(self, queue: QueueInfo) -> QueueInfo | None:
        return self.runtime.context.queues.get(queue.runtime, queue.name)

    def _put(self, queue: QueueInfo) -> None:
        self.runtime.context.queues.put(queue)
        self.runtime.notify("queue", queue.name)


@hookimpl
def oarlock_queues() -> list[type[QueueInterface]]:
    return [StoredQueue]
