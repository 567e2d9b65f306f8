"""The reconciler and the admitters of one configuration, with their listeners."""

import threading
from collections.abc import Callable

from oarlock._contracts.job import JobInterface
from oarlock._contracts.plugin import ListenerType
from oarlock._contracts.queue import QueueInterface
from oarlock._contracts.runtime import RuntimeClient
from oarlock._host.admission.admitter import Admitter
from oarlock._host.attempt.reconciler import Reconciler
from oarlock._host.host import Host


class Reconcilers:
    """A listener starts with the first job that needs it, so an unused cluster is never called."""

    def __init__(
        self, host: Host, job_changed: Callable[[str], None], admit: Callable[[str], None]
    ) -> None:
        self.host = host
        self.reconciler = Reconciler(host, self._watch_jobs, admit)
        self._job_changed = job_changed
        self._admit = admit
        self._admitters: dict[str, Admitter] = {}
        self._watched: set[JobInterface] = set()
        self._listening: set[tuple[RuntimeClient, ListenerType]] = set()
        self._locks: dict[RuntimeClient, threading.Lock] = {}
        self._stop = threading.Event()

    def admitter(self, runtime: str) -> Admitter:
        if runtime not in self._admitters:
            self._admitters[runtime] = Admitter(self.host, runtime, self._watch_queues)
        return self._admitters[runtime]

    def with_dependents(self) -> list[str]:
        """The runtimes that have jobs which wait for others."""
        return [name for name, admitter in [*self._admitters.items()] if admitter.has_dependents]

    def close(self) -> None:
        self._stop.set()
        for admitter in [*self._admitters.values()]:
            admitter.close()
        self.host.close()

    def _watch_jobs(self, handler: JobInterface) -> None:
        if handler not in self._watched:
            for kind in ("job", "task"):
                handler.add_event_listener(kind, self._job_changed)
                self._listen(handler.runtime, kind)
            self._watched.add(handler)

    def _watch_queues(self, plugin: QueueInterface) -> None:
        runtime = plugin.runtime.context.name
        plugin.add_event_listener("queue", lambda _name: self._admit(runtime))
        self._listen(plugin.runtime, "queue")

    def _listen(self, runtime: RuntimeClient, kind: ListenerType) -> None:
        with self._locks.setdefault(runtime, threading.Lock()):
            if (runtime, kind) not in self._listening:
                runtime.start_listener(kind, self._stop)
                self._listening.add((runtime, kind))
