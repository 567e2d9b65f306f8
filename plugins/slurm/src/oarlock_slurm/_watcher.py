"""Copies attempts' states and logs from the cluster into the home, and notices when they end."""

import base64
import contextlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from oarlock import Job, OarlockError, UnavailableError
from oarlock_slurm import _reasons, _record
from oarlock_slurm._login_node import LoginNode
from oarlock_slurm._queue import FINAL, Queue, Row
from oarlock_slurm._record import Record

_log = logging.getLogger(__name__)
_MIN_PAUSE, _MAX_PAUSE = 0.05, 1.0
# How long a network file system may hide the record of an agent that has exited by itself.
_LAG_SECONDS = 90
_ANSWER_SECONDS = 3.0
# Longer than a read can take, so older logs mean that the laptop slept or the link was down.
_STALE_SECONDS = 60
# Of the attempts in Slurm's queue, a round reads this many of the oldest, and as many of the rest.
_WAITING_PER_ROUND = 16
_FILE = re.compile(r"[\w-]+/(log\.\d+|report|usage)")


@dataclass
class _Watched:
    job: Job
    # The bytes of each file that are in the home.
    sizes: dict[str, int]
    # What Slurm should know of it, and since when.
    phase: tuple[object, ...] = ()
    since: float = field(default_factory=time.monotonic)
    # When Slurm last said that it had not ended. By the clock that goes on while a laptop sleeps.
    alive_at: float = 0.0
    waiting: bool = False
    read_at: float = 0.0
    # When the last read began that was answered. By the same clock as `alive_at`.
    copied_at: float = 0.0


