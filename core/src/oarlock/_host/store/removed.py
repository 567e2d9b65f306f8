"""Where the latest removed jobs and sweeps stood in the list, so that a page can follow one.

The table is made with a home's first removal, so its format stays as it is.
"""

from oarlock._host.store.database import Database

MAX_REMEMBERED = 10_000
_SCHEMA = "CREATE TABLE IF NOT EXISTS removed (id TEXT NOT NULL, name TEXT NOT NULL, seq INTEGER)"


def remember(database: Database, table: str, row_id: str) -> None:
    """In the transaction that removes it from `table`, just before."""
    database.query(_SCHEMA)
    database.query(f"INSERT INTO removed SELECT id, name, seq FROM {table} WHERE id = ?", row_id)
    oldest = "(SELECT max(rowid) FROM removed) - ?"
    database.query(f"DELETE FROM removed WHERE rowid <= {oldest}", MAX_REMEMBERED)


def recall(database: Database, row_id: str) -> tuple[str, int] | None:
    """Its name and its `seq`."""
    if not database.query("SELECT 1 FROM sqlite_master WHERE name = 'removed'"):
        return None
    return next(iter(database.query("SELECT name, seq FROM removed WHERE id = ?", row_id)), None)
