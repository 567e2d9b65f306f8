"""Gives each observer every job's events, in order."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection

from oarlock._contracts.observer import JobEvent, Observer, ObserverContext
from oarlock._host.host import Host, observed_host
from oarlock._model.errors import UnavailableError, describe
from oarlock._model.job import Event

_log = logging.getLogger(__name__)
_MIN_PAUSE = 0.01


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
        self._deferring = {
            name
            for name in self.names
            if host.registry.observers[name].run_pending is not Observer.run_pending
        }
        self._pending = {*self._deferring}  # an earlier controller may have left some work
        if self._pending:
            with contextlib.suppress(UnavailableError):  # a full disk must not stop the controller
                host.store.facts.observing.set(True)
        for name in self.names:
            # A new observer starts with the live jobs, not with all history.
            if host.store.facts.observed.get(name) is None:
                host.store.facts.observed.set(host.store.events.first_active_id() - 1, name)

    def behind(self) -> list[str]:
        """Those that have events still to see, or work that they put off."""
        store = self._host.store
        return [
            n
            for n in self.names
            if store.events.read(after=self._seen(n), limit=1, of_removed=True)
            or n in self._pending
        ]

    def deliver(self, name: str) -> float | None:
        """Give it its next event. Returns the seconds after which to go on, or None if done."""
        store = self._host.store
        if name not in self.names:
            return None
        if (left := self._not_before.get(name, 0) - self._clock()) > 0:
            return left  # a new event must not use up the retries of the one before it
        for event in store.events.read(after=self._seen(name), limit=1, of_removed=True):
            if name in self._deferring and name not in self._pending:
                self._pending.add(name)
                store.facts.observing.set(True)
            if event.job and (pause := self._offer(name, event, event.job)):
                self._not_before[name] = self._clock() + pause
                return pause
            store.facts.observed.set(event.id, name)
            return 0.0
        store.events.forget_removed(self.names)
        return self._run_pending(name) if name in self._pending else None

    def _run_pending(self, name: str) -> float | None:
        pause, retry = self._call(name, 0, lambda observer: observer.run_pending())
        if retry:
            self._not_before[name] = self._clock() + retry
            return retry
        if pause is None:
            self._pending.discard(name)
            return None
        return max(pause, _MIN_PAUSE)

    def _seen(self, name: str) -> int:
        return self._host.store.facts.observed.get(name) or 0

    def _make(self, kind: type[Observer]) -> Observer:
        host = self._host
        observer = kind(host.plugins.options_of(kind))
        config = None if host.config_path == host.home.default_config else host.config_path
        if not hasattr(observer, "context"):  # an older plugin may have its own
            observer.context = ObserverContext(
                home=host.home.root, config=config, folder=host.home.plugins, clock=host.clock
            )
        return observer

    def _offer(self, name: str, event: Event, job_id: str) -> float:
        """The seconds until it should be offered again, or 0."""
        job = self._host.store.events.about(job_id)
        job["options"] = job.get("options", {}).get(name, {})
        told = JobEvent(**vars(event), **job)
        return self._call(name, event.id, lambda observer: observer.observe(told))[1]

    def _call(
        self, name: str, event_id: int, call: Callable[[Observer], float | None]
    ) -> tuple[float | None, float]:
        """What it returned; and if it raised, the seconds until it should be tried again, or 0."""
        kind, result = self._host.registry.observers[name], None
        lent = observed_host.set(self._host)
        try:
            if name not in self._made:
                self._made[name] = self._make(kind)
            result = call(self._made[name])
        except (Exception, SystemExit) as error:
            self._failed(error)
            failures = self._failures[name, event_id] = self._failures[name, event_id] + 1
            # One that cannot be made, as for a missing option, would only keep the controller up.
            again = failures <= kind.max_retries and name in self._made
            skipped = "the event is skipped" if event_id else "its pending work is left for later"
            then = "it will be tried again" if again else skipped
            _log.warning("observer %s: %s; %s", name, describe(error), then, exc_info=failures == 1)
            if again:
                return None, float(min(2 ** (failures - 1), 60))
        finally:
            observed_host.reset(lent)
        del self._failures[name, event_id]
        return result, 0.0
