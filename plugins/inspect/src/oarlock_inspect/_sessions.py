"""Commands that run in replicas, kept between the calls that a client makes.

They live in the process that runs verbs: a server, or the user's own command.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from oarlock import NotFoundError, OarlockError, PodProcess

_WAIT_SECONDS = 5.0
_ABANDONED_SECONDS = 60.0
_MAX_UNREAD = 2 << 20
# Each holds one of the server's threads while it waits for output.
_MAX_SESSIONS, _MAX_OF_A_USER = 48, 16


class Session:
    """Output and input are numbered, so that a call can be repeated."""

    def __init__(self, user: str, job: str, process: PodProcess) -> None:
        self.user, self.job, self._process = user, job, process
        self._changed = threading.Condition()
        self._unread: deque[tuple[int, bytes]] = deque()
        self._size = self._first = self._written = 0
        self._inputs: queue.Queue[Callable[[], None]] = queue.Queue(4)
        self._ended, self._problem = False, ""
        self._used_at = time.monotonic()
        self.closed = False
        for work in (self._collect, self._feed, self._watch):
            threading.Thread(target=work, daemon=True).start()

    def read(self, start: int) -> tuple[list[tuple[int, bytes]], int | None]:
        """Its output from the piece numbered `start`, and its exit code once that is all."""
        with self._changed:
            while self._first < start and self._unread:
                self._size -= len(self._unread.popleft()[1])
                self._first += 1
            self._used_at = time.monotonic()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._unread or self._ended, _WAIT_SECONDS)
            if self._problem and not self._unread:
                raise OarlockError(self._problem)
            return [*self._unread], self._process.exit_code if self._ended else None

    def write(self, number: int, data: bytes, size: tuple[int, int] | None, end: bool) -> bool:
        """False if the command is behind with its input, and this must be offered again."""
        self._used_at = time.monotonic()
        if size:
            self._process.resize(*size)
        if number > self._written and (data or end):
            try:
                self._inputs.put(partial(self._give, data, end), timeout=_WAIT_SECONDS)
            except queue.Full:
                return False
            self._written = number
        return True

    def close(self) -> None:
        with self._changed:
            was_open, self.closed = not self.closed, True
            self._changed.notify_all()
        if was_open:
            self._process.close()

    def _give(self, data: bytes, end: bool) -> None:
        self._process.write(data)
        if end:
            self._process.close_input()

    def _collect(self) -> None:
        problem = "the command was hung up on"
        try:
            while not self.closed and (found := self._process.read()):
                with self._changed:
                    self._unread.append(found)
                    self._size += len(found[1])
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._size < _MAX_UNREAD or self.closed)
        except OarlockError as error:
            problem = str(error)
        finally:
            with self._changed:
                self._ended = True
                if self._process.exit_code is None:
                    self._problem = self._problem or problem
                self._changed.notify_all()

    def _feed(self) -> None:
        while not self.closed:
            try:
                self._inputs.get(timeout=1)()
            except queue.Empty:
                pass
            except OarlockError as error:  # the command must not take part of its input for all
                self._problem = str(error)
                self._process.close()

    def _watch(self) -> None:
        with self._changed:
            while not self.closed and time.monotonic() < self._used_at + _ABANDONED_SECONDS:
                self._changed.wait(_WAIT_SECONDS)
        self.close()


_lock = threading.Lock()
_sessions: dict[str, Session] = {}


def find(key: str, user: str, job: str) -> Session:
    session = _sessions.get(key)
    if not session or session.closed or (session.user, session.job) != (user, job):
        raise NotFoundError("the command has been hung up on, as when the server restarts")
    return session


def exists(key: str) -> bool:
    return key in _sessions


def start(key: str, user: str, job: str, make: Callable[[], PodProcess]) -> None:
    with _lock:
        for old in [old for old, session in _sessions.items() if session.closed]:
            del _sessions[old]
        own = sum(session.user == user for session in _sessions.values())
        if own >= _MAX_OF_A_USER or len(_sessions) >= _MAX_SESSIONS:
            limits = f"{_MAX_OF_A_USER} for a user, and {_MAX_SESSIONS} in all"
            raise OarlockError(f"too many commands are running in replicas; the limit is {limits}")
    session = Session(user, job, make())
    if _sessions.setdefault(key, session) is not session:
        session.close()
