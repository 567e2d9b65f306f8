"""A runtime's informers: one for each kind, running while its listeners are wanted."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from oarlock import FrameworkVersion, ListenerType
from oarlock_kubernetes._informer import Informer

_Make: TypeAlias = Callable[[FrameworkVersion, Mapping[str, str], Callable[[str], None]], Informer]


class Watches:
    """`make` builds an informer from a kind, its labels and what to call on a change."""

    def __init__(self, make: _Make, notify: Callable[[ListenerType, str], None]) -> None:
        self._make = make
        self._notify = notify
        self._lock = threading.Lock()
        self._kinds: dict[FrameworkVersion, tuple[ListenerType, Mapping[str, str]]] = {}
        self._stops: dict[ListenerType, threading.Event] = {}
        self._running: dict[FrameworkVersion, tuple[Informer, threading.Event]] = {}

    def add(
        self, kind: FrameworkVersion, listener_type: ListenerType, labels: Mapping[str, str]
    ) -> None:
        with self._lock:
            if kind not in self._kinds:
                self._kinds[kind] = (listener_type, labels)
                self._start_wanted()

    def start(self, listener_type: ListenerType, stop: threading.Event) -> None:
        with self._lock:
            self._stops[listener_type] = stop
            self._start_wanted()

    def running(self, kind: FrameworkVersion) -> tuple[Informer, threading.Event] | None:
        found = self._running.get(kind)
        return found if found and not found[1].is_set() else None

    def _start_wanted(self) -> None:
        for kind, (listener_type, labels) in self._kinds.items():
            stop = self._stops.get(listener_type)
            if stop and not stop.is_set() and self.running(kind) is None:
                informer = self._make(kind, labels, partial(self._notify, listener_type))
                self._running[kind] = (informer, stop)
                informer.start(stop)
