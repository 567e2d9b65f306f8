"""The `concurrent.futures` interface."""

import concurrent.futures
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

from oarlock import Client
from oarlock_experiments._functions.future import JobFuture, log
from oarlock_experiments._functions.keywords import checked
from oarlock_experiments._functions.payload import Payload
from oarlock_experiments._functions.submitter import Submitter
from oarlock_experiments._functions.watcher import Watcher

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Executor(concurrent.futures.Executor):
    """Runs each call as a job. The keywords are the flags of `oarlock submit`.

    `max_workers` is `max_parallel`, and holds over all of its calls. `python` is the interpreter
    that the jobs run. Safe to share between threads.

    Attributes:
        client: The `Client` that has the jobs.
        in_place: Whether they run in the working directory itself, and not in a snapshot.
    """

    def __init__(self, max_workers: int | None = None, **keywords: Any) -> None:
        keywords = checked({**keywords, "max_workers": max_workers})
        warn_once = functools.cache(lambda message: log.warning("%s", message))
        self.client = Client(warn=warn_once)
        try:
            self._submitter = Submitter(self.client, keywords)
        except BaseException:
            self.client.close()
            raise
        self.in_place = self._submitter.in_place
        self._watcher = Watcher(self.client, warn_once)
        self._submitting = threading.RLock()
        self._shut_down = False

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Literal[False]:
        """Wait for the jobs. Ctrl-C, in the block or during that wait, stops them first."""
        try:
            self.shutdown(wait=not isinstance(error, KeyboardInterrupt))
        except KeyboardInterrupt:
            self._interrupt()
            raise
        if isinstance(error, KeyboardInterrupt):
            self._interrupt()
        return False

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> JobFuture[_T]:
        """Store a job for the call. What cannot be pickled or stored is an error here."""
        return self._store(functools.partial(fn, *args, **kwargs), [()], fn)[0]

    def submit_all(self, fn: Callable[..., _T], *iterables: Iterable[Any]) -> list[JobFuture[_T]]:
        """The calls of `map`, as futures. This is much faster than a `submit` for each."""
        return self._store(fn, zip(*iterables, strict=False), fn)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[_T]:
        """Each job makes `chunksize` calls. If the iterator is left early, the rest are stopped."""
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        deadline = None if timeout is None else time.monotonic() + timeout

        # Nested and quoted, so that its pickle does not refer to this module, which jobs may lack.
        def call_each(*chunk: "tuple[Any, ...]") -> "list[_T]":
            return [fn(*arguments) for arguments in chunk]

        calls = [*zip(*iterables, strict=False)]
        chunks = (tuple(calls[n : n + chunksize]) for n in range(0, len(calls), chunksize))
        return _results(deque(self._store(call_each, chunks, fn)), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` stops the jobs that are not running yet."""
        with self._submitting:
            self._shut_down = True
        if cancel_futures:
            _cancel([future for future in self._watcher.futures() if not future.running()])
        self._watcher.close(wait=wait)

    def _interrupt(self) -> None:
        _cancel(self._watcher.futures())
        self.shutdown()

    def _store(
        self,
        function: Callable[..., _T],
        calls: Iterable[tuple[Any, ...]],
        named_after: Callable[..., Any],
    ) -> list[JobFuture[_T]]:
        """All of them, or else those that were stored are stopped."""
        self._require_open()
        waiting, payloads, futures = deque(calls), deque[Payload](), list[JobFuture[_T]]()
        try:
            while waiting:
                payloads.append(Payload(function, waiting, self._submitter.payload_limit))
            while payloads:
                with self._submitting:
                    self._require_open()
                    newest = self.client.events(limit=1, newest=True)
                    jobs = self._submitter.store(payloads[0], named_after)
                    futures += (new := [JobFuture[_T](self.client, job.id) for job in jobs])
                    after = newest[0].id if newest else 0
                    self._watcher.add(new, self._submitter.sweep, payloads.popleft(), after)
        except BaseException:
            _cancel(futures)
            raise
        finally:
            for payload in payloads:
                payload.remove()
        return futures

    def _require_open(self) -> None:
        if self._shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")


def _results(futures: deque[JobFuture[list[_T]]], deadline: float | None) -> Iterator[_T]:
    try:
        while futures:
            yield from futures[0].result(None if deadline is None else deadline - time.monotonic())
            futures.popleft()
    finally:
        _cancel(futures)


def _cancel(futures: Sequence[JobFuture[Any]]) -> None:
    """Newest first, or each job that is stopped would let the next one start."""
    for future in reversed(futures):
        future.cancel()
