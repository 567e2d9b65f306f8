"""The controller's loop. It only says where to look; workers read the state afresh.

Each runtime and framework has its own workers, and so has each runtime's admission. A slow
cluster or a hung plugin therefore stalls only its own jobs.
"""

import contextlib
import copy
import importlib
import logging
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from oarlock._controller import locks, log_file
from oarlock._controller.moving import restart_in
from oarlock._controller.observers import Observers
from oarlock._controller.reconcilers import Reconcilers
from oarlock._controller.workqueue import WorkQueue
from oarlock._host import installations
from oarlock._host.attempt.removal import remove_expired
from oarlock._host.home import Home
from oarlock._host.opening import config_path, open_host
from oarlock._host.store.events import SUBMITTED
from oarlock._host.store.store import Store
from oarlock._model.errors import UnavailableError, describe
from oarlock._model.job import Event, JobStatus
from oarlock._supervisor.standalone.files import open_fifo

if TYPE_CHECKING:
    from oarlock._plugins.registry import Registry

_log = logging.getLogger(__name__)
_FINAL = {status.value for status in JobStatus if status.final}
_TICK_SECONDS = 1.0
_JOB_WORKERS = 4
_HUNG_SECONDS = 60.0
_LINGER_SECONDS = 10.0
_REQUEST_SECONDS = 7 * 86400.0
# A remote client cannot hold a job that it follows, so it gets this long to read the verdict.
_REMOTE_GRACE_SECONDS = 60.0


