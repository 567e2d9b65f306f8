"""The conformance suite for `QueueInterface`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

import pytest

from oarlock._contracts.queue import QueueInterface
from oarlock._contracts.runtime import RuntimeClient
from oarlock._model.queue import QueueInfo, QueueState
from oarlock._model.resources import Resources
from oarlock.testing._suite import Conformance, eventually, must_not_raise, require


class QueueConformance(Conformance):
    """Tests for a `QueueInterface`, on the in-memory runtime unless you override `connect`."""

    def settle(self, queue: QueueInfo) -> None:
        """Called after each update. Override it to play a controller that is not running."""

    @pytest.fixture
    def make(self, connect: Callable[[], RuntimeClient]) -> Callable[[], QueueInterface]:
        """A fixture: a function that makes a new instance of the plugin."""
        return lambda: self.plugin(connect(), self.parsed_options())

    @pytest.fixture
    def queues(self, make: Callable[[], QueueInterface]) -> QueueInterface:
        """A fixture: an instance of the plugin."""
        return make()

    @pytest.fixture
    def queue(self, queues: QueueInterface) -> Iterator[QueueInfo]:
        """A fixture: the description of a queue, which is deleted after the test."""
        queue = QueueInfo(
            name="conformance", runtime=queues.runtime.context.name, max=Resources(gpu=4)
        )
        yield queue
        with contextlib.suppress(Exception):  # the test has said why
            queues.delete(queue)

    def _set(self, queues: QueueInterface, queue: QueueInfo, state: QueueState) -> None:
        with must_not_raise("update is repeated by each new controller; accept an unchanged queue"):
            for _ in range(2):
                queues.update(replace(queue, state=state))
        self.settle(replace(queue, state=state))

    def _until(self, queues: QueueInterface, queue: QueueInfo, state: QueueState, fix: str) -> None:
        eventually(lambda: queues.get_state(queue) == state, self.patience, fix)

    def test_create_can_be_repeated_by_a_new_controller(
        self, make: Callable[[], QueueInterface], queue: QueueInfo
    ) -> None:
        make().create(queue)
        self._until(
            make(),
            queue,
            "open",
            "a new controller must find the queue open; keep it in the runtime, not in memory",
        )
        self._set(make(), queue, "closed")
        with must_not_raise(
            "create is repeated by each new controller; accept a queue that exists"
        ):
            make().create(queue)
        require(make().get_state(queue) != "open", "create must leave a queue that exists as it is")

    def test_a_change_is_seen_without_an_event(
        self, make: Callable[[], QueueInterface], queues: QueueInterface, queue: QueueInfo
    ) -> None:
        queues.create(queue)
        self._until(queues, queue, "open", "a new queue must be open")
        for state in ("closed", "open"):
            self._set(make(), queue, state)
            fix = f"it is not {state}; set queue.state in update, and read it afresh in get_state"
            self._until(queues, queue, state, fix)

    def test_deleting_what_is_gone(self, queues: QueueInterface, queue: QueueInfo) -> None:
        fix = "get_state must return 'unavailable' for a queue that does not exist"
        with must_not_raise(fix):
            require(queues.get_state(queue) == "unavailable", fix)
        queues.create(queue)
        with must_not_raise("deleting what is gone must be no error"):
            for _ in range(2):
                queues.delete(queue)
        self._until(queues, queue, "unavailable", "delete must remove the queue")

    def test_listeners_hear_of_a_change(
        self, queues: QueueInterface, queue: QueueInfo, stop: threading.Event
    ) -> None:
        heard: list[str] = []
        queues.add_event_listener("queue", heard.append)
        queues.runtime.start_listener("queue", stop)
        queues.create(queue)
        queues.get_state(queue)
        heard.clear()
        self._set(queues, queue, "closed")
        fix = "a change must reach listeners: call self.runtime.notify('queue', queue.name)"
        eventually(lambda: queue.name in heard, self.patience, fix)