class Watcher:
    """Once asked about an attempt, it follows that in the background until it has ended."""

    def __init__(
        self,
        login: LoginNode,
        queue: Queue,
        folder_of: Callable[[Job, Record], str],
        notify: Callable[[str], None],
    ) -> None:
        self._login, self._queue, self._folder_of, self._notify = login, queue, folder_of, notify
        self._lock = threading.Lock()
        self._watched: dict[str, _Watched] = {}
        self._active_at = 0.0
        self._wake, self._closed = threading.Event(), threading.Event()
        self._started = False

    def look(self, job: Job) -> Record | None:
        """The attempt's record, brought up to date."""
        record = _record.load(job)
        if record is None or record.ended:
            return record
        # A running job may print faster than we can copy, but one that has ended is read whole.
        while any(found["more"] and _is_over(found) for found in self._read([self.watch(job)])):
            pass
        return _record.load(job)

    def confirm(self, job: Job, record: Record) -> None:
        """Raise unless it was alive just now. After a long absence, only Slurm can tell that."""
        if not record.claimed or record.over or record.ended or record.stopped_at:
            return
        one = self.watch(job)
        written_at = 0 if record.state.get("interrupted") else self._written_at(record)
        while time.time() - max(one.alive_at, written_at) > _LAG_SECONDS:
            if time.monotonic() > one.since + _ANSWER_SECONDS or self._closed.wait(_MIN_PAUSE):
                why = self._queue.problem or "Slurm has not been asked yet"
                raise UnavailableError(f"cannot tell whether it still runs: {why}")
            if (_record.load(job) or record).ended:
                return

    def is_behind(self, job: Job) -> bool:
        """Whether a live attempt may have printed what the home lacks. It contacts nothing."""
        one = self._watched.get(job.id)
        if one and one.job.attempt == job.attempt and time.time() < one.copied_at + _STALE_SECONDS:
            return False
        record = _record.load(job)
        return bool(record and record.claimed and not (record.over or record.ended))

    def watch(self, job: Job) -> _Watched:
        with self._lock:
            if job.id not in self._watched or self._watched[job.id].job.attempt != job.attempt:
                root = job.replica_folder("")
                paths = {str(path.relative_to(root)): path for path in root.glob("*/*")}
                sizes = {k: path.stat().st_size for k, path in paths.items() if _FILE.fullmatch(k)}
                self._watched[job.id] = _Watched(job, sizes)
                self.expect_news()
                if job.stdin:
                    one = self._watched[job.id]
                    threading.Thread(target=self._follow_typing, args=(one,), daemon=True).start()
            if not self._started:
                self._started = True
                for loop in (self._follow_files, self._follow_slurm):
                    threading.Thread(target=loop, daemon=True).start()
            return self._watched[job.id]

    def expect_news(self) -> None:
        self._active_at = time.monotonic()
        self._wake.set()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()

    def _follow_slurm(self) -> None:
        while not self._closed.wait(0.25):
            if self._watched and self._queue.refresh_if_due():
                self._wake.set()

    def _follow_files(self) -> None:
        failing = False
        while not self._closed.is_set():
            self._wake.clear()
            began, watched = time.monotonic(), self._due()
            try:
                more, failed = any(found["more"] for found in self._read(watched)), False
            except Exception as error:
                _log.debug("cannot read: %s", error, exc_info=not isinstance(error, OarlockError))
                more, failed = False, True
            for one in watched if failed != failing else ():
                self._notify(one.job.id)  # so that its status says so
            failing, now = failed, time.monotonic()
            if not more:
                # Login nodes are shared, so this takes a fifth of a core at most.
                self._closed.wait(max(_MIN_PAUSE, min(4 * (now - began), _MAX_PAUSE)))
                self._wake.wait(min((now - self._active_at) / 20, _MAX_PAUSE) if watched else None)

    def _follow_typing(self, one: _Watched) -> None:
        """Under `run -i` the echo of each key comes through the log, however long the pause was."""
        pause = _MIN_PAUSE
        while not self._closed.wait(pause) and self._watched.get(one.job.id) is one:
            pause = _MAX_PAUSE
            with contextlib.suppress(OarlockError, OSError):  # `_follow_files` reports that
                if not one.waiting:
                    self._read([one])
                    pause = _MIN_PAUSE

    def _due(self) -> list[_Watched]:
        """A sweep may have a thousand points in the queue, and each costs the file system."""
        watched = [*self._watched.values()]
        waiting = [one for one in watched if one.waiting]
        rest = sorted(waiting[_WAITING_PER_ROUND:], key=lambda one: one.read_at)
        spared = {one.job.id for one in rest[_WAITING_PER_ROUND:]}
        return [one for one in watched if one.job.id not in spared]

    def _read(self, watched: Sequence[_Watched]) -> list[dict[str, Any]]:
        asked, began = [], time.time()
        for one in watched:
            record = _record.load(one.job)
            if record and not record.ended:
                # Slurm's word is taken first, so no record written before a job's end is missed.
                asked.append((one, record, row := self._row(one, record)))
                one.waiting = not record.claimed and (row is None or row.state == "PENDING")
                one.read_at = time.monotonic()
            else:
                with self._lock:
                    if self._watched.get(one.job.id) is one:
                        del self._watched[one.job.id]
        attempts = [
            {
                "folder": self._folder_of(one.job, record),
                "number": one.job.attempt,
                "sizes": dict(one.sizes),
                "left_queue": bool(row and row.state in FINAL),
            }
            for one, record, row in asked
        ]
        answer = self._login.call("read", attempts=attempts) if asked else {"attempts": []}
        for (one, before, row), found in zip(asked, answer["attempts"], strict=True):
            if not one.job.folder.exists():  # it was abandoned, and deleted
                continue
            with _record.changing(one.job) as record:
                if not record.ended:
                    self._copy(one, found)
                    one.copied_at = began
                    self._update(one, record, found, row, answer["now"])
            if record != before:
                self._active_at = time.monotonic()
                self._notify(one.job.id)
        return [*answer["attempts"]]

    def _row(self, one: _Watched, record: Record) -> Row | None:
        troubled = bool(record.state.get("interrupted") or _reasons.state_in(record.output))
        phase = (record.slurm_id, record.claimed, troubled, record.cancelled_at)
        if phase != one.phase:
            one.phase, one.since = phase, time.monotonic()
        if not record.slurm_id:
            return None
        known = bool(_reasons.state_in(record.output) or record.stopped_at or record.over)
        row = self._queue.row(record.slurm_id, one.since, ask_accounting=not known)
        # A job that has just started, or restarted, needs no query.
        quiet = record.claimed and not (troubled or record.cancelled_at)
        if not quiet or time.time() - self._written_at(record) > _LAG_SECONDS:
            self._queue.hurry(one.since)
        return row

    def _written_at(self, record: Record) -> float:
        return float(record.state.get("time", time.time())) + (record.skew or 0)

    def _copy(self, one: _Watched, found: dict[str, Any]) -> None:
        root = one.job.replica_folder("")
        for name, start, text in found["pieces"]:
            if _FILE.fullmatch(name):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                data, fd = (
                    base64.b64decode(text),
                    os.open(root / name, os.O_WRONLY | os.O_CREAT, 0o600),
                )
                with open(fd, "wb") as file:
                    file.seek(start)
                    file.write(data)
                one.sizes[name] = max(one.sizes.get(name, 0), start + len(data))
                self._active_at = time.monotonic()
        # What the supervisor has rotated away goes here too, once a newer part has come.
        newer = {name.partition(".")[0] for name, _, _ in found["pieces"]}
        for name in one.sizes.keys() - found["files"]:
            if name.partition(".")[0] in newer:
                (root / name).unlink(missing_ok=True)
                del one.sizes[name]

    def _update(
        self, one: _Watched, record: Record, found: dict[str, Any], row: Row | None, now: float
    ) -> None:
        if record.skew is None:
            skew = time.time() - now
            record.skew = skew if abs(skew) > 2 else 0.0  # less may be only the answer's delay
        if submitted := found["submitted"]:
            record.limit, record.continues = submitted["limit"], submitted["continues"]
            record.slurm_id = record.slurm_id or submitted["id"]
        if (found["claim"] or "").isdigit():
            record.slurm_id, record.claimed = found["claim"], True
        record.output = found["output"] or record.output
        incomplete = found["more"] or found["lagging"]
        if incomplete and _is_over(found):
            return
        if found["state"] and found["state"]["serial"] > record.state.get("serial", 0):
            record.state = found["state"]
        if found["ended"]:
            # Having gone on to a later attempt, it has a verdict on this one, which may be late.
            record.ended = record.over or (found["end_attempt"] or 0) < one.job.attempt
            return
        current = (
            row and row.asked_at > one.since and one.phase[:2] == (record.slurm_id, record.claimed)
        )
        if row and row.state not in FINAL:
            one.alive_at = self._queue.answered_at
            if (row.state, row.reason) == ("COMPLETING", "NodeDown"):
                record.node_down, record.ended_at = True, row.end
        if row and current and not incomplete and _has_ended(record, row, now):
            record.ended, record.slurm_state = True, row.state
            record.dropped = not record.claimed and (
                found["dropped"] or row.reason == "DependencyNeverSatisfied"
            )
            end = row.end if row.state in FINAL else None
            record.ended_at = record.state.get("interrupted") or end or record.ended_at
        elif not found["exists"] and not record.slurm_id and record.stopped_at:
            record.ended = True
        record.waiting = (
            "" if record.claimed else _reasons.waiting(record, row, self._queue.problem)
        )


def _is_over(found: dict[str, Any]) -> bool:
    return bool(found["ended"] or (found["state"] or {}).get("over"))


def _has_ended(record: Record, row: Row, now: float) -> bool:
    if row.state not in FINAL:
        return record.claimed and row.state in ("PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT")
    by_itself = row.state == "COMPLETED" or (row.state, row.reason) == ("FAILED", "NonZeroExitCode")
    expected = by_itself and record.claimed and not record.state.get("interrupted")
    return not (expected and now < (row.end or 0) + _LAG_SECONDS)
