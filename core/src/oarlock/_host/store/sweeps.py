"""Sweeps. Their points are ordinary jobs, which an index finds and counts without reading them.

The table and the indexes are made with a home's first sweep, so its format stays as it is.
"""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from oarlock._host.store import removed
from oarlock._host.store.database import Database
from oarlock._host.store.record import JobRecord, replace
from oarlock._model.job import JobStatus

SWEEP = "json_extract(record, '$.point.sweep')"
REPLACED = "json_extract(record, '$.point.replaced')"
_SCHEMA = (
    """CREATE TABLE sweeps (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, seq INTEGER NOT NULL, record TEXT NOT NULL)""",
    "CREATE INDEX sweeps_by_name ON sweeps (name, seq)",
    f"CREATE INDEX jobs_by_sweep ON jobs ({SWEEP}, status)",
    f"CREATE INDEX jobs_replaced ON jobs ({SWEEP}, status) WHERE {REPLACED}",
)
_OF_SWEEP = f"FROM jobs INDEXED BY jobs_by_sweep WHERE {SWEEP} = ?"
_LIVE = [status for status in JobStatus if not status.final]
HOLDING = [status for status in _LIVE if status not in (JobStatus.QUEUED, JobStatus.SUSPENDED)]


@dataclass(frozen=True, kw_only=True)
class SweepRecord:
    """`seq` is its first job's. `max_submitted` is how many points a runtime may be handed.

    `deleted` counts the points that are gone by their verdict, which still holds.
    """

    id: str
    name: str
    seq: int = 0
    size: int
    max_parallel: int | None = None
    max_submitted: int | None = None
    runtime: str = ""
    queue: str = ""
    user: str = ""
    submitted_at: float = 0.0
    commands: dict[str, Any] = field(default_factory=dict)
    deleted: dict[str, int] = field(default_factory=dict)


class Sweeps:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._query = database.query

    def any(self) -> bool:
        """Whether this home has ever had one."""
        return bool(self._query("SELECT 1 FROM sqlite_master WHERE name = 'sweeps'"))

    def put(self, sweep: SweepRecord) -> None:
        """In the transaction that stores its points."""
        for statement in () if self.any() else _SCHEMA:
            self._query(statement)
        self._query(
            """INSERT INTO sweeps VALUES (?, ?, ?, ?)
            ON CONFLICT (id) DO UPDATE SET record = json_patch(record, excluded.record)""",
            *(sweep.id, sweep.name, sweep.seq, json.dumps(asdict(sweep))),
        )

    def get(self, sweep_id: str) -> SweepRecord | None:
        return next(iter(self._select("WHERE id = ?", sweep_id)), None)

    def find(self, word: str, newer_than: int, user: str | None = None) -> SweepRecord | None:
        """The sweep with that id, else the newest with that name, of that `user` if given."""
        named = """WHERE name = ? AND seq > ? AND ifnull(json_extract(record, '$.user') = ?, 1)
            ORDER BY seq DESC LIMIT 1"""
        return self.get(word) or next(iter(self._select(named, word, newer_than, user)), None)

    def newest(self, finished: int | None) -> list[SweepRecord]:
        """Every live one, and that many finished ones."""
        found = []
        for (sweep_id,) in (
            self._query("SELECT id FROM sweeps ORDER BY seq DESC") if self.any() else ()
        ):
            live = self.is_live(sweep_id)
            if live or finished is None or (finished := finished - 1) >= 0:
                found += self._select("WHERE id = ?", sweep_id)
        return found

    def counts(self, sweep_id: str) -> dict[str, int]:
        """By status, without the points that were replaced."""
        sql = f"SELECT status, count(*) FROM jobs INDEXED BY {{}} WHERE {SWEEP} = ? {{}} GROUP BY 1"
        every = self._query(sql.format("jobs_by_sweep", ""), sweep_id)
        replaced = self._query(sql.format("jobs_replaced", f"AND {REPLACED}"), sweep_id)
        counts = Counter[str]()
        for status, count in (Counter(dict(every)) - Counter(dict(replaced))).items():
            counts[status if status in [*JobStatus] else "pending"] += count  # a newer release's
        return dict(counts)

    def holding(self, sweep_id: str) -> int:
        """How many of its points have been admitted, and have not ended."""
        return int(self._query(f"SELECT count(*) {_with(HOLDING)}", sweep_id)[0][0])

    def is_live(self, sweep_id: str) -> bool:
        return self.any() and bool(self._query(f"SELECT 1 {_with(_LIVE)} LIMIT 1", sweep_id))

    def all_launched(self, sweep_id: str, runtime: str) -> bool:
        """Whether that runtime has every live point."""
        waiting = _with([JobStatus.QUEUED, JobStatus.SUSPENDED])
        unsent = (
            f"{_with(HOLDING)} AND (runtime != ? OR json_extract(record, '$.launched') IS NULL)"
        )
        return not (
            self._query(f"SELECT 1 {waiting} LIMIT 1", sweep_id)
            or self._query(f"SELECT 1 {unsent} LIMIT 1", sweep_id, runtime)
        )

    def points(self, sweep_id: str, as_of: int = 0) -> list[str]:
        """Their ids in order: the latest of each, or the latest whose `seq` is at most `as_of`."""
        sql = f"""SELECT json_extract(record, '$.point.index'), id {_OF_SWEEP}
            AND CASE ?2 WHEN 0 THEN {REPLACED} IS NULL ELSE seq <= ?2 END ORDER BY 1, seq"""
        return [*dict(self._query(sql, sweep_id, as_of)).values()] if self.any() else []

    def last_seq(self, sweep_id: str) -> int:
        """Changes when a point is added or replaced."""
        sql = f"SELECT ifnull(max(seq), 0) {_OF_SWEEP}"
        return int(self._query(sql, sweep_id)[0][0]) if self.any() else 0

    def has_others(self, sweep_id: str, job_id: str) -> bool:
        return bool(self._query(f"SELECT 1 {_OF_SWEEP} AND id != ? LIMIT 1", sweep_id, job_id))

    def note_removal(self, job: JobRecord) -> None:
        """In the transaction that removes a point."""
        if not (job.point and (sweep := self.get(job.point.sweep))):
            return
        if not self.has_others(sweep.id, job.id):
            removed.remember(self._database, "sweeps", sweep.id)
            self._query("DELETE FROM sweeps WHERE id = ?", sweep.id)
        elif not job.point.replaced:
            self.put(replace(sweep, deleted=dict(Counter(sweep.deleted) + Counter([job.status]))))

    def _select(self, where: str, *values: object) -> list[SweepRecord]:
        rows = self._query(f"SELECT record FROM sweeps {where}", *values) if self.any() else ()
        known = {one.name for one in fields(SweepRecord)}
        tables = (json.loads(row[0]) for row in rows)
        return [SweepRecord(**{k: v for k, v in table.items() if k in known}) for table in tables]


def _with(statuses: Collection[JobStatus]) -> str:
    return f"{_OF_SWEEP} AND status IN ({', '.join(repr(str(status)) for status in statuses)})"
