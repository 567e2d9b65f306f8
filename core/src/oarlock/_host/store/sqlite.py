"""A connection to an SQLite file, with transactions, and errors that name their cause."""

import contextlib
import os
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oarlock._host.store.lease import on_network
from oarlock._model.errors import OarlockError, UnavailableError

_BUSY_SECONDS = 30
_LOW_DISK_BYTES = 1 << 16


class SqliteFile(ABC):
    """One connection, shared by a process's threads. It opens on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None

    def query(self, sql: str, *parameters: object) -> list[Any]:
        """Run one SQL statement, and return all its rows."""
        with self._lock:
            try:
                return (self._db or self._connected()).execute(sql, parameters).fetchall()
            except (sqlite3.DatabaseError, OSError):
                with self._explained():
                    raise

    def _connected(self) -> sqlite3.Connection:
        try:
            self._open()
        except BaseException:
            self.close()
            raise
        assert self._db
        return self._db

    @contextlib.contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        """All or nothing, over one view of the store. An inner one joins the outer."""
        with self._lock:
            if self._db and self._db.in_transaction:
                yield
                return
            self.query("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield
                self.query("COMMIT")
            finally:
                if self._db:
                    self._db.rollback()

    def close(self) -> None:
        """Close the connection to the database."""
        with self._lock:
            if self._db:
                self._db.close()
            self._db = None

    def _open(self) -> None:
        self._connect(self.path)

    def _connect(self, name: Path | str, *, uri: bool = False) -> None:
        self._db = sqlite3.connect(
            name, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=uri
        )

    def _choose_journal(self, *, durable: bool) -> None:
        """WAL needs shared memory, which a network file system cannot give."""
        if on_network(self.path.parent):
            with contextlib.suppress(UnavailableError):  # an older Oarlock here has it open
                self.query("PRAGMA journal_mode = DELETE")
            durable = True  # without WAL, a power cut could otherwise damage it
        self.query(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")

    def _use_wal_if_safe(self) -> None:
        """Hold the folder's lock: this fails at once if another process is doing it."""
        if not on_network(self.path.parent):
            self.query("PRAGMA journal_mode = WAL")

    @abstractmethod
    def _damaged(self, how: str) -> OarlockError: ...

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


def _cause(error: Exception, folder: Path) -> str:
    """SQLite reports a full disk in several ways, most of which do not say so."""
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return f"{error}; another program is holding it. Let that finish, and try again"
    with contextlib.suppress(OSError):
        disk = os.statvfs(folder)
        no_bytes = disk.f_blocks and disk.f_bavail * disk.f_frsize < _LOW_DISK_BYTES
        if no_bytes or (disk.f_files and not disk.f_favail):
            return f"the disk is full ({error}); free some space, and jobs will go on"
    return str(error)
