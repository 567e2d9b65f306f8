"""The contract for being told what happens to jobs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from oarlock._contracts.plugin import Plugin
from oarlock._model.job import Event


@dataclass(frozen=True, kw_only=True)
class JobEvent(Event):
    """An `Event` with its job's `name` and `labels`, and its `[options.NAME]` for the observer.

    `sweep` is the id of the job's sweep, if it has one, and `parameters` are its values there.
    """

    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    sweep: str | None = None
    parameters: Mapping[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class ObserverContext:
    """What the host lends an observer. `Client(home, config)` reads jobs and their logs.

    `folder` is shared by all plugins, and each keeps to names that begin with its own. It may
    not exist yet. `clock` is that of the events' times, and a simulation has its own.
    """

    home: Path
    config: Path | None
    folder: Path
    clock: Callable[[], float] = time.time


class Observer(Plugin, ABC):
    """Sees every event of every job, from when it is installed. `[options.NAME]` configures it."""

    max_retries: ClassVar[int] = 5
    """How often an event is offered again after `observe` raised, before it is skipped."""
    needs_options: ClassVar[bool] = False
    """Whether it gets events only while the configuration has its table."""
    context: ObserverContext
    """Set after the constructor has run."""

    @abstractmethod
    def observe(self, event: JobEvent) -> None:
        """Handle one event.

        The controller calls it after the event is committed, in order, on a thread that is this
        observer's own. It may be slow: jobs and other observers do not wait for it, and the
        controller stays until it has had every event, unless one call takes over a minute.
        If the controller is killed, the event in hand comes again; `event.id` tells.

        Raises:
            Exception: It is logged, and the event comes again after 1 second, then 2, 4 and so
                on. Later events wait meanwhile.
        """

    def run_pending(self) -> float | None:
        """Do work that was put off. Returns the seconds until more is due, or None if none waits.

        The controller calls it on the thread of `observe`: when it starts, after events, and when
        those seconds are over, but only once the observer has had every event. It may call it
        sooner. It stays until the answer is None, and if it is killed before that, the next
        command starts another. So keep the work in a file, and give it a deadline.

        Raises:
            Exception: It is logged, and retried as for `observe`.
        """
        return None

    def check_options(self) -> None:
        """Check `self.options` in ways that are too slow for their model. There is no `context`.

        It is called when the configuration has changed, if that has the observer's table.

        Raises:
            InputError: The configuration is refused.
        """

    def submission_warnings(self, table: Mapping[str, Any]) -> Sequence[str]:
        """What to tell the submitter of a job that has this `[options.NAME]`.

        It is also called while the configuration has no table, and there is no `context`.
        """
        return ()
