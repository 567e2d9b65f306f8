"""The events of jobs and queues, in the order in which they were committed."""

import json
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from oarlock._host.store.database import Database
from oarlock._host.store.facts import Fact, Facts
from oarlock._host.store.record import JobRecord
from oarlock._host.store.usage import UsageTable
from oarlock._model.job import Event

SUBMITTED = "submitted"  # the message of a job's first event
_COLUMNS = [field.name for field in fields(Event)]
_ABOUT = ("name", "labels", "options", "sweep", "parameters")


class Events:
    def __init__(self, database: Database, facts: Facts) -> None:
        self._database = database
        self._query = database.query
        self._observed = facts.observed
        self._removed = Fact[dict[str, Any]](database, "removed:")

    def add(self, event: Event) -> None:
        values = [getattr(event, column) for column in _COLUMNS[1:]]
        self._query(f"INSERT INTO events VALUES (NULL{', ?' * len(values)})", *values)

    def add_for(self, job: JobRecord, time: float, kind: str, message: str, actor: str) -> None:
        where: dict[str, Any] = {"attempt": job.attempt, "runtime": job.runtime, "queue": job.queue}
        self.add(Event(time=time, type=kind, message=message, job=job.id, actor=actor, **where))

    def read(
        self,
        *,
        job: str | None = None,
        after: int = 0,
        limit: int = -1,
        newest: bool = False,
        of_removed: bool = False,
    ) -> list[Event]:
        """Oldest first. `limit` keeps the oldest, or the `newest`."""
        where, values = ("job = ? AND ", [job]) if job else ("", [])
        if not (job or of_removed):
            where = "(job IS NULL OR EXISTS (SELECT 1 FROM jobs WHERE jobs.id = job)) AND "
        sql = f"SELECT * FROM events WHERE {where}id > ? ORDER BY id {'DESC' * newest} LIMIT ?"
        rows = self._query(sql, *values, after, limit)[:: -1 if newest else 1]
        return [Event(**dict(zip(_COLUMNS, row, strict=True))) for row in rows]

    def jobs_since(self, after: int) -> list[str]:
        sql = "SELECT job FROM events NOT INDEXED WHERE id > ? AND job IS NOT NULL"
        return [row[0] for row in self._query(sql, after)]

    def last_id(self) -> int:
        return int(self._query("SELECT ifnull(max(id), 0) FROM events")[0][0])

    def first_active_id(self) -> int:
        """Where the history of the jobs that need a controller begins."""
        sql = "SELECT min(id) FROM events WHERE job IN (SELECT id FROM jobs WHERE active)"
        return int(self._query(sql)[0][0] or self.last_id() + 1)

    def about(self, job_id: str) -> dict[str, Any]:
        """What observers are told of a job, even one that has been removed."""
        sql = "SELECT json_extract(record, '$.spec', '$.point') FROM jobs WHERE id = ?"
        for (text,) in self._query(sql, job_id):
            spec, point = json.loads(text)
            spec = {"name": "job", **spec, "sweep": None, **(point or {})}
            break
        else:
            spec = self._removed.get(job_id) or {}
        return {key: spec[key] for key in _ABOUT if key in spec}

    def remove_for(self, job_id: str) -> None:
        """Just before the job goes. Those that an observer has yet to see stay, hidden."""
        UsageTable(self._database).complete([job_id])  # an older job's usage is read from them
        seen = self._query("SELECT min(0 + value) FROM meta WHERE key GLOB 'observed:*'")[0][0]
        self._query("DELETE FROM events WHERE job = ? AND id <= ifnull(?, id)", job_id, seen)
        if seen is not None and self._query("SELECT 1 FROM events WHERE job = ?", job_id):
            self._removed.set(self.about(job_id), job_id)

    def forget_removed(self, observers: Collection[str]) -> None:
        """Drop the events of removed jobs, once these observers have had them."""
        for (key,) in self._query("SELECT key FROM meta WHERE key GLOB 'removed:*'"):
            job_id = key.removeprefix("removed:")
            seen = min((self._observed.get(name) or 0 for name in observers), default=1 << 62)
            with self._database.transaction():
                if not self._query("SELECT 1 FROM events WHERE job = ? AND id > ?", job_id, seen):
                    self._query("DELETE FROM events WHERE job = ?", job_id)
                    self._query("DELETE FROM meta WHERE key = ?", key)
