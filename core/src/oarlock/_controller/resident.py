"""The controller as a thread of a server, which stays when no job is live."""

import os
import threading
import time
from collections.abc import Callable

from oarlock._controller import locks, process
from oarlock._controller.controller import Controller
from oarlock._host.home import Home
from oarlock._host.store.store import Store
from oarlock._model.errors import OarlockError
from oarlock._plugins.registry import Registry

_RIVAL_SECONDS = 1.0
_TAKEOVER_SECONDS = 30.0
_DRAIN_SECONDS = 5.0


class Resident:
    """Takes the server's lock, which makes a detached controller exit, and then that one's lock."""

    def __init__(self, home: Home, timed: Callable[[str, float], None] | None) -> None:
        self._home = home
        self._timed = timed
        self._locks: list[int] = []
        self._stop = threading.Event()

    def start(self, registry: Registry) -> None:
        home = self._home
        try:
            # A detached controller's look at the lock holds it for a moment.
            if not self._take(home.server_lock, _RIVAL_SECONDS):
                raise OarlockError(f"another server is running on {home.root}; stop it first")
            if not self._take(home.controller_lock, _TAKEOVER_SECONDS):
                raise OarlockError(
                    f"the controller did not hand over; its id is in {home.controller_lock}"
                )
            locks.write_pid(self._locks[-1])
            self._store = Store(home.database, durable=False)
            self._controller = Controller(
                home, self._store, registry, resident=True, timed=self._timed
            )
        except BaseException:
            self._release()
            raise
        self._thread = threading.Thread(
            target=self._controller.run, args=(self._stop,), daemon=True
        )
        self._thread.start()
        # Or the first submission would find nobody listening, and start a surplus controller.
        while self._thread.is_alive() and not locks.listening(home):
            time.sleep(0.002)

    def problem(self, stuck_after: float) -> str:
        return self._controller.stuck(stuck_after) if self._thread.is_alive() else "it has ended"

    def stop(self) -> None:
        self._stop.set()
        locks.wake(self._home)
        self._thread.join(_DRAIN_SECONDS)
        if not self._controller.drain(_DRAIN_SECONDS):
            return  # a worker may yet act, so the locks go only with the process
        self._controller.close()
        needed = self._home.database.exists() and self._store.any_active()
        self._store.close()
        self._release()
        if needed:
            process.spawn(self._home)

    def _take(self, path: os.PathLike[str], seconds: float) -> bool:
        self._locks.append(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        deadline = time.monotonic() + seconds
        while not locks.try_lock(self._locks[-1]):
            if time.monotonic() > deadline:
                return False
            locks.wake(self._home)
            time.sleep(0.02)
        return True

    def _release(self) -> None:
        while self._locks:
            os.close(self._locks.pop())
