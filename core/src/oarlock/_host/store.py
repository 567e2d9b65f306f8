"""Jobs, attempts and events in the database: the truth about intent."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from oarlock._host.database import Database
from oarlock._host.record import ID_LETTERS, AttemptRecord, JobRecord
from oarlock._host.record_format import dump_attempt, dump_job, load_attempt, load_job
from oarlock._model.errors import InputError, NotFoundError, OarlockError, quote
from oarlock._model.job import Event, JobStatus
from oarlock._model.options import as_text

_EVENT_COLUMNS = [field.name for field in fields(Event)]
_Record = TypeVar("_Record")
_STATUSES = {status.value for status in JobStatus}


class StaleError(Exception):
    """What a decision was based on has changed; read again and decide again."""


class Store(Database):
    _home_id: str | None = None

    # Facts about the home

    def get_meta(self, key: str) -> Any:
        # A host asks for this under its own lock, which a thread in a transaction may want.
        if key == "home_id" and self._home_id:
            return self._home_id
        rows = self.query("SELECT value FROM meta WHERE key = ?", key)
        value = json.loads(rows[0][0]) if rows else None
        if key == "home_id":
            self._home_id = value
        return value

    def set_meta(self, key: str, value: object) -> None:
        if self.get_meta(key) != value:
            self.query("INSERT OR REPLACE INTO meta VALUES (?, ?)", key, json.dumps(value))

    # Requests that must take effect only once

    def request(self, key: str) -> tuple[str, list[str]] | None:
        """The digest of the request that had this key, and the jobs that it made."""
        found = self.get_meta(f"request:{key}")
        return (found["digest"], found["jobs"]) if found else None

    def add_request(self, key: str, digest: str, jobs: list[str], time: float) -> None:
        self.set_meta(f"request:{key}", {"digest": digest, "jobs": jobs, "time": time})
        # Sorted by age, so that forgetting reads only what it removes.
        self.set_meta(f"requested:{time:015.3f}:{key}", f"request:{key}")

    def forget_requests(self, before: float) -> None:
        old = "FROM meta WHERE key > 'requested:' AND key < ?"
        limit = f"requested:{before:015.3f}"
        if self.query(f"SELECT 1 {old} LIMIT 1", limit):
            with self.transaction():
                keys = f"SELECT json_extract(value, '$') {old}"
                self.query(f"DELETE FROM meta WHERE key IN ({keys})", limit)
                self.query(f"DELETE {old}", limit)

    # Jobs

    def insert(self, job: JobRecord, environment: Mapping[str, str]) -> JobRecord:
        with self.transaction():
            job = replace(job, seq=self.query("SELECT ifnull(max(seq), 0) + 1 FROM jobs")[0][0])
            values = (job.seq, job.id, job.spec.name, job.runtime, *_changing_columns(job))
            self.query(f"INSERT INTO jobs VALUES ({', '.join('?' * len(values))})", *values)
            variables = json.dumps(dict(environment))
            self.query("INSERT INTO environments VALUES (?, ?)", job.id, variables)
        return job

    def save(self, job: JobRecord) -> JobRecord:
        """Write a changed record, unless someone else has changed it since it was read."""
        if not job.state_known:
            raise OarlockError(f"{job.id} was not changed: it {job.needs_newer}")
        with self.transaction():
            if self.version(job.id) != job.version:
                raise StaleError(job.id)
            job = replace(job, version=job.version + 1)
            self.query(
                """UPDATE jobs SET queue = ?, status = ?, priority = ?, live = ?, active = ?,
                held = ?, expires_at = ?, version = ?, record = ? WHERE seq = ?""",
                *_changing_columns(job),
                job.seq,
            )
            if job.status.final:
                self.query("DELETE FROM environments WHERE job = ?", job.id)
        return job

    def remove(self, job_id: str) -> None:
        """Its events that an observer has yet to see stay, hidden, until `forget_removed`."""
        with self.transaction():
            self.query("DELETE FROM jobs WHERE id = ?", job_id)
            for table in ("environments", "attempts"):
                self.query(f"DELETE FROM {table} WHERE job = ?", job_id)
            seen = self.query("SELECT min(0 + value) FROM meta WHERE key GLOB 'observed:*'")[0][0]
            self.query("DELETE FROM events WHERE job = ? AND id <= ifnull(?, id)", job_id, seen)
            if seen is not None and self.query("SELECT 1 FROM events WHERE job = ?", job_id):
                self.set_meta(f"removed:{job_id}", job_id)

    def forget_removed(self, observers: Collection[str]) -> None:
        """Drop the events of removed jobs, once these observers have had them."""
        for key, value in self.query("SELECT * FROM meta WHERE key GLOB 'removed:*'"):
            cursors = (self.get_meta(f"observed:{name}") or 0 for name in observers)
            job_id, seen = json.loads(value), min(cursors, default=1 << 62)
            with self.transaction():
                if not self.query("SELECT 1 FROM events WHERE job = ? AND id > ?", job_id, seen):
                    self.query("DELETE FROM events WHERE job = ?", job_id)
                    self.query("DELETE FROM meta WHERE key = ?", key)

    def live_installations(self) -> set[str]:
        sql = """SELECT DISTINCT ifnull(json_extract(record, '$.installation'), '') FROM jobs
            INDEXED BY jobs_live WHERE live"""
        return {row[0] for row in self.query(sql)}

    def version(self, job_id: str) -> int | None:
        rows = self.query("SELECT version FROM jobs WHERE id = ?", job_id)
        return rows[0][0] if rows else None

    def get(self, job_id: str) -> JobRecord | None:
        return next(iter(self._select("id = ?", job_id)), None)

    def find(self, id_or_name: str) -> JobRecord:
        """The job with that id, else the newest with that name, else one whose id so begins."""
        key = id_or_name.encode(errors="replace").decode()
        found = self._select("id = ?", key) or self._select(
            "name = ? ORDER BY seq DESC LIMIT 1", key
        )
        return found[0] if found else self._by_prefix(key)

    def _by_prefix(self, start: str) -> JobRecord:
        """It must reach the id's random part, or a misspelt name could mean another job."""
        where = "id > ? AND id < ? || '~' AND length(id) - ? < length(?) LIMIT 6"
        found = self._select(where, start, start, ID_LETTERS, start)
        if not found:
            raise NotFoundError(f"no job has the id or name {quote(start)}; see `oarlock list`")
        if len(found) > 1:
            ids = ", ".join(job.id for job in found[:5]) + ", ..." * (len(found) > 5)
            raise InputError(f"{quote(start)} begins several ids ({ids}); give more of it")
        return found[0]

    def page(
        self,
        *,
        statuses: Collection[JobStatus] = (),
        queue: str | None = None,
        runtime: str | None = None,
        labels: Mapping[str, str] | None = None,
        user: str | None = None,
        name: str | None = None,
        search: str | None = None,
        before: int | None = None,
        limit: int | None = None,
    ) -> list[JobRecord]:
        """Newest first."""
        where = ["seq < ?"]
        values: list[object] = [before or 1 << 62]
        for test, value in (
            ("queue = ?", queue),
            ("runtime = ?", runtime),
            ("name = ?", name),
            ("instr(lower(id || ' ' || name), lower(?))", search),
            ("ifnull(json_extract(record, '$.user'), '') = ?", user),
        ):
            if value is not None:
                where.append(test)
                values.append(as_text(value))
        for label in (labels or {}).items():
            where.append(
                "EXISTS (SELECT 1 FROM json_each(record, '$.spec.labels')"
                " WHERE key = ? AND value = ?)"
            )
            values += map(as_text, label)
        most = -1 if limit is None else limit
        # One short index scan per status; `status IN (...)` would sort every match.
        matches = f"SELECT seq, record FROM jobs WHERE {' AND '.join(where)}"
        newest = "ORDER BY seq DESC LIMIT ?"
        with self.transaction(write=False):
            if statuses:
                sql = f"{matches} AND status = ? {newest}"
                names = {*statuses, *self._newer_statuses(statuses)}
                rows = [row for one in names for row in self.query(sql, *values, one, most)]
            else:
                rows = self.query(f"{matches} {newest}", *values, most)
        return [self._parse(load_job, record) for _, record in sorted(rows, reverse=True)[:limit]]

    def _newer_statuses(self, wanted: Collection[JobStatus]) -> list[str]:
        """Statuses that this release lacks. Their jobs are listed as pending, or as terminated."""
        found, name = [], ""
        # One index probe for each distinct status.
        while name := self.query("SELECT min(status) FROM jobs WHERE status > ?", name)[0][0]:
            if name not in _STATUSES:
                [job] = self._select("status = ? LIMIT 1", name)
                found += [name] * (job.status in wanted)
        return found

    def census(self) -> list[tuple[str, str, JobStatus, int, float | None]]:
        rows = self.query(
            """SELECT runtime, queue, status, count(*),
            min(CASE status WHEN 'queued' THEN json_extract(record, '$.waiting_since') END)
            FROM jobs GROUP BY 1, 2, 3"""
        )
        return [(r[0], r[1], JobStatus(r[2]), r[3], r[4]) for r in rows if r[2] in _STATUSES]

    def active_ids(self, *, queued: bool = True) -> list[str]:
        """Oldest first."""
        where = "active" if queued else "active AND status != 'queued'"
        sql = f"SELECT id FROM jobs INDEXED BY jobs_active WHERE {where} ORDER BY +seq"
        return [row[0] for row in self.query(sql)]

    def only_holders(self, runtime: str) -> bool:
        """Whether the runtime has jobs that need a driver, and none of them is queued."""
        sql = """SELECT max(status = 'queued') FROM jobs INDEXED BY jobs_active
            WHERE active AND runtime = ?"""
        return bool(self.query(sql, runtime)[0][0] == 0)

    def active_versions(self, runtime: str) -> list[tuple[str, int]]:
        return self.query("SELECT id, version FROM jobs WHERE active AND runtime = ?", runtime)

    def active_runtimes(self) -> list[str]:
        sql = "SELECT DISTINCT runtime FROM jobs INDEXED BY jobs_active WHERE active"
        return [row[0] for row in self.query(sql)]

    def is_active(self, job_id: str) -> bool:
        return bool(self.query("SELECT 1 FROM jobs WHERE id = ? AND active", job_id))

    def any_live(self) -> bool:
        return bool(self.query("SELECT 1 FROM jobs INDEXED BY jobs_live WHERE live LIMIT 1"))

    def any_active(self) -> bool:
        return bool(self.query("SELECT 1 FROM jobs INDEXED BY jobs_active WHERE active LIMIT 1"))

    def line(self, runtime: str, queue: str) -> list[int]:
        """The `seq` of each queued job of a queue, next first."""
        rows = self.query(
            """SELECT seq FROM jobs WHERE live AND runtime = ? AND queue = ? AND status = 'queued'
            ORDER BY priority DESC, seq""",
            runtime,
            queue,
        )
        return [row[0] for row in rows]

    def expired(self, now: float) -> list[JobRecord]:
        found = self._select("expires_at IS NOT NULL AND expires_at <= ?", now)
        return [job for job in found if not job.needs_newer]

    def environment(self, job_id: str) -> dict[str, str]:
        rows = self.query("SELECT variables FROM environments WHERE job = ?", job_id)
        return json.loads(rows[0][0]) if rows else {}

    def _select(self, where: str, *values: object) -> list[JobRecord]:
        rows = self.query(f"SELECT record FROM jobs WHERE {where}", *values)
        return [self._parse(load_job, row[0]) for row in rows]

    def _parse(self, load: Callable[[str], _Record], text: str) -> _Record:
        try:
            return load(text)
        except ValueError:
            raise self._damaged("a job's record cannot be read") from None

    # Attempts that are over

    def add_attempt(self, job_id: str, attempt: AttemptRecord) -> None:
        record = dump_attempt(attempt)
        self.query("INSERT INTO attempts VALUES (?, ?, ?)", job_id, attempt.number, record)

    def attempt(self, job_id: str, number: int) -> AttemptRecord | None:
        rows = self.query(
            "SELECT record FROM attempts WHERE job = ? AND number = ?", job_id, number
        )
        return self._parse(load_attempt, rows[0][0]) if rows else None

    # Events

    def add_event(self, event: Event) -> None:
        values = [getattr(event, column) for column in _EVENT_COLUMNS[1:]]
        self.query(f"INSERT INTO events VALUES (NULL{', ?' * len(values)})", *values)

    def add_job_event(
        self, job: JobRecord, time: float, kind: str, message: str, actor: str = ""
    ) -> None:
        self.add_event(
            Event(
                time=time,
                type=kind,
                message=message,
                job=job.id,
                attempt=job.attempt,
                runtime=job.runtime,
                queue=job.queue,
                actor=actor,
            )
        )

    def events(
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
        rows = self.query(sql, *values, after, limit)[:: -1 if newest else 1]
        return [Event(**dict(zip(_EVENT_COLUMNS, row, strict=True))) for row in rows]

    def first_active_event_id(self) -> int:
        """Where the history of the jobs that need a driver begins."""
        sql = "SELECT min(id) FROM events WHERE job IN (SELECT id FROM jobs WHERE active)"
        return int(self.query(sql)[0][0] or self.last_event_id() + 1)

    def last_event_id(self) -> int:
        return int(self.query("SELECT ifnull(max(id), 0) FROM events")[0][0])


def _changing_columns(job: JobRecord) -> tuple[object, ...]:
    return (
        job.queue,
        str(job.status),
        job.spec.priority,
        not job.status.final,
        job.active,
        json.dumps(dict(job.held().milli)) if job.holding else None,
        job.expires_at,
        job.version,
        dump_job(job),
    )
