"""A queue of keys to look at. Repeats merge, and a key has one worker at a time."""

import heapq
import logging
import threading
import time
from collections.abc import Callable

from oarlock._model.errors import OarlockError

_log = logging.getLogger(__name__)
_FIRST_BACKOFF = 0.25
_MAX_BACKOFF = 10.0


class WorkQueue:
    """`handle` returns the seconds after which to look at the key again, or None.

    If it raises, the key is retried with back-off. Workers start as they are needed.
    """

    def __init__(self, handle: Callable[[str], float | None], workers: int) -> None:
        self._handle = handle
        self._spare_workers = workers
        self._idle_workers = 0
        self._condition = threading.Condition()
        self._due: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []
        self._running: dict[str, float] = {}
        self._failures: dict[str, int] = {}
        self._closed = False

    def add(self, key: str, delay: float = 0.0) -> None:
        due = time.monotonic() + delay
        with self._condition:
            if key in self._due and self._due[key] <= due:
                return
            self._due[key] = due
            if key not in self._running:
                self._schedule(key)

    def busy(self) -> bool:
        """Whether a key is being handled, or is due."""
        now = time.monotonic()
        with self._condition:
            return bool(self._running) or any(due <= now for due in self._due.values())

    def slower_than(self, seconds: float) -> list[str]:
        """The keys whose handling began that long ago."""
        with self._condition:
            return [key for key, at in self._running.items() if time.monotonic() - at > seconds]

    def working(self) -> bool:
        with self._condition:
            return bool(self._running)

    def close(self) -> None:
        with self._condition:
            self._closed = True
            self._condition.notify_all()

    def _schedule(self, key: str) -> None:
        if len(self._heap) > 2 * len(self._due) + 64:  # mostly superseded timers
            self._heap = [(due, k) for k, due in self._due.items() if k not in self._running]
            heapq.heapify(self._heap)
        heapq.heappush(self._heap, (self._due[key], key))
        self._hand_over()

    def _hand_over(self) -> None:
        if self._idle_workers:
            self._condition.notify()
        elif self._spare_workers:
            self._spare_workers -= 1
            threading.Thread(target=self._work, daemon=True).start()

    def _next(self) -> str | None:
        with self._condition:
            while not self._closed:
                pause = None
                if self._heap:
                    due, key = self._heap[0]
                    stale = self._due.get(key) != due or key in self._running
                    pause = due - time.monotonic()
                    if stale or pause <= 0:
                        heapq.heappop(self._heap)
                        if stale:
                            continue
                        del self._due[key]
                        self._running[key] = time.monotonic()
                        if self._heap:
                            self._hand_over()
                        return key
                self._idle_workers += 1
                self._condition.wait(pause)
                self._idle_workers -= 1
            return None

    def _work(self) -> None:
        while (key := self._next()) is not None:
            try:
                delay = self._handle(key)
                self._failures.pop(key, None)
            except (Exception, SystemExit) as error:
                failures = self._failures[key] = self._failures.get(key, 0) + 1
                delay = min(_FIRST_BACKOFF * 2 ** min(failures - 1, 20), _MAX_BACKOFF)
                if failures == 1:
                    expected = isinstance(error, OarlockError)
                    _log.warning("%s: %s", key, error, exc_info=not expected)
            with self._condition:
                del self._running[key]
                if delay is not None:
                    due = time.monotonic() + delay
                    self._due[key] = min(due, self._due.get(key, due))
                if key in self._due:
                    heapq.heappush(self._heap, (self._due[key], key))
