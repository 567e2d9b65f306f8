"""Slurm's view of all our jobs, from one query at a time and at most six a minute."""

import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from oarlock import OarlockError
from oarlock_slurm._login_node import LoginNode

# A token bucket. Routine queries leave one token for when something has just happened.
_SECONDS_PER_QUERY = 15.0
_BURST = 2
_SETTLE_SECONDS = 1.0
_ACCOUNTING_TRIES = 3
FORGOTTEN = "FORGOTTEN"
# Any other state, even one that we do not know, is alive.
FINAL = {
    *("COMPLETED", "FAILED", "OUT_OF_MEMORY", "CANCELLED", "TIMEOUT", "DEADLINE"),
    *("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", FORGOTTEN),
}


class Row(NamedTuple):
    """`start` and `end` are by the cluster's clock, and `asked_at` by our monotonic one."""

    state: str
    asked_at: float
    reason: str = ""
    start: float | None = None
    end: float | None = None

    @classmethod
    def of(cls, fields: Mapping[str, str], asked_at: float) -> "Row":
        times = (fields.get(key, "") for key in ("start", "end"))
        start, end = (float(text) if text.isdigit() else None for text in times)
        state = fields["state"].partition(" ")[0]  # as in "CANCELLED by 1000"
        return cls(state, asked_at, fields.get("reason", ""), start, end)


class Queue:
    """`answered_at` is when Slurm last answered, and `problem` why the last query failed."""

    def __init__(self, login: LoginNode) -> None:
        self._login = login
        self._lock = threading.Lock()
        self._rows: dict[str, Row] = {}
        self._accounted: dict[str, Row] = {}
        self._forgotten: set[str] = set()
        self._tries = Counter[str]()
        self._asked_at = self._urgent_since = 0.0
        self._spent_until = time.monotonic() - _SECONDS_PER_QUERY * _BURST
        self._began = time.monotonic()
        self.answered_at = 0.0
        self.problem = ""

    def row(self, slurm_id: str, known_since: float, *, ask_accounting: bool) -> Row | None:
        """None until a query has told. Only one made since `known_since` can say it is gone."""
        with self._lock:
            if slurm_id in self._rows or self._asked_at <= known_since:
                return self._rows.get(slurm_id)
            if ask_accounting and slurm_id not in self._accounted:
                self._forgotten.add(slurm_id)
                return None
            return self._accounted.get(slurm_id, Row(FORGOTTEN, self._asked_at))

    def hurry(self, since: float) -> None:
        """Something has happened that a query made before `since` cannot show."""
        self._urgent_since = max(self._urgent_since, since)

    def refresh_if_due(self) -> bool:
        now = time.monotonic()
        tokens = min(_BURST, (now - self._spent_until) / _SECONDS_PER_QUERY)
        urgent = self._asked_at < self._urgent_since + _SETTLE_SECONDS <= now or self._forgotten
        routine = tokens >= _BURST and now > self._began + _SECONDS_PER_QUERY
        if not (routine or (urgent and tokens >= 1)):
            return False
        self._spent_until = now - (tokens - 1) * _SECONDS_PER_QUERY
        try:
            self._ask_accounting(now) if self._forgotten else self._ask_controller(now)
            self.problem = ""
        except OarlockError as error:
            self.problem = str(error)
        return True

    def _ask_controller(self, now: float) -> None:
        rows = self._login.call("queue")
        with self._lock:
            self._rows, self._asked_at = {row["id"]: Row.of(row, now) for row in rows}, now
            self.answered_at = time.time()

    def _ask_accounting(self, now: float) -> None:
        """These jobs are gone for certain. Accounting only adds why, so it gets a few tries."""
        with self._lock:
            ids, self._forgotten = sorted(self._forgotten), set()
        self._tries.update(ids)
        unknown = Row(FORGOTTEN, now)
        self._accounted |= {one: unknown for one in ids if self._tries[one] >= _ACCOUNTING_TRIES}
        found = {row["id"]: Row.of(row, now) for row in self._login.call("accounts", ids=ids)}
        for one in ids:
            self._accounted[one] = (
                found[one] if found.get(one, unknown).state in FINAL - {FORGOTTEN} else unknown
            )