class Controller:
    """A `resident` one is a server's: it shares its process, and stays when no job is live."""

    def __init__(
        self,
        home: Home,
        store: Store,
        registry: "Registry | None" = None,
        *,
        resident: bool = False,
        timed: Callable[[str, float], None] | None = None,
    ) -> None:
        self._home = home
        self._store = store
        self._resident = resident
        self._timed = timed
        self._lock = threading.Lock()
        self._queues: dict[tuple[str, str], WorkQueue] = {}
        self._queue_of: dict[str, WorkQueue] = {}
        self._config_stamp = self._stamp()
        self._reconcilers = self._open(registry)
        self._cursor = 0
        self._resync_at = 0.0
        self._ticked_at = time.monotonic()
        self._draining = False

    def run(self, stop: threading.Event | None = None) -> bool:
        """Returns when no job needs a controller, the home has been removed, or `stop` is set.

        True if it stopped because a server is taking over.
        """
        fifo = open_fifo(str(self._home.controller_fifo))
        poll = select.poll()
        poll.register(fifo, select.POLLIN)
        started, idle_since = False, None
        try:
            while self._home.database.exists() and not (stop and stop.is_set()):
                if not self._resident and self._home.served():
                    return True
                pause = _TICK_SECONDS
                try:
                    self._tick(first=not started)
                    started, self._ticked_at = True, time.monotonic()
                    if self._resident or self._store.any_active():
                        idle_since = None
                    else:
                        idle_since = idle_since or time.monotonic()
                        if not self._finishing(idle_for := time.monotonic() - idle_since):
                            self._store.facts.observing.forget()
                            break
                        pause = min(0.01 + idle_for / 10, _TICK_SECONDS)
                except Exception as error:
                    # Nothing revives a resident controller; `stuck` tells if this goes on.
                    if not (self._resident or isinstance(error, UnavailableError)):
                        raise
                    _log.warning("%s", describe(error))
                if poll.poll(pause * 1000):
                    os.read(fifo, 1 << 16)
        finally:
            os.close(fifo)
        return False

    def stuck(self, seconds: float) -> str:
        """What has made no progress for that long, if anything."""
        if time.monotonic() - self._ticked_at > seconds + _TICK_SECONDS:
            return "its loop is stuck"
        for (kind, _), queue in [*self._queues.items()]:
            if kind.startswith(("jobs", "admission")) and queue.slower_than(seconds):
                return f"a pass over {kind.partition('/')[0]} is stuck"
        return ""

    def drain(self, seconds: float) -> bool:
        """Begin no more work. False if some that had begun outlasts `seconds`."""
        with self._lock:
            self._draining = True
            queues = [*self._queues.values()]
        for queue in queues:
            queue.close()
        deadline = time.monotonic() + seconds
        while any(queue.working() for queue in queues):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def close(self) -> None:
        self.drain(0)
        self._reconcilers.close()

    def _tick(self, *, first: bool) -> None:
        reloaded = self._reload(more_plugins=self._adopt_new_plugins())
        previous = self._cursor
        if first or reloaded:
            self._cursor = self._store.events.last_id()
            self._resync(queued=True)
        # Clients store an event with each request, so none is missed even if its wake-up was.
        runtimes = set[str]()
        for event in self._store.events.read(after=self._cursor, of_removed=True):
            self._cursor = event.id
            if _from_client(event):
                if event.job and (event.message != SUBMITTED or self._store.needs_look(event.job)):
                    self._enqueue_job(event.job)
                runtimes.add(event.runtime)
            if event.type in _FINAL:
                runtimes.update(self._reconcilers.with_dependents())
        for runtime in runtimes:
            self._enqueue_admission(runtime)
        if time.monotonic() >= self._resync_at:
            self._resync(queued=False)
        if self._cursor != previous or reloaded:
            for name in self._observers.names:
                self._queue("observer", name, self._deliver, 1).add(name)

    def _resync(self, *, queued: bool) -> None:
        jobs = self._store.active_ids(queued=queued)
        # The period grows with the work, so an idle controller stays idle however many jobs it has.
        self._resync_at = time.monotonic() + min(2 + 0.25 * len(jobs), 120)
        for job_id in jobs:
            self._enqueue_job(job_id)
        for runtime in self._store.active_runtimes():
            self._enqueue_admission(runtime)
        for (kind, _), queue in [*self._queues.items()]:
            for job_id in queue.slower_than(_HUNG_SECONDS) if kind.startswith("jobs") else ():
                problem = "its framework or runtime plugin has not answered for over a minute"
                self._reconcilers.reconciler.report(job_id, problem)
        self._queue("expiry", "", lambda _: self._expire(), 1).add("")
        if not self._resident:
            log_file.rotate_if_printed_full()

    # Work

    def _queue(
        self, kind: str, name: str, handle: Callable[[str], float | None], workers: int
    ) -> WorkQueue:
        with self._lock:
            if (kind, name) not in self._queues:
                self._queues[kind, name] = WorkQueue(handle, workers)
                if self._draining:
                    self._queues[kind, name].close()
            return self._queues[kind, name]

    def _enqueue_job(self, job_id: str) -> None:
        queue = self._queue_of.get(job_id)
        if queue is None:
            job = self._store.get(job_id)
            if job is None or not job.active:
                return
            queue = self._queue(
                f"jobs/{job.runtime}", job.spec.framework, self._reconcile, _JOB_WORKERS
            )
            self._queue_of[job_id] = queue
        queue.add(job_id)

    def _notified(self, job_id: str) -> None:
        if queue := self._queue_of.get(job_id):
            queue.add(job_id)

    def _enqueue_admission(self, runtime: str) -> None:
        self._queue("admission", runtime, self._run_admission, 1).add(runtime)

    def _reconcile(self, job_id: str) -> float | None:
        with self._timing("job"):
            pause = self._reconcilers.reconciler.reconcile(job_id)
        if not self._store.is_active(job_id):
            self._queue_of.pop(job_id, None)
            locks.wake(self._home)
        return pause

    def _run_admission(self, runtime: str) -> float | None:
        with self._timing("admission"):
            changed, pause = self._reconcilers.admitter(runtime).admit()
        for job_id in changed:
            self._enqueue_job(job_id)
        if pause == 0:  # it may have ended jobs that others depend on
            locks.wake(self._home)
        return pause

    @contextlib.contextmanager
    def _timing(self, kind: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            if self._timed:
                self._timed(kind, time.monotonic() - began)

    def _expire(self) -> None:
        host = self._reconcilers.host
        if self._resident:
            self._store.facts.forget_keyed(host.clock() - _REQUEST_SECONDS)
            host = copy.copy(host)
            host.clock = lambda: time.time() - _REMOTE_GRACE_SECONDS
        remove_expired(host)
        self._store.events.forget_removed(self._observers.names)

    def _deliver(self, name: str) -> float | None:
        return self._observers.deliver(name)

    def _finishing(self, idle_for: float) -> bool:
        """With no job left: observers may have all events, and other work gets a moment."""
        for name in self._observers.behind():
            queue = self._queue("observer", name, self._deliver, 1)
            queue.add(name)
            if not queue.slower_than(_HUNG_SECONDS):
                return True
        busy = any(queue.busy() for queue in [*self._queues.values()])
        return (busy or self._store.events.last_id() > self._cursor) and idle_for < _LINGER_SECONDS

    # Configuration and plugins

    def _open(self, registry: "Registry | None") -> Reconcilers:
        host, error = open_host(self._home, self._store, registry=registry)
        if richer := installations.with_more_plugins(host):
            own = installations.own_installation(host)
            needed = {plugin for one in (own, *richer) for plugin in one["plugins"]}
            for one in richer:
                if not self._resident and needed.issubset(one["plugins"]):
                    restart_in(self._home, one, once=True)
                installations.borrow(one)
            importlib.invalidate_caches()
            host, error = open_host(self._home, self._store)
        if error:
            _log.warning("keeping the last good configuration: %s", error)
        self._observers = Observers(host)
        _log.debug("controller %d runs %s", os.getpid(), host.config_path)
        return Reconcilers(host, self._notified, self._enqueue_admission)

    def _stamp(self) -> object:
        path = config_path(self._home, self._store)
        with contextlib.suppress(OSError):
            status = path.stat()
            return path, status.st_mtime_ns, status.st_size, status.st_ino
        return path

    def _reload(self, *, more_plugins: bool) -> bool:
        stamp = self._stamp()
        if stamp == self._config_stamp and not more_plugins:
            return False
        importlib.invalidate_caches()
        old, self._reconcilers = self._reconcilers, self._open(None)
        self._config_stamp = stamp
        old.close()
        return True

    def _adopt_new_plugins(self) -> bool:
        """Restart in the last submitter's installation, if that has plugins that this lacks.

        True if it has, and this controller stays.
        """
        if not self._store.facts.new_installation.get():
            return False
        with self._store.transaction():
            request = self._store.facts.new_installation.get()
            self._store.facts.new_installation.set(None)
        own = installations.own_installation(self._reconcilers.host)["plugins"]
        if not request or set(request["plugins"]) <= set(own):
            return False
        if "sites" not in request:
            installations.remember_older(self._store, request)
        if not (self._resident or installations.is_older(request)):
            restart_in(self._home, request, once=False)
        return True


def _from_client(event: Event) -> bool:
    """Whether a client caused it. A server's own have no actor, so their type or message tells."""
    asked = event.type.endswith("-requested") or event.message == SUBMITTED
    return bool(event.actor) or asked or event.job is None
