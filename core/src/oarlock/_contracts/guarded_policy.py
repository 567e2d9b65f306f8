"""A policy whose every call has a deadline."""

import queue as queues
import threading
from collections.abc import Callable
from typing import Any

from oarlock._contracts.policy import Policy, Refusal
from oarlock._model.duration import format_duration
from oarlock._model.errors import UnavailableError, describe

_MAX_REASON = 1000


class GuardedPolicy:
    """Runs one policy on a thread of its own, so that a hung call can be left behind."""

    def __init__(self, name: str, make: Callable[[], Policy], timeout: float) -> None:
        self.name = name
        self._make = make
        self._policy: Policy | None = None
        self._timeout = timeout
        self._calls: queues.SimpleQueue[Callable[[], None] | None] = queues.SimpleQueue()
        self._idle = threading.Event()
        self._idle.set()
        threading.Thread(target=self._serve, daemon=True).start()

    def ask(self, verb: str, read: Callable[[Any], Any], *arguments: object) -> Any:
        """`read` of the policy's answer, so that a malformed one is also the policy's error.

        Raises `UnavailableError`, naming the policy, if it fails or overruns.
        A reason, in that or in a `Refusal`, is made short and safe to store.
        """
        outcome: list[Any] = []

        def call() -> None:
            try:
                if self._policy is None:
                    self._policy = self._make()
                answer = getattr(self._policy, verb)(*arguments)
                if isinstance(answer, Refusal):
                    answer = Refusal(_storable(str(answer.reason)) or "refused", bool(answer.final))
                outcome.append(read(answer))
            except BaseException as error:  # or the thread would die, and the policy with it
                outcome.append(
                    UnavailableError(f"policy {self.name} failed in {verb}: {_describe(error)}")
                )
            self._idle.set()

        if self._idle.is_set():
            self._idle.clear()
            self._calls.put(call)
            self._idle.wait(self._timeout)
        if not outcome:
            limit = format_duration(self._timeout)
            raise UnavailableError(f"policy {self.name} did not answer within {limit}")
        if isinstance(outcome[0], UnavailableError):
            raise outcome[0]
        return outcome[0]

    def close(self) -> None:
        """Let the thread that calls the policy end, once its calls are done."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()


def _storable(text: str) -> str:
    return text[:_MAX_REASON].encode(errors="backslashreplace").decode()


def _describe(error: BaseException) -> str:
    try:
        return _storable(describe(error))
    except Exception:  # its `__str__` is the policy's code too
        return type(error).__name__
