"""Decides when each pod's log is copied: as it is written, when it is read, and at its end."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from oarlock import LogFile, OarlockError, UnavailableError
from oarlock_kubernetes._api import Api, Line
from oarlock_kubernetes._logs import KubeletError, LogCopy

# Each holds a connection, a thread and some files. Further pods are copied when they are read.
_MAX_FOLLOWERS = 128
_FRESH_SECONDS = 2.0
_LAST_WORDS_SECONDS = 20.0


@dataclass
class _Follower:
    ended: threading.Event = field(default_factory=threading.Event)
    line: Line = field(default_factory=Line)


class LogCopier:
    def __init__(self) -> None:
        self._followers: dict[Path, _Follower] = {}
        self._copied_at: dict[Path, float] = {}
        self._failing_since: dict[Path, float] = {}
        self._on_silent_nodes: set[Path] = set()

    def follow(
        self, api: Api, copy: LogCopy, stop: threading.Event | None, *, silent: bool = False
    ) -> None:
        """Note that the pod has a log, and follow it until `stop` if there is one.

        `silent` says that its node does not answer.
        """
        if silent:
            self._on_silent_nodes.add(copy.folder)
        elif copy.folder in self._on_silent_nodes:
            self._on_silent_nodes.discard(copy.folder)
            if follower := self._followers.get(copy.folder):
                follower.line.hang_up()
        if copy.folder in self._followers and (copy.folder / "started").exists():
            return
        copy.mark("started")
        if stop and copy.folder not in self._followers and len(self._followers) < _MAX_FOLLOWERS:
            follower = self._followers[copy.folder] = _Follower()
            threading.Thread(target=_follow, args=(api, copy, follower, stop), daemon=True).start()

    def reconnect(self) -> None:
        """Contact was lost, so the followers' connections are probably dead."""
        for follower in [*self._followers.values()]:
            follower.line.hang_up()

    def finish(self, api: Api, copy: LogCopy) -> None:
        """The container has ended: save the rest, before anyone judges or deletes it."""
        if follower := self._followers.get(copy.folder):
            follower.ended.set()
        if not copy.complete:
            copy.mark("started")
            try:
                # The pod may be gone already, so its follower first gets time to drain.
                self._copy_now(api, copy, patience=2.0)
            except OarlockError as error:
                if not copy.is_removed(api):  # which raises, so that an outage is waited out
                    self._wait_or_give_up(copy, error)
            copy.mark("complete")
        for table in (self._followers, self._copied_at, self._failing_since):
            table.pop(copy.folder, None)
        self._on_silent_nodes.discard(copy.folder)

    def abandon(self, copy: LogCopy) -> None:
        """Its node is lost, and with it what was not copied."""
        if follower := self._followers.get(copy.folder):
            follower.ended.set()
            follower.line.hang_up()
        if (copy.folder / "started").exists():
            copy.mark("complete")

    def _wait_or_give_up(self, copy: LogCopy, error: OarlockError) -> None:
        since = self._failing_since.setdefault(copy.folder, time.monotonic())
        if time.monotonic() - since < _LAST_WORDS_SECONDS:
            raise UnavailableError(f"cannot save a log yet: {error}") from None
        note = f"\noarlock: the rest of this log could not be fetched: {error}\n"
        LogFile(copy.folder).append(note.encode())

    def before_deletion(self, api: Api, copy: LogCopy) -> None:
        """Save what no follower will. A log that cannot be read must not keep its pod running."""
        if copy.folder not in self._followers and not copy.complete:
            with contextlib.suppress(OarlockError, OSError):
                copy.mark("started")
                self._copy_now(api, copy, patience=0.0)

    def is_stale(self, copy: LogCopy, *, trust_follower: bool) -> bool:
        """Whether the pod may have written what has not been copied."""
        if time.time() - self._copied_at.get(copy.folder, 0.0) < _FRESH_SECONDS:
            return False
        if copy.complete or not (copy.folder / "started").exists():
            return False
        with copy.writing() as nobody_copies:
            return nobody_copies or not trust_follower

    def last_output_at(
        self, api: Callable[[], Api], copies: Sequence[LogCopy], stall_timeout: float | None
    ) -> float | None:
        """With no `stall_timeout` nothing is asked, so a pod with no follower may be printing."""

        def written(copy: LogCopy) -> float:
            return LogFile(copy.folder).last_written() or 0.0

        newest = max(map(written, copies))
        for copy in copies:
            if copy.folder in self._on_silent_nodes and not copy.complete:
                return time.time()  # nobody can tell, and node_lost_timeout will decide
            if not stall_timeout:
                if copy.folder not in self._followers and self.is_stale(copy, trust_follower=True):
                    return time.time()
            # A dead connection is silent too, so ask the cluster before the job is called stalled.
            elif time.time() + 1 >= newest + stall_timeout and self.is_stale(
                copy, trust_follower=False
            ):
                self.refresh(api(), copy)
                newest = max(newest, written(copy))
        return newest or None

    def refresh(self, api: Api, copy: LogCopy) -> None:
        try:
            self._copy_now(api, copy, patience=0.0)
        except KubeletError:
            if not copy.is_removed(api):
                raise
        except OSError as error:
            raise UnavailableError(f"cannot save a log: {error}") from None
        self._copied_at[copy.folder] = time.time()

    def _copy_now(self, api: Api, copy: LogCopy, patience: float) -> None:
        for wait in (patience, 1.0, 5.0):
            with copy.writing(wait) as ours:
                if ours:
                    if not copy.complete:  # as the writer before this may have made it
                        copy.copy(api, follow=None)
                    return
            follower = self._followers.get(copy.folder)
            if follower is None and not patience:
                return  # another process is copying it
            if follower:
                follower.line.hang_up()
        raise UnavailableError("another copy of it does not end")


def _follow(api: Api, copy: LogCopy, follower: _Follower, stop: threading.Event) -> None:
    pause = 0.0
    while not follower.ended.wait(pause) and not stop.is_set():
        began = time.monotonic()
        with contextlib.suppress(OarlockError, OSError), copy.writing() as ours:
            if ours and not copy.complete:
                copy.copy(api, follow=follower.line)
        pause = min(10.0, max(0.5, 2 * pause)) if time.monotonic() - began < 10 else 0.5
