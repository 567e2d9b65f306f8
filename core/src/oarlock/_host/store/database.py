"""The home's database: its tables, and how it is made and migrated."""

import contextlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oarlock._files.locks import folder_lock
from oarlock._host.store.lease import Lease, on_network
from oarlock._host.store.sqlite import SqliteFile
from oarlock._model.errors import OarlockError

# The store's format version is the number of these that it has had. Only ever append.
MIGRATIONS: Sequence[Sequence[str]] = [
    [
        "CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
        "INSERT INTO meta VALUES ('home_id', json_quote(lower(hex(randomblob(6)))))",
        """CREATE TABLE jobs (
            seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
            runtime TEXT NOT NULL, queue TEXT NOT NULL, status TEXT NOT NULL,
            priority INTEGER NOT NULL, live INTEGER NOT NULL, active INTEGER NOT NULL,
            held TEXT, expires_at REAL, version INTEGER NOT NULL, record TEXT NOT NULL)""",
        "CREATE INDEX jobs_by_name ON jobs (name)",
        "CREATE INDEX jobs_by_status ON jobs (status)",
        "CREATE INDEX jobs_active ON jobs (runtime, version, status, id) WHERE active",
        """CREATE INDEX jobs_live ON jobs (runtime, queue, status, priority DESC, seq, held)
            WHERE live""",
        "CREATE INDEX jobs_expiring ON jobs (expires_at) WHERE expires_at IS NOT NULL",
        "CREATE TABLE environments (job TEXT PRIMARY KEY, variables TEXT NOT NULL)",
        """CREATE TABLE attempts (
            job TEXT NOT NULL, number INTEGER NOT NULL, record TEXT NOT NULL,
            PRIMARY KEY (job, number))""",
        """CREATE TABLE queues (
            runtime TEXT NOT NULL, name TEXT NOT NULL, record TEXT NOT NULL,
            PRIMARY KEY (runtime, name))""",
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, type TEXT NOT NULL,
            message TEXT NOT NULL, job TEXT, attempt INTEGER NOT NULL, runtime TEXT NOT NULL,
            queue TEXT NOT NULL, actor TEXT NOT NULL)""",
        "CREATE INDEX events_by_job ON events (job)",
    ],
]
_MIN_PAGE = 512


class Database(SqliteFile):
    """Without `durable`, commits survive any process's death but not a power cut.

    That suits the controller, whose decisions can be made again; what users submit is synced.
    """

    def __init__(self, path: Path, *, durable: bool = True) -> None:
        super().__init__(path)
        self._durable = durable
        self._opened = False
        self._lease: Lease | None = None

    def query(self, sql: str, *parameters: object) -> list[Any]:
        if self._lease:
            with self._explained():
                self._lease.check()
        return super().query(sql, *parameters)

    def close(self) -> None:
        super().close()
        if self._lease:
            self._lease.close()
        self._lease = None

    def problem(self) -> str:
        """What SQLite's own check finds wrong, if anything."""
        found: str = self.query("PRAGMA quick_check(1)")[0][0]
        return "" if found == "ok" else found

    def _open(self) -> None:
        if self._opened:  # a worker that outlives its controller must not go on writing
            raise OarlockError(f"the store {self.path} has been closed")
        if not self._lease and on_network(self.path.parent):
            self._lease = Lease(self.path.parent)
        self._opened = True
        if not self.path.exists():
            _create(self.path)
        # SQLite would take an emptied file for a new one, and discard its log too.
        if (size := self.path.stat().st_size) % _MIN_PAGE or not size:
            raise self._damaged("it was cut short" if size else "it is empty")
        super()._open()
        if self._version() != len(MIGRATIONS):
            self._migrate()
        self._choose_journal(durable=self._durable)
        self.query("PRAGMA secure_delete = ON")  # environments may hold secrets

    def _version(self) -> int:
        version: int = self.query("PRAGMA user_version")[0][0]
        if version > len(MIGRATIONS):
            raise OarlockError(
                f"{self.path} has format {version}, and this Oarlock reads up to "
                f"{len(MIGRATIONS)}; upgrade Oarlock. The file was not changed"
            )
        return version

    def _migrate(self) -> None:
        with folder_lock(self.path.parent):
            if not self._version() and self.query("SELECT 1 FROM sqlite_master"):
                raise self._damaged("it holds another program's tables")
            self._use_wal_if_safe()
            with self.transaction():
                for statements in MIGRATIONS[self._version() :]:
                    for statement in statements:
                        self.query(statement)
                self.query(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _damaged(self, how: str) -> OarlockError:
        return OarlockError(
            f"the store {self.path} is damaged: {how}. It was not changed; restore it from "
            "a backup, or move the home aside to start afresh"
        )


def _create(path: Path) -> None:
    """It appears whole, so that an empty file is always a sign of damage."""
    with folder_lock(path.parent):
        if path.exists():
            return
        partial = Path(f"{path}.partial")
        for stale in (partial, Path(f"{path}-wal"), Path(f"{path}-shm")):
            stale.unlink(missing_ok=True)
        partial.touch(0o600)
        with contextlib.closing(sqlite3.connect(partial)) as db:
            db.execute("PRAGMA journal_mode = OFF")
            # Either statement writes the file's header.
            network = on_network(path.parent)
            db.execute("PRAGMA user_version = 0" if network else "PRAGMA journal_mode = WAL")
        partial.rename(path)
