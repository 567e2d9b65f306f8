"""Jobs in the database. It is the truth about what users want; runtimes know what exists."""

import json
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock._host.store import removed
from oarlock._host.store.database import Database
from oarlock._host.store.events import Events
from oarlock._host.store.facts import Facts
from oarlock._host.store.listing import USER, Cursor, Listing, caseless
from oarlock._host.store.peek import peek_job
from oarlock._host.store.record import ID_LETTERS, AttemptRecord, JobRecord, replace
from oarlock._host.store.sweeps import HOLDING, SWEEP, SweepRecord, Sweeps
from oarlock._model.errors import InputError, NotFoundError, OarlockError, quote
from oarlock._model.job import JobStatus
from oarlock._model.text import as_text

if TYPE_CHECKING:
    from oarlock._host.store.record_format import RecordFormat

_INPUT = "json_extract(record, '$.after[0].id')"
_OUTPUT_OF = "json_extract(record, '$.output_of')"
# Made with the first job that needs them, as the index of sweeps is.
_BY_INPUT = f"""CREATE INDEX IF NOT EXISTS jobs_by_input ON jobs ({_INPUT})
    WHERE live AND {_INPUT} IS NOT NULL"""
_BY_OUTPUT = f"""CREATE INDEX IF NOT EXISTS jobs_by_output ON jobs ({_OUTPUT_OF})
    WHERE {_OUTPUT_OF} IS NOT NULL"""
# Any other queued job concerns only admission.
_NEEDS_LOOK = """(status != 'queued' OR json_extract(record, '$.wish') IS NOT NULL
    OR json_extract(record, '$.spec.pending_timeout') IS NOT NULL)"""
_HOLDING = ", ".join(f"'{status}'" for status in HOLDING)
_STATUSES = {status.value for status in JobStatus}


class StaleError(Exception):
    """What a decision was based on has changed; read again and decide again."""


