"""A client's hold on its home: the store, the current configuration and a running driver."""

import contextlib
import os
import pwd
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from oarlock._driver import ceilings, process
from oarlock._files.documents import Source
from oarlock._host.config import parse_config
from oarlock._host.home import Home
from oarlock._host.host import Host
from oarlock._host.opening import open_host
from oarlock._host.removal import remove_expired
from oarlock._host.store import Store
from oarlock._model.errors import InputError, OarlockError
from oarlock._plugins.registry import Registry

_RESPAWN_SECONDS = 2.0
_MOST_RESPAWNS = 30


class Connection:
    """Opens on first use, and again after `close`."""

    def __init__(self, home: Home, config: str | Path | None, warn: Callable[[str], None]) -> None:
        self.home = home
        self.config = config or os.environ.get("OARLOCK_CONFIG")
        self.warn = warn
        self.user: str | None = None
        self.may_fork = False
        self.registry: Registry | None = None
        self.clock: Callable[[], float] = time.time
        self.config_error: InputError | None = None
        self._lock = threading.RLock()
        self._store: Store | None = None
        self._host: Host | None = None
        self._spawned_at = -_RESPAWN_SECONDS
        self._respawns = 0

    @property
    def host(self) -> Host:
        """For looking at and ending jobs, which must work even under a broken configuration."""
        with self._lock:
            if self._host:
                return self._host
            host = self.reopen()
            if self.config_error:
                if not host.store.page(limit=1):
                    self._host = None
                    raise self.config_error
                self.warn(f"using the last good configuration, because of {self.config_error}")
            return host

    def current_host(self) -> Host:
        """For new work, which needs the configuration as it is now."""
        with self._lock:
            host = self.reopen()
            if self.config_error:
                raise self.config_error
            return host

    def reopen(self) -> Host:
        with self._lock:
            if self._store is None:
                self.home.create()
                self._store = Store(self.home.database)
            host, self.config_error = open_host(
                self.home,
                self._store,
                self.config,
                actor=_user() if self.user is None else self.user,
                registry=self.registry,
                clock=self.clock,
            )
            # Kept if it can be, with its loaded plugins and detected capacity.
            if self._host is None or self._host.config != host.config:
                if self._host:
                    self._host.close()
                self._host = host
            return self._host

    def tended_host(self) -> Host:
        """The host, after doing what a home without a driver has left undone."""
        host = self.host
        remove_expired(host)
        self.keep_driver()
        return host

    def disabled_plugins(self) -> Collection[str]:
        """For help and completion, which must not create a home or fail with one."""
        with contextlib.suppress(OarlockError):
            if self.config:
                return parse_config(Source.read(self.config)).plugins.disabled
            if self.home.database.exists() or self.home.default_config.exists():
                return self.host.config.plugins.disabled
        return ()

    def close(self) -> None:
        with self._lock:
            if self._host:
                self._host.close()
            if self._store:
                self._store.close()
            self._host = self._store = None

    def wake_driver(self, *, after_submit: bool = False) -> None:
        if process.wake(self.home):
            return
        self._spawned_at = time.monotonic()
        if after_submit and self.may_fork and threading.active_count() == 1:
            registry = self.host.registry
            self.close()
            process.fork(self.home, registry)
        else:
            process.spawn(self.home)

    def seize_driver(self) -> int | None:
        """Its lock, if it could not give a job this process's limits, and so has been ended."""
        # A driver that a replica starts would end with that replica.
        if "OARLOCK_JOB_ID" in os.environ:
            return None
        # Earlier jobs must not lose what they were promised.
        if not ceilings.above_the_drivers(self.home, in_all=self.host.store.any_active()):
            return None
        self._spawned_at = time.monotonic()
        return process.seize(self.home)

    def pause(self, seconds: float) -> None:
        """Give the driver time to act."""
        self.keep_driver()
        time.sleep(seconds)

    def keep_driver(self) -> None:
        """Start a driver if jobs need one and it has died. Cheap enough for a polling loop."""
        if process.listening(self.home) or not self.host.store.any_active():
            self._respawns = 0
        elif time.monotonic() - self._spawned_at > _RESPAWN_SECONDS:
            self._respawns += 1
            if self._respawns > _MOST_RESPAWNS:
                self._respawns = 0
                raise OarlockError(f"the driver does not start; see {self.home.driver_log}")
            self.wake_driver()


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid-{os.getuid()}"
