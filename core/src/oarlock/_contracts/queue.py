"""The contract for keeping queues, in the host or in a cluster's own scheduler."""

from abc import ABC, abstractmethod
from typing import ClassVar

from pydantic import BaseModel

from oarlock._contracts.plugin import ANY_RUNTIME, Listener, ListenerType, Plugin
from oarlock._contracts.runtime import RuntimeClient
from oarlock._model.job import FrameworkVersion
from oarlock._model.queue import QueueInfo, QueueState


class QueueInterface(Plugin, ABC):
    """Keeps a runtime's queues. Every method can be repeated.

    The built-in one keeps them in the store. A runtime's `queue_plugin` is told of each
    change afterwards, and the state that it reports also governs admission.
    """

    runtime_type: ClassVar[str] = ANY_RUNTIME
    framework_version: ClassVar[FrameworkVersion]

    def __init__(self, runtime: RuntimeClient, options: BaseModel | None = None) -> None:
        super().__init__(options)
        self.runtime = runtime

    @abstractmethod
    def create(self, queue: QueueInfo) -> None:
        """Create the queue, unless it exists.

        Called before `update`, when a queue is made or changed, and again by each new controller.
        """

    @abstractmethod
    def update(self, queue: QueueInfo) -> None:
        """Apply the queue's limits, and open or close it as its `state` says.

        Raises:
            OarlockError: The queue counts as unavailable, and its jobs wait for this reason.
        """

    @abstractmethod
    def delete(self, queue: QueueInfo) -> None:
        """Remove the queue, once it has no live job. One that is gone is no error."""

    @abstractmethod
    def get_state(self, queue: QueueInfo) -> QueueState:
        """The queue's state now, or `unavailable` if it does not exist.

        Asked in each admission pass. Jobs wait while it is unavailable, or closed by someone else.
        """

    def add_event_listener(self, listener_type: ListenerType, listener: Listener) -> None:
        """Have `listener` called with the name of a queue that changed."""
        self.runtime.register_listener(listener_type, listener)
