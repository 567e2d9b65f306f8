"""What each attempt held, and from when to when. These rows outlast their jobs.

The table is made when a home first needs it, so its format stays as it is. An attempt that an
older Oarlock ended has no row until a report is made, or its job is removed.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from oarlock._host.store.database import Database
from oarlock._model.resources import Resources

_SCHEMA = """CREATE TABLE IF NOT EXISTS usage (
    job TEXT NOT NULL, attempt INTEGER NOT NULL, user TEXT NOT NULL, queue TEXT NOT NULL,
    gpus REAL NOT NULL, cpus REAL NOT NULL, start REAL NOT NULL, end REAL NOT NULL,
    PRIMARY KEY (job, attempt)) WITHOUT ROWID"""
_UNRECORDED = "NOT EXISTS (SELECT 1 FROM usage WHERE usage.job = a.job AND attempt = a.number)"
_OLD_ATTEMPTS = """SELECT a.job, a.number, a.record,
    json_extract(jobs.record, '$.user', '$.spec.roles'),
    ifnull((SELECT queue FROM events WHERE job = a.job AND attempt = a.number ORDER BY id), queue),
    (SELECT max(time) FROM events WHERE job = a.job AND attempt = a.number AND type IN (
        'restarting', 'scaling', 'terminating', 'succeeded', 'failed', 'terminated'))
    FROM json_each(?) CROSS JOIN attempts AS a ON a.job = value JOIN jobs ON jobs.id = a.job"""


class Holding(NamedTuple):
    """`start` and `end` are equal for an attempt that never ran."""

    job: str
    attempt: int
    user: str
    queue: str
    gpus: float
    cpus: float
    start: float
    end: float


def counted(roles: Iterable[tuple[Resources, int, int]]) -> tuple[float, float]:
    """GPUs and CPUs, from each role's requests, processes and replicas.

    A role that asks for no CPU counts one for each process, which is what Slurm would give it.
    """
    gpus = cpus = 0.0
    for resources, processes, size in roles:
        cards = (n for name, n in resources.milli.items() if _is_gpu(name))
        gpus += size * sum(cards) / 1000
        cpus += size * (resources.cpu or processes)
    return gpus, cpus


def _is_gpu(resource: str) -> bool:
    return resource.rpartition("/")[2] == "gpu"


class UsageTable:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._query = database.query

    def add(self, holdings: Iterable[Holding]) -> None:
        """An attempt that has a row keeps it."""
        with self._database.transaction():
            self._query(_SCHEMA)
            for holding in holdings:
                self._query("INSERT OR IGNORE INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *holding)

    def cut(self, job_id: str, attempt: int, end: float) -> None:
        """That attempt held nothing after `end`."""
        if self._exists():
            sql = "UPDATE usage SET end = max(start, ?3) WHERE job = ?1 AND attempt = ?2"
            self._query(f"{sql} AND end > ?3", job_id, attempt, end)

    def totals(self, since: float, until: float) -> list[tuple[str, str, float, float]]:
        """GPU-seconds and CPU-seconds, by user and queue."""
        sql = """SELECT user, queue, total(gpus * seconds), total(cpus * seconds)
            FROM (SELECT *, min(end, ?2) - max(start, ?1) AS seconds FROM usage)
            WHERE seconds > 0 GROUP BY 1, 2"""
        return self._query(sql, since, until) if self._exists() else []

    def unrecorded_jobs(self) -> list[str]:
        """Those that have an attempt which is over, and has no row."""
        sql = f"SELECT DISTINCT job FROM attempts AS a WHERE {self._unrecorded()}"
        return [row[0] for row in self._query(sql)]

    def unrecorded(self, job_ids: Iterable[str]) -> list[Holding]:
        """The rows that these jobs lack, worked out from their attempts and events."""
        sql = f"{_OLD_ATTEMPTS} WHERE {self._unrecorded()}"
        return [_old_holding(*row) for row in self._query(sql, json.dumps([*job_ids]))]

    def complete(self, job_ids: Iterable[str]) -> None:
        """Add the rows that these jobs lack."""
        if found := self.unrecorded(job_ids):
            self.add(found)

    def _unrecorded(self) -> str:
        return _UNRECORDED if self._exists() else "1"

    def _exists(self) -> bool:
        return bool(self._query("SELECT 1 FROM sqlite_master WHERE name = 'usage'"))


def _old_holding(
    job_id: str, number: int, record: str, about: str, queue: str, ended_at: float | None
) -> Holding:
    attempt, (user, roles) = json.loads(record), json.loads(about)
    ran = [replica for replica in attempt["replicas"] if replica.get("started_at")]
    start = min((replica["started_at"] for replica in ran), default=0.0)
    end = max([start, *(replica.get("finished_at") or ended_at or start for replica in ran)])
    amounts = counted(_old_role(roles[name], size) for name, size in attempt["sizes"].items())
    return Holding(job_id, number, user or "", queue, *amounts, start, end)


def _old_role(keys: Mapping[str, Any], size: int) -> tuple[Resources, int, int]:
    requests = keys.get("resources", {}).items()
    wanted = {name: amount for name, amount in requests if name == "cpu" or _is_gpu(name)}
    return Resources(wanted), keys.get("processes", 1), size
