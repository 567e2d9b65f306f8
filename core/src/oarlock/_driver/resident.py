"""The driver as a thread of a server, which stays when no job is live."""

import os
import threading
import time
from collections.abc import Callable

from oarlock._driver import process
from oarlock._driver.driver import Driver
from oarlock._host.home import Home
from oarlock._host.store import Store
from oarlock._model.errors import OarlockError
from oarlock._plugins.registry import Registry

_RIVAL_SECONDS = 1.0
_TAKEOVER_SECONDS = 30.0
_DRAIN_SECONDS = 5.0


class Resident:
    """Holds the server lock, at the sight of which a transient driver exits, and then its lock."""

    def __init__(self, home: Home, timed: Callable[[str, float], None] | None) -> None:
        self._home = home
        self._timed = timed
        self._locks: list[int] = []
        self._stop = threading.Event()

    def start(self, registry: Registry) -> None:
        home = self._home
        try:
            # A transient driver's look at the lock holds it for a moment.
            if not self._take(home.server_lock, _RIVAL_SECONDS):
                raise OarlockError(f"another server is running on {home.root}; stop it first")
            if not self._take(home.driver_lock, _TAKEOVER_SECONDS):
                raise OarlockError(f"the driver did not hand over; its id is in {home.driver_lock}")
            process.sign(self._locks[-1])
            self._store = Store(home.database, durable=False)
            self._driver = Driver(home, self._store, registry, resident=True, timed=self._timed)
        except BaseException:
            self._release()
            raise
        self._thread = threading.Thread(target=self._driver.run, args=(self._stop,), daemon=True)
        self._thread.start()
        # Or the first submission would find nobody listening, and start a surplus driver.
        while self._thread.is_alive() and not process.listening(home):
            time.sleep(0.002)

    def problem(self, stuck_after: float) -> str:
        return self._driver.stuck(stuck_after) if self._thread.is_alive() else "it has ended"

    def stop(self) -> None:
        self._stop.set()
        process.wake(self._home)
        self._thread.join(_DRAIN_SECONDS)
        if not self._driver.drain(_DRAIN_SECONDS):
            return  # a worker may yet act, so the locks go only with the process
        self._driver.close()
        needed = self._home.database.exists() and self._store.any_active()
        self._store.close()
        self._release()
        if needed:
            process.spawn(self._home)

    def _take(self, path: os.PathLike[str], seconds: float) -> bool:
        self._locks.append(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        deadline = time.monotonic() + seconds
        while not process.try_lock(self._locks[-1]):
            if time.monotonic() > deadline:
                return False
            process.wake(self._home)
            time.sleep(0.02)
        return True

    def _release(self) -> None:
        while self._locks:
            os.close(self._locks.pop())
