"""Keeps deadlines true when someone sets the clock.

Stored times are the wall clock's. The time since boot also counts sleep but cannot be set, so
when the two drift apart the clock was stepped, and the times that deadlines rest on move with it.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from oarlock._host.store.record import JobRecord
from oarlock._host.store.store import Store
from oarlock._supervisor.standalone.processes import boot_id

_boot_id = cache(boot_id)
_MIN_STEP = 5.0
_MOVED = ("waiting_since", "started_at", "ending_at", "failing_since", "not_before", "expires_at")


def boot(clock: Callable[[], float]) -> tuple[str, float] | None:
    """This boot's id, and when it was by `clock` as that is now set. None if unknown."""
    if sys.platform != "linux" or clock is not time.time or not (name := _boot_id()):
        return None
    return name, clock() - time.clock_gettime(time.CLOCK_BOOTTIME)


class ClockSteps:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._followed: tuple[str, float] | None = None

    def follow(self) -> None:
        """Call it before writing or judging a deadline, and outside any transaction."""
        found, store = boot(self._clock), self._store
        if found is None or _same(found, self._followed):
            return
        if not _same(found, known := store.facts.boot.get()):
            with store.transaction():
                known, found = store.facts.boot.get(), boot(self._clock) or found
                if not _same(found, known):
                    if known and known[0] == found[0]:
                        self._move_deadlines(found[1] - known[1])
                    store.facts.boot.set(known := found)
        self._followed = known

    def _move_deadlines(self, step: float) -> None:
        for job_id in self._store.ids_with_deadlines():
            if (job := self._store.get(job_id)) and job.state_known:
                self._store.save(_moved(job, step, self._clock()))


def _same(found: tuple[str, float], known: tuple[str, float] | None) -> bool:
    return known is not None and known[0] == found[0] and abs(found[1] - known[1]) < _MIN_STEP


def _moved(job: JobRecord, step: float, now: float) -> JobRecord:
    times: dict[str, Any] = {name: at + step for name in _MOVED if (at := getattr(job, name))}
    # The times of its output cannot be moved, so its silence is counted afresh.
    return replace(job, **times, running_at=job.running_at and now)
