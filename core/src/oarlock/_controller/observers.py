"""Gives each observer every job's events, in order."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection

from oarlock._contracts.observer import JobEvent, Observer, ObserverContext
from oarlock._host.host import Host
from oarlock._model.errors import describe
from oarlock._model.job import Event

_log = logging.getLogger(__name__)


class Observers:
    """A simulation gives its own `clock`, names the `only` ones to run, and hears who `failed`."""

    def __init__(
        self,
        host: Host,
        *,
        only: Collection[str] | None = None,
        clock: Callable[[], float] = time.monotonic,
        failed: Callable[[BaseException], None] = lambda _: None,
    ) -> None:
        self._host, self._clock, self._failed = host, clock, failed
        self._made: dict[str, Observer] = {}
        self._failures = Counter[tuple[str, int]]()
        self._not_before: dict[str, float] = {}
        self.names = []
        for name, kind in host.registry.observers.items():
            if kind.needs_options and name not in host.config.options:
                host.store.facts.observed.forget(name)
            elif only is None or name in only:
                self.names.append(name)
        for name in self.names:
            # A new observer starts with the live jobs, not with all history.
            if host.store.facts.observed.get(name) is None:
                host.store.facts.observed.set(host.store.events.first_active_id() - 1, name)

    def behind(self) -> list[str]:
        """Those that have events still to see."""
        store = self._host.store
        return [
            n
            for n in self.names
            if store.events.read(after=self._seen(n), limit=1, of_removed=True)
        ]

    def deliver(self, name: str) -> float | None:
        """Give it its next event. Returns the seconds after which to go on, or None if done."""
        store = self._host.store
        if name not in self.names:
            return None
        if (left := self._not_before.get(name, 0) - self._clock()) > 0:
            return left  # a new event must not use up the retries of the one before it
        for event in store.events.read(after=self._seen(name), limit=1, of_removed=True):
            if event.job and (pause := self._offer(name, event, event.job)):
                self._not_before[name] = self._clock() + pause
                return pause
            store.facts.observed.set(event.id, name)
            return 0.0
        store.events.forget_removed(self.names)
        return None

    def _seen(self, name: str) -> int:
        return self._host.store.facts.observed.get(name) or 0

    def _make(self, kind: type[Observer]) -> Observer:
        host = self._host
        observer = kind(host.plugins.options_of(kind))
        config = None if host.config_path == host.home.default_config else host.config_path
        if not hasattr(observer, "context"):  # an older plugin may have its own
            observer.context = ObserverContext(
                home=host.home.root, config=config, folder=host.home.plugins
            )
        return observer

    def _offer(self, name: str, event: Event, job_id: str) -> float:
        """The seconds until it should be offered again, or 0."""
        kind, job = self._host.registry.observers[name], self._host.store.events.about(job_id)
        job["options"] = job.get("options", {}).get(name, {})
        try:
            if name not in self._made:
                self._made[name] = self._make(kind)
            self._made[name].observe(JobEvent(**vars(event), **job))
        except (Exception, SystemExit) as error:
            self._failed(error)
            failures = self._failures[name, event.id] = self._failures[name, event.id] + 1
            # One that cannot be made, as for a missing option, would only keep the controller up.
            again = failures <= kind.max_retries and name in self._made
            then = "it will be tried again" if again else "the event is skipped"
            _log.warning("observer %s: %s; %s", name, describe(error), then, exc_info=failures == 1)
            if again:
                return float(min(2 ** (failures - 1), 60))
        del self._failures[name, event.id]
        return 0.0
