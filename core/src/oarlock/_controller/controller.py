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
from oarlock._controller.moving import move_to
from oarlock._controller.observers import Observers
from oarlock._controller.reconcilers import Reconcilers
from oarlock._controller.workqueue import WorkQueue
from oarlock._host import installations
from oarlock._host.attempt.removal import remove_expired
from oarlock._host.home import Home
from oarlock._host.opening import config_path, open_host
from oarlock._host.store.store import Store
from oarlock._model.errors import UnavailableError, describe
from oarlock._model.job import Event
from oarlock._supervisor.standalone.files import open_fifo

if TYPE_CHECKING:
    from oarlock._plugins.registry import Registry

_log = logging.getLogger(__name__)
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
        self._lanes: dict[tuple[str, str], WorkQueue] = {}
        self._lane_of: dict[str, WorkQueue] = {}
        self._config_stamp = self._stamp()
        self._reconcilers = self._open(registry)
        self._cursor = 0
        self._resync_at = 0.0
        self._ticked_at = time.monotonic()
        self._draining = False

    def run(self, stop: threading.Event | None = None) -> bool:
        """Returns when no job needs a controller, the home has been removed, or `stop` is set.

        True if it was for a server, which wants to take over.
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
        for (kind, _), lane in [*self._lanes.items()]:
            if kind.startswith(("jobs", "admission")) and lane.slower_than(seconds):
                return f"a pass over {kind.partition('/')[0]} is stuck"
        return ""

    def drain(self, seconds: float) -> bool:
        """Begin no more work. False if some that had begun outlasts `seconds`."""
        with self._lock:
            self._draining = True
            lanes = [*self._lanes.values()]
        for lane in lanes:
            lane.close()
        deadline = time.monotonic() + seconds
        while any(lane.working() for lane in lanes):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def close(self) -> None:
        self.drain(0)
        self._reconcilers.close()

    def _tick(self, *, first: bool) -> None:
        reloaded = self._reload(more_plugins=self._hand_over())
        previous = self._cursor
        if first or reloaded:
            self._cursor = self._store.events.last_id()
            self._resync(queued=True)
        # Clients leave an event with each request, so none is missed even if its wake-up was.
        for event in self._store.events.read(after=self._cursor, of_removed=True):
            self._cursor = event.id
            if _from_client(event):
                if event.job:
                    self._look_at(event.job)
                self._admit(event.runtime)
        if time.monotonic() >= self._resync_at:
            self._resync(queued=False)
        if self._cursor != previous or reloaded:
            for name in self._observers.names:
                self._lane("observer", name, self._deliver, 1).add(name)

    def _resync(self, *, queued: bool) -> None:
        jobs = self._store.active_ids(queued=queued)
        # The period grows with the work, so an idle controller stays idle however many jobs it has.
        self._resync_at = time.monotonic() + min(2 + 0.25 * len(jobs), 120)
        for job_id in jobs:
            self._look_at(job_id)
        for runtime in self._store.active_runtimes():
            self._admit(runtime)
        for (kind, _), lane in [*self._lanes.items()]:
            for job_id in lane.slower_than(_HUNG_SECONDS) if kind.startswith("jobs") else ():
                problem = "its framework or runtime plugin has not answered for over a minute"
                self._reconcilers.reconciler.report(job_id, problem)
        self._lane("expiry", "", lambda _: self._expire(), 1).add("")
        if not self._resident:
            log_file.rotate_if_printed_full()

    # Work

    def _lane(
        self, kind: str, name: str, handle: Callable[[str], float | None], workers: int
    ) -> WorkQueue:
        with self._lock:
            if (kind, name) not in self._lanes:
                self._lanes[kind, name] = WorkQueue(handle, workers)
                if self._draining:
                    self._lanes[kind, name].close()
            return self._lanes[kind, name]

    def _look_at(self, job_id: str) -> None:
        lane = self._lane_of.get(job_id)
        if lane is None:
            job = self._store.get(job_id)
            if job is None or not job.active:
                return
            lane = self._lane(
                f"jobs/{job.runtime}", job.spec.framework, self._reconcile, _JOB_WORKERS
            )
            self._lane_of[job_id] = lane
        lane.add(job_id)

    def _notified(self, job_id: str) -> None:
        if lane := self._lane_of.get(job_id):
            lane.add(job_id)

    def _admit(self, runtime: str) -> None:
        self._lane("admission", runtime, self._run_admission, 1).add(runtime)

    def _reconcile(self, job_id: str) -> float | None:
        with self._timing("job"):
            pause = self._reconcilers.reconciler.reconcile(job_id)
        if not self._store.is_active(job_id):
            self._lane_of.pop(job_id, None)
            locks.wake(self._home)
        return pause

    def _run_admission(self, runtime: str) -> float | None:
        with self._timing("admission"):
            changed, pause = self._reconcilers.admitter(runtime).admit()
        for job_id in changed:
            self._look_at(job_id)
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
        self._store.events.forget_removed(host.registry.observers)

    def _deliver(self, name: str) -> float | None:
        return self._observers.deliver(name)

    def _finishing(self, idle_for: float) -> bool:
        """With no job left: observers may have all events, and other work gets a moment."""
        for name in self._observers.behind():
            lane = self._lanes.get(("observer", name))
            if not (lane and lane.slower_than(_HUNG_SECONDS)):
                return True
        busy = any(lane.busy() for lane in [*self._lanes.values()])
        return (busy or self._store.events.last_id() > self._cursor) and idle_for < _LINGER_SECONDS

    # Configuration and plugins

    def _open(self, registry: "Registry | None") -> Reconcilers:
        host, error = open_host(self._home, self._store, registry=registry)
        if richer := installations.with_more_plugins(host):
            own = installations.own_installation(host)
            needed = {plugin for one in (own, *richer) for plugin in one["plugins"]}
            for one in richer:
                if not self._resident and needed.issubset(one["plugins"]):
                    move_to(self._home, one, once=True)
                installations.borrow(one)
            importlib.invalidate_caches()
            host, error = open_host(self._home, self._store)
        if error:
            _log.warning("keeping the last good configuration: %s", error)
        self._observers = Observers(host)
        _log.debug("controller %d runs %s", os.getpid(), host.config_path)
        return Reconcilers(host, self._notified, self._admit)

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

    def _hand_over(self) -> bool:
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
            move_to(self._home, request, once=False)
        return True


def _from_client(event: Event) -> bool:
    """A server's own client has no user's name."""
    asked = event.type.endswith("-requested") or event.message == "submitted"
    return bool(event.actor) or asked or event.job is None
