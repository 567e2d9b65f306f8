"""A client's hold on its home: the store, the current configuration and a running controller."""

from __future__ import annotations

import contextlib
import logging
import os
import pwd
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock._controller import locks
from oarlock._files.documents import Source
from oarlock._host.attempt.removal import remove_expired
from oarlock._host.home import Home
from oarlock._host.host import Host, observed_host
from oarlock._host.opening import open_host
from oarlock._host.store.store import Store
from oarlock._model.errors import InputError, OarlockError

if TYPE_CHECKING:
    from oarlock._plugins.registry import Registry

_RESPAWN_SECONDS = 2.0
_MAX_RESPAWNS = 30
_log = logging.getLogger(__name__)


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
        self._expire_at = 0.0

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
            if (
                self._host is None
                or self._host.config_text != host.config_text
                or self._host.config_path != host.config_path
            ):
                if self._host:
                    self._host.close()
                self._host = host
            return self._host

    def tended_host(self) -> Host:
        """The host, after doing what a home without a controller has left undone."""
        if (lent := observed_host.get()) and lent.home.root == self.home.root:
            return lent  # its controller may be a simulation, and expires jobs by its own rules
        host = self.host
        if time.monotonic() >= self._expire_at:
            remove_expired(host)
            # Those that are kept for others may be many, and would be looked at in every call.
            self._expire_at = time.monotonic() + 1 if host.store.many_expired(host.clock()) else 0
        self.ensure_controller()
        return host

    def load_plugins(self) -> Registry:
        """For help and remote clients, which must not create a home or fail with one."""
        from oarlock._plugins.loader import Loader

        return Loader().discover(self._disabled_plugins())

    def _disabled_plugins(self) -> Collection[str]:
        from oarlock._host.config import parse_config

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

    def wake_controller(self, *, fork: bool = False) -> None:
        """Have it look at the store, or start one. A `fork` of this process skips its imports."""
        if locks.wake(self.home):
            _log.debug("woke the controller")
            return
        from oarlock._controller import process

        _log.debug("starting a controller; its log is %s", self.home.controller_log)
        self._spawned_at = time.monotonic()
        if fork and self.may_fork and threading.active_count() == 1:
            registry = self.host.registry
            self.close()
            process.fork(self.home, registry)
        else:
            process.spawn(self.home)

    def stop_controller_with_lower_limits(self) -> int | None:
        """End the controller if its hard limits are below this process's, and return its lock.

        A local job gets its submitter's limits, and no process can pass on more than it has.
        """
        from oarlock._controller import limits

        # A controller that a replica starts would end with that replica.
        if "OARLOCK_JOB_ID" in os.environ:
            return None
        # Earlier jobs must not lose what they were promised.
        if not limits.above_the_controllers(self.home, in_all=self.host.store.any_active()):
            return None
        self._spawned_at = time.monotonic()
        return locks.seize(self.home)

    def pause(self, seconds: float) -> None:
        """Give the controller time to act."""
        self.ensure_controller()
        time.sleep(seconds)

    def ensure_controller(self) -> None:
        """Start a controller if jobs need one and it has died. Cheap enough for a polling loop."""
        if locks.listening(self.home) or not (
            self.host.store.any_active() or self.host.store.facts.observing.get()
        ):
            self._respawns = 0
        elif time.monotonic() - self._spawned_at > _RESPAWN_SECONDS:
            self._respawns += 1
            if self._respawns > _MAX_RESPAWNS:
                self._respawns = 0
                raise OarlockError(f"the controller does not start; see {self.home.controller_log}")
            self.wake_controller()


def find_remote(config: str | Path | None) -> type:
    """The installed client class for `$OARLOCK_SERVER`."""
    with contextlib.closing(Connection(Home(), config, lambda _: None)) as connection:
        for remote in connection.load_plugins().remotes.values():
            return remote.client_class()
    message = "no loaded plugin talks to a server; install plugins/server, or unset it"
    raise InputError(message, field="$OARLOCK_SERVER")


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid-{os.getuid()}"
