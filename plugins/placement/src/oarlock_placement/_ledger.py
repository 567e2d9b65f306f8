"""Tasks, their holds and their history, in an SQLite file of the plugin's own."""

import contextlib
import fcntl
import json
import sqlite3
import threading
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from oarlock import OarlockError, UnavailableError

State: TypeAlias = Literal["waiting", "running", "success", "failed", "killed"]

_FORMAT = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS tasks (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, line TEXT NOT NULL,
    runtime TEXT NOT NULL, job TEXT NOT NULL, attempt INTEGER NOT NULL, open INTEGER NOT NULL,
    forecast INTEGER NOT NULL, state TEXT NOT NULL, reason TEXT NOT NULL DEFAULT '',
    priority INTEGER NOT NULL, submitted_at REAL NOT NULL, created_at REAL NOT NULL,
    asked_at REAL NOT NULL, decided_at REAL, expires_at REAL,
    overtaken INTEGER NOT NULL DEFAULT 0, refused TEXT NOT NULL DEFAULT '[]',
    request TEXT NOT NULL, nodes TEXT NOT NULL DEFAULT '{{}}', verdicts TEXT NOT NULL DEFAULT '[]');
CREATE INDEX IF NOT EXISTS tasks_by_job ON tasks (job);
CREATE INDEX IF NOT EXISTS tasks_open ON tasks (line, state) WHERE open;
CREATE INDEX IF NOT EXISTS tasks_closed ON tasks (forecast, seq) WHERE NOT open;
CREATE TABLE IF NOT EXISTS holds (
    name TEXT PRIMARY KEY, task TEXT NOT NULL, line TEXT NOT NULL, node TEXT NOT NULL,
    usage TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS holds_by_task ON holds (task);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
_IN_LINE = """open AND line = ? AND state IN ('waiting', 'running')
    ORDER BY priority DESC, submitted_at, seq"""


class Task(NamedTuple):
    """One request of one attempt. It is `open` until its gang is deleted.

    `request` and `nodes` are JSON, and so is `refused`: the nodes that would not take its pods.
    """

    seq: int
    id: str
    runtime: str
    job: str
    attempt: int
    open: bool
    forecast: bool
    state: State
    reason: str
    created_at: float
    asked_at: float
    decided_at: float | None
    expires_at: float | None
    overtaken: int
    refused: str
    request: str
    nodes: str


class Hold(NamedTuple):
    name: str
    node: str
    usage: str


class Ledger:
    """A `line` is one runtime's tasks on one cluster."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()
            self._db = None

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock:
            try:
                self._db = self._db or self._connect()
                return self._db.execute(sql, parameters).fetchall()
            except (sqlite3.OperationalError, OSError) as error:
                raise UnavailableError(f"cannot use {self.path}: {error}") from None
            except sqlite3.DatabaseError as error:
                fix = "move it aside, which loses only the history and the present holds"
                raise UnavailableError(f"{self.path} is damaged: {error}; {fix}") from None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock:
            self.query("BEGIN IMMEDIATE")
            try:
                yield
                self.query("COMMIT")
            finally:
                if self._db:
                    self._db.rollback()

    @contextlib.contextmanager
    def exclusive(self, line: str) -> Iterator[None]:
        """Makes checking and holding one step, even across a change of configuration."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.with_suffix(f".{zlib.crc32(line.encode()):08x}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self.path, 30, isolation_level=None, check_same_thread=False)
        try:
            [(version,)] = db.execute("PRAGMA user_version")
            if version > _FORMAT:
                raise OarlockError(f"{self.path} has the newer format {version}; upgrade Oarlock")
            if not version:
                db.execute("PRAGMA journal_mode = WAL")
                db.executescript(_SCHEMA)
            db.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            db.close()
            raise
        return db

    # Tasks

    def tasks(self, where: str, *parameters: object) -> list[Task]:
        rows = self.query(f"SELECT {', '.join(Task._fields)} FROM tasks WHERE {where}", *parameters)
        return [Task(*row) for row in rows]

    def waiting(self, line: str) -> list[Task]:
        """In the order in which they are served."""
        return self.tasks(_IN_LINE, line)

    def first_waiting(self, line: str) -> str | None:
        """Its job."""
        rows = self.query(f"SELECT job FROM tasks WHERE {_IN_LINE} LIMIT 1", line)
        return rows[0][0] if rows else None

    def add(self, **columns: object) -> str:
        columns["id"] = task = uuid.uuid4().hex[:16]
        marks = ", ".join("?" * len(columns))
        self.query(f"INSERT INTO tasks ({', '.join(columns)}) VALUES ({marks})", *columns.values())
        return task

    def change(self, task: str, **columns: object) -> bool:
        """False if the task has been closed meanwhile, and so is left as it is."""
        changes = ", ".join(f"{name} = ?" for name in columns)
        sql = f"UPDATE tasks SET {changes} WHERE id = ? AND open RETURNING 1"
        return bool(self.query(sql, *columns.values(), task))

    def overtake(self, task: str) -> None:
        self.query("UPDATE tasks SET overtaken = overtaken + 1 WHERE id = ?", task)

    def verdicts(self, task: str) -> Any:
        return json.loads(self.query("SELECT verdicts FROM tasks WHERE id = ?", task)[0][0])

    def prune(self, keep: int) -> None:
        """Forecasts are counted apart, so they never push out a real decision."""
        for forecast in (False, True):
            closed = "FROM tasks WHERE NOT open AND forecast = ?"
            newest_old = f"SELECT seq {closed} ORDER BY seq DESC LIMIT 1 OFFSET ?"
            self.query(f"DELETE {closed} AND seq <= ({newest_old})", forecast, forecast, keep)

    # Holds

    def holds(self, line: str, now: float) -> list[Hold]:
        """Those that have not expired."""
        sql = """SELECT name, node, usage FROM holds JOIN tasks ON task = id
            WHERE holds.line = ? AND expires_at > ?"""
        return [Hold(*row) for row in self.query(sql, line, now)]

    def held(self, task: str) -> int:
        return int(self.query("SELECT count(*) FROM holds WHERE task = ?", task)[0][0])

    def hold(self, line: str, task: str, holds: Sequence[Hold]) -> None:
        for hold in holds:
            sql = "INSERT OR REPLACE INTO holds VALUES (?, ?, ?, ?, ?)"
            self.query(sql, hold.name, task, line, hold.node, hold.usage)

    def release(self, *, task: str = "", name: str = "") -> None:
        self.query("DELETE FROM holds WHERE task = ? OR name = ?", task, name)
