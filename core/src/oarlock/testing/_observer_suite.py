"""The conformance suite for `Observer`."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from oarlock._contracts.observer import JobEvent, Observer, ObserverContext
from oarlock._model.errors import describe
from oarlock._model.job import JobStatus
from oarlock._model.options import parse_options
from oarlock.testing._suite import Conformance, must_not_raise, require

_REQUESTS = ("suspend", "resume", "scale", "update", "stop", "kill", "abandon", "delete")
_TYPES = (
    *(*map(str, JobStatus), "warning", "problem", "exec", "stack"),
    *(f"{request}-requested" for request in _REQUESTS),
)


class ObserverConformance(Conformance):
    """Really calls `observe`, so have `options` name a file or a server of the test's own.

    Override the fixture `make` if the options depend on another fixture, such as `tmp_path`.
    Each instance is given a `context` whose home is empty, as if the job had been deleted.
    """

    @pytest.fixture(autouse=True)
    def _scratch_context(self, tmp_path: Path) -> None:
        home, config = tmp_path / "observed-home", tmp_path / "observed-config.toml"
        config.touch()  # or a client would take the one that $OARLOCK_CONFIG names
        self._lent = ObserverContext(home=home, config=config, folder=home / "plugins")

    @pytest.fixture
    def make(self) -> Callable[[], Observer]:
        """Gives a new instance, as a restarted controller would have."""
        return lambda: self.plugin(self.parsed_options())

    @pytest.fixture
    def job_keys(self) -> Mapping[str, Any]:
        """The `name`, `labels` and `options` of the observed job, as its file would give them."""
        return {}

    @pytest.fixture
    def events(self, job_keys: Mapping[str, Any]) -> Sequence[JobEvent]:
        """One job's events: one of each type, `queued` first."""
        return [
            JobEvent(
                id=number,
                time=1_700_000_000.0 + number,
                type=kind,
                message=f"worker-0 is {kind}",
                job="conformance-job",
                attempt=1,
                runtime="local",
                queue="default",
                actor="tester",
                name=job_keys.get("name", "conformance"),
                labels=job_keys.get("labels", {}),
                options=job_keys.get("options", {}).get(self.plugin.name, {}),
            )
            for number, kind in enumerate(_TYPES, 1)
        ]

    def _observe(self, observer: Observer, event: JobEvent, fix: str) -> None:
        __tracebackhide__ = True
        outcome: Future[object] = Future()
        if not hasattr(observer, "context"):
            observer.context = self._lent

        def call() -> None:
            try:
                observer.observe(event)
                outcome.set_result(observer.run_pending())
            except BaseException as error:
                outcome.set_exception(error)

        # A daemon, so that a call which hangs fails its test without keeping pytest alive.
        threading.Thread(target=call, daemon=True).start()
        require(
            wait([outcome], self.patience).done,
            f"observe took over {self.patience:g} s for {event.type!r}, and later events wait for "
            "it; give each request a timeout",
        )
        if error := outcome.exception():
            message = f"{fix} (for {event.type!r} it raised {describe(error)})"
            raise pytest.fail.Exception(message) from error
        require(
            isinstance(pause := outcome.result(), int | float | None),
            f"run_pending returned {pause!r}; return the seconds until more is due, or None",
        )

    def test_the_controller_can_call_it(self) -> None:
        deferred = (
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
        )
        require(
            not any(test(self.plugin.observe) for test in deferred),
            "the body of observe would never run; make it a plain method, without async or yield",
        )
        retries = self.plugin.max_retries
        require(
            isinstance(retries, int) and retries >= 0,
            f"max_retries is {retries!r}; set it to a whole number, or to 0 for no retries",
        )

    def test_it_can_be_installed_before_it_is_configured(self) -> None:
        if self.plugin.needs_options and (
            self.plugin.submission_warnings is Observer.submission_warnings
        ):
            pytest.skip("it is made only when the configuration has its table")
        with must_not_raise(
            "an observer gets events as soon as it is installed; give each option a default, "
            "and do nothing until it is set"
        ):
            self.plugin(parse_options(self.plugin.options_model, {}))

    def test_it_accepts_every_type_of_event(
        self, make: Callable[[], Observer], events: Sequence[JobEvent]
    ) -> None:
        observer, last = make(), events[-1]
        for event in [*events, replace(last, id=last.id + 1, type="added-in-a-later-release")]:
            fix = "observe gets every type of event, and new ones are added; ignore the others"
            self._observe(observer, event, fix)

    def test_it_accepts_any_job(
        self, make: Callable[[], Observer], events: Sequence[JobEvent]
    ) -> None:
        observer = make()
        for event in events:
            bare = replace(event, message="", attempt=0, actor="", labels={}, options={})
            fix = "most jobs have no labels or options, and a message may be empty; use defaults"
            self._observe(observer, bare, fix)
        for event in events:
            text = 'it\'s "100%s" {full} \\ $(\n\tnaïve ✗'
            odd = replace(event, id=event.id + events[-1].id, job="other-job", message=text)
            self._observe(observer, odd, "a message may hold any text; pass it on as data")

    def test_an_event_can_come_again(
        self, make: Callable[[], Observer], events: Sequence[JobEvent]
    ) -> None:
        observer = make()
        for event in events:
            for _ in range(2):
                fix = "an event comes again after a failure or a crash; accept an id that you know"
                self._observe(observer, event, fix)

    def test_a_new_controller_can_begin_with_any_event(
        self, make: Callable[[], Observer], events: Sequence[JobEvent]
    ) -> None:
        for event in events:
            fix = "a new instance may have missed a job's first events; do not rely on memory"
            self._observe(make(), event, fix)
