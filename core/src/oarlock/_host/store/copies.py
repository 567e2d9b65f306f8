"""Copies of databases that are in use."""

import contextlib
import sqlite3
from pathlib import Path

from oarlock._host.store.sqlite import SqliteFile
from oarlock._model.errors import OarlockError, UnavailableError


class _Original(SqliteFile):
    def copy_to(self, target: Path) -> bool:
        with self.transaction(write=False):
            db = self._db
            assert db
            with self._explained():
                try:
                    db.execute("SELECT 1 FROM sqlite_master").fetchall()  # this fixes the view
                except sqlite3.DatabaseError as error:
                    if error.sqlite_errorname == "SQLITE_NOTADB":
                        return False
                    raise
            target.touch(0o600)
            try:
                with contextlib.closing(sqlite3.connect(target)) as copy:
                    db.backup(copy)
            except sqlite3.DatabaseError as error:
                raise OarlockError(f"cannot copy {self.path} to {target.parent}: {error}") from None
        return True

    def _open(self) -> None:
        """Never make it: it may have been removed since it was listed."""
        self._connect(f"{self.path.as_uri()}?mode=rw", uri=True)

    def _damaged(self, how: str) -> OarlockError:
        return OarlockError(f"{self.path} is damaged: {how}")


def copy_database(source: Path, target: Path) -> bool:
    """Copy it as of one moment. False if `source` is some other kind of file, or is gone.

    Only SQLite may look: closing a database that was opened as a file drops this process's locks.
    """
    with contextlib.closing(_Original(source)) as original:
        try:
            return original.copy_to(target)
        except UnavailableError:
            if source.exists():
                raise
            return False


def job_ids(store: SqliteFile, *, live: bool = False) -> list[str]:
    """Oldest first: all, or only those that are `live`."""
    return [row[0] for row in store.query("SELECT id FROM jobs WHERE live >= ? ORDER BY seq", live)]