class Store(Database):
    """Jobs and their past attempts, with `facts`, `events` and `sweeps` beside them.

    With `peek`, a method returns records that are quick to read, but only fit to be shown.
    """

    def __init__(self, path: Path, *, durable: bool = True) -> None:
        super().__init__(path, durable=durable)
        self.facts = Facts(self)
        self.events = Events(self, self.facts)
        self.sweeps = Sweeps(self)

    def _open(self) -> None:
        super()._open()
        assert self._db
        self._db.create_function("caseless", 1, caseless, deterministic=True)

    # Jobs

    def next_seq(self) -> int:
        return int(self.query("SELECT ifnull(max(seq), 0) + 1 FROM jobs")[0][0])

    def insert(self, job: JobRecord, environment: Mapping[str, str] | None) -> JobRecord:
        """With no `environment`, an earlier job of its batch has stored that."""
        with self.transaction():
            job = replace(job, seq=self.next_seq())
            values = (job.seq, job.id, job.spec.name, job.runtime, *_changing_columns(job))
            self.query(f"INSERT INTO jobs VALUES ({', '.join('?' * len(values))})", *values)
            for statement in [_BY_INPUT] * bool(job.after) + [_BY_OUTPUT] * bool(job.output_of):
                self.query(statement)
            if environment is not None:
                row = (_environment_key(job), json.dumps(dict(environment)))
                self.query("INSERT OR REPLACE INTO environments VALUES (?, ?)", *row)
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
            if job.status.final and not job.point:
                self.query("DELETE FROM environments WHERE job = ?", job.id)
            elif job.status.final and job.point and not self.sweeps.is_live(job.point.sweep):
                self.query("DELETE FROM environments WHERE job GLOB ?", f"{job.point.sweep}/*")
        return job

    def remove(self, job_id: str) -> None:
        with self.transaction():
            self.events.remove_for(job_id)
            removed.remember(self, "jobs", job_id)
            self.query("DELETE FROM jobs WHERE id = ?", job_id)
            for table in ("environments", "attempts"):
                self.query(f"DELETE FROM {table} WHERE job = ?", job_id)

    def live_installations(self) -> set[str]:
        sql = """SELECT DISTINCT ifnull(json_extract(record, '$.installation'), '') FROM jobs
            INDEXED BY jobs_live WHERE live"""
        return {row[0] for row in self.query(sql)}

    def version(self, job_id: str) -> int | None:
        rows = self.query("SELECT version FROM jobs WHERE id = ?", job_id)
        return rows[0][0] if rows else None

    def status(self, job_id: str) -> str | None:
        rows = self.query("SELECT status FROM jobs WHERE id = ?", job_id)
        return rows[0][0] if rows else None

    def get(self, job_id: str, *, peek: bool = False) -> JobRecord | None:
        return next(iter(self._select("id = ?", job_id, peek=peek)), None)

    def find(self, id_or_name: str, *, peek: bool = False) -> JobRecord:
        """The job with that id, else the newest with that name, else one whose id so begins."""
        start = id_or_name.encode(errors="replace").decode()
        if found := self._select("id = ?", start, peek=peek):
            return found[0]
        if sweep := self.find_sweep(start):
            points = f"{sweep.name}-0, or another that `oarlock list {sweep.id}` shows"
            raise NotFoundError(f"{quote(start)} is a sweep; name one of its jobs: {points}")
        if found := self._select("name = ? ORDER BY seq DESC LIMIT 1", start, peek=peek):
            return found[0]
        # It must reach the id's random part, or a misspelt name could mean another job.
        where = "id > ? AND id < ? || '~' AND length(id) - ? < length(?) LIMIT 6"
        found = self._select(where, start, start, ID_LETTERS, start, peek=peek)
        if not found:
            raise NotFoundError(f"no job has the id or name {quote(start)}; see `oarlock list`")
        if len(found) > 1:
            ids = ", ".join(job.id for job in found[:5]) + ", ..." * (len(found) > 5)
            raise InputError(f"{quote(start)} begins several ids ({ids}); give more of it")
        return found[0]

    def find_sweep(self, id_or_name: str) -> SweepRecord | None:
        """None also if a newer job has that name."""
        name = id_or_name.encode(errors="replace").decode()
        [(seq,)] = self.query("SELECT ifnull(max(seq), 0) FROM jobs WHERE name = ?", name)
        return self.sweeps.find(name, seq)

    def page(
        self,
        *,
        statuses: Collection[JobStatus] = (),
        labels: Mapping[str, str | None] | None = None,
        before: str | None = None,
        limit: int | None = None,
        fold: bool = False,
        **filters: str | None,
    ) -> list[JobRecord]:
        """As `Client.list`, but `user` must match exactly. Only fit to be shown."""
        with self.transaction(write=False):
            has_sweeps = (fold or filters.get("sweep") is not None) and self.sweeps.any()
            statuses = statuses or [*JobStatus] * has_sweeps  # their index needs a status
            names = {*statuses, *self._newer_statuses(statuses)} if statuses else set()
            listing = Listing(self, names, labels or {}, filters, has_sweeps=has_sweeps, fold=fold)
            records = listing.records(self._cursor(before) if before else None, limit)
        return [self._load(record, peek=True) for record in records]

    def _cursor(self, word: str) -> Cursor:
        word = word.encode(errors="replace").decode()
        if self.version(word) is None and (gone := removed.recall(self, word)):
            name, seq, sweep = gone
        else:
            job = self.find(word, peek=True)
            word, name, seq = job.id, job.spec.name, job.seq
            sweep = job.point.sweep if job.point else None
        return Cursor(word, name, seq, self._sweep_cursor(sweep) if sweep else None)

    def _sweep_cursor(self, sweep_id: str) -> Cursor | None:
        if sweep := self.sweeps.get(sweep_id):
            return Cursor(sweep_id, sweep.name, sweep.seq)
        gone = removed.recall(self, sweep_id)
        return Cursor(sweep_id, *gone[:2]) if gone else None

    def has_user(self, user: str) -> bool:
        sql = f"SELECT 1 FROM jobs WHERE {USER} = ? ORDER BY seq DESC LIMIT 1"
        return bool(self.query(sql, as_text(user)))

    def holdings(self, runtime: str) -> list[tuple[str, str, str]]:
        """Of each job that holds resources, oldest first: its id, its queue and JSON amounts."""
        sql = f"""SELECT id, queue, held FROM jobs INDEXED BY jobs_by_status
            WHERE status IN ({_HOLDING}) AND runtime = ? AND held IS NOT NULL ORDER BY +seq"""
        return self.query(sql, runtime)

    def holders_of_user(self, user: str) -> set[str]:
        sql = f"""SELECT id FROM jobs INDEXED BY jobs_by_status
            WHERE status IN ({_HOLDING}) AND {USER} = ?"""
        return {row[0] for row in self.query(sql, user)}

    def _newer_statuses(self, wanted: Collection[JobStatus]) -> list[str]:
        """Statuses that this release lacks. Their jobs are listed as pending, or as terminated."""
        found, name = [], ""
        # One index probe for each distinct status.
        while name := self.query("SELECT min(status) FROM jobs WHERE status > ?", name)[0][0]:
            if name not in _STATUSES:
                [job] = self._select("status = ? LIMIT 1", name, peek=True)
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
        """Oldest first. Queued ones count only if they have a request or a deadline."""
        where = f"active AND {_NEEDS_LOOK}" if queued else "active AND status != 'queued'"
        sql = f"SELECT id FROM jobs INDEXED BY jobs_active WHERE {where} ORDER BY +seq"
        return [row[0] for row in self.query(sql)]

    def needs_look(self, job_id: str) -> bool:
        """Whether `active_ids` would have it."""
        sql = f"SELECT 1 FROM jobs WHERE id = ? AND active AND {_NEEDS_LOOK}"
        return bool(self.query(sql, job_id))

    def only_holders(self, runtime: str) -> bool:
        """Whether the runtime has jobs that need a controller, and none of them is queued."""
        sql = """SELECT max(status = 'queued') FROM jobs INDEXED BY jobs_active
            WHERE active AND runtime = ?"""
        return bool(self.query(sql, runtime)[0][0] == 0)

    def active_versions(
        self, runtime: str, among: Collection[str] | None = None
    ) -> list[tuple[str, int]]:
        if among is None:
            return self.query("SELECT id, version FROM jobs WHERE active AND runtime = ?", runtime)
        sql = """SELECT jobs.id, version FROM json_each(?) CROSS JOIN jobs ON jobs.id = value
            WHERE active AND runtime = ?"""
        return self.query(sql, json.dumps([*among]), runtime)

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
        """Without the points of live sweeps, and what live jobs come after."""
        sql = f"SELECT id, {SWEEP} FROM jobs WHERE expires_at IS NOT NULL AND expires_at <= ?"
        if not (rows := self.query(sql, now)):
            return []
        needed = {row[2] for row in self.live_dependencies()}
        needed |= {
            sweep for sweep in {row[1] for row in rows} if sweep and self.sweeps.is_live(sweep)
        }
        jobs = (self.get(row[0]) for row in rows if needed.isdisjoint(row))
        return [job for job in jobs if job and not job.needs_newer]

    def many_expired(self, now: float) -> bool:
        sql = (
            "SELECT 1 FROM jobs WHERE expires_at IS NOT NULL AND expires_at <= ? LIMIT 1 OFFSET 99"
        )
        return bool(self.query(sql, now))

    def readers_of(self, dependency: str) -> list[str]:
        """A live job that has that job or sweep as its input and is not being stopped, if any."""
        sql = f"""SELECT id FROM jobs INDEXED BY jobs_by_input WHERE {_INPUT} = ? AND live
            AND ifnull(json_extract(record, '$.wish'), 'suspend') = 'suspend' LIMIT 1"""
        known = self.query("SELECT 1 FROM sqlite_master WHERE name = 'jobs_by_input'")
        return [row[0] for row in self.query(sql, dependency)] if known else []

    def live_dependencies(self) -> list[tuple[str, str | None, str]]:
        """Each live job, its sweep, and a job or sweep that it comes after."""
        sql = f"""SELECT jobs.id, {SWEEP}, json_extract(value, '$.id')
            FROM jobs INDEXED BY jobs_live, json_each(record, '$.after') WHERE live"""
        return self.query(sql)

    def sharing_output(self, job: JobRecord) -> list[JobRecord]:
        """The other jobs that have its output folder, since one resumed another."""
        if not (job.resumed or job.output_of):
            return []
        first = job.output_of or job.id
        found = self._select(f"id = ? OR {_OUTPUT_OF} = ?", first, first, peek=True)
        return [other for other in found if other.id != job.id]

    def environment(self, job: JobRecord) -> dict[str, str]:
        sql = "SELECT variables FROM environments WHERE job = ?"
        rows = self.query(sql, _environment_key(job))
        return json.loads(rows[0][0]) if rows else {}

    def ids_with_deadlines(self) -> list[str]:
        return [row[0] for row in self.query("SELECT id FROM jobs WHERE live OR expires_at")]

    def stamp(self) -> object:
        """Differs whenever any job has changed."""
        return self.query("SELECT count(*), total(version) FROM jobs")

    def _select(self, where: str, *values: object, peek: bool = False) -> list[JobRecord]:
        rows = self.query(f"SELECT record FROM jobs WHERE {where}", *values)
        return [self._load(row[0], peek=peek) for row in rows]

    def _load(self, text: str, *, peek: bool) -> JobRecord:
        try:
            return (peek and peek_job(text)) or _format().load_job(text)
        except ValueError:
            raise self._damaged("a job's record cannot be read") from None

    # Attempts that are over

    def add_attempt(self, job_id: str, attempt: AttemptRecord) -> None:
        record = _format().dump_attempt(attempt)
        self.query("INSERT INTO attempts VALUES (?, ?, ?)", job_id, attempt.number, record)

    def attempt(self, job_id: str, number: int) -> AttemptRecord | None:
        sql = "SELECT record FROM attempts WHERE job = ? AND number = ?"
        rows = self.query(sql, job_id, number)
        try:
            return _format().load_attempt(rows[0][0]) if rows else None
        except ValueError:
            raise self._damaged("an attempt's record cannot be read") from None


@cache
def _format() -> "RecordFormat":
    from oarlock._host.store.record_format import RecordFormat  # it imports pydantic

    return RecordFormat()


def _environment_key(job: JobRecord) -> str:
    return f"{job.point.sweep}/{job.batch}" if job.point else job.id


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
        _format().dump_job(job),
    )
