"""The SQLite file: its format, its migrations and its transactions."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oarlock._host.home import folder_lock
from oarlock._model.errors import OarlockError, UnavailableError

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
_BUSY_SECONDS = 30
_SMALLEST_PAGE = 512
_LOW_DISK_BYTES = 1 << 16


class Database:
    """One connection, shared by a process's threads.

    Without `durable`, commits survive any process's death but not a power cut. That suits the
    driver, whose decisions can be made again; what users submit is synced.
    """

    def __init__(self, path: Path, *, durable: bool = True) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self._explained():
            if not path.exists():
                _create(path)
            # SQLite would take an emptied file for a new one, and discard its log too.
            if (size := path.stat().st_size) % _SMALLEST_PAGE or not size:
                raise self._damaged("it was cut short" if size else "it is empty")
            self._db = sqlite3.connect(
                path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
        try:
            if self._version() != len(MIGRATIONS):
                self._migrate()
            self.query(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self.query("PRAGMA secure_delete = ON")  # environments may hold secrets
        except BaseException:
            self.close()
            raise

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock, self._explained():
            return self._db.execute(sql, parameters).fetchall()

    @contextlib.contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        """All or nothing, over one view of the store. An inner one joins the outer."""
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            self.query("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield
                self.query("COMMIT")
            finally:
                self._db.rollback()

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _version(self) -> int:
        version: int = self.query("PRAGMA user_version")[0][0]
        if version > len(MIGRATIONS):
            raise OarlockError(
                f"{self.path} has format {version}, and this Oarlock reads up to "
                f"{len(MIGRATIONS)}; upgrade Oarlock. The file was not changed"
            )
        return version

    def _migrate(self) -> None:
        # Switching to WAL fails at once, instead of waiting, if another process is doing it.
        with folder_lock(self.path.parent):
            if not self._version() and self.query("SELECT 1 FROM sqlite_master"):
                raise self._damaged("it holds another program's tables")
            self.query("PRAGMA journal_mode = WAL")
            with self.transaction():
                for statements in MIGRATIONS[self._version() :]:
                    for statement in statements:
                        self.query(statement)
                self.query(f"PRAGMA user_version = {len(MIGRATIONS)}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            cause = _cause(error, self.path.parent)
            raise UnavailableError(f"cannot use the store {self.path}: {cause}") from None
        except sqlite3.DatabaseError as error:
            if type(error) is not sqlite3.DatabaseError:
                raise
            raise self._damaged(str(error)) from None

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
            db.execute("PRAGMA journal_mode = WAL")
        partial.rename(path)


def _cause(error: Exception, folder: Path) -> str:
    """SQLite reports a full disk in several ways, most of which do not say so."""
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return f"{error}; another program is holding it. Let that finish, and try again"
    with contextlib.suppress(OSError):
        disk = os.statvfs(folder)
        no_bytes = disk.f_blocks and disk.f_bavail * disk.f_frsize < _LOW_DISK_BYTES
        if no_bytes or (disk.f_files and not disk.f_favail):
            return f"the disk is full ({error}); make room, and jobs will go on"
    return str(error)
