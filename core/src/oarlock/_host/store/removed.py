"""Where the latest removed jobs and sweeps stood in the list, so that a page can follow one.

The table is made with a home's first removal, so its format stays as it is.
"""

from oarlock._host.store.database import Database

MAX_REMEMBERED = 10_000
_SCHEMA = """CREATE TABLE IF NOT EXISTS removed (
    id TEXT NOT NULL, name TEXT NOT NULL, seq INTEGER NOT NULL, sweep TEXT)"""


def remember(database: Database, table: str, row_id: str) -> None:
    """In the transaction that removes it from `table`, just before."""
    database.query(_SCHEMA)
    columns = "id, name, seq, json_extract(record, '$.point.sweep')"
    database.query(f"INSERT INTO removed SELECT {columns} FROM {table} WHERE id = ?", row_id)
    oldest = "(SELECT max(rowid) FROM removed) - ?"
    database.query(f"DELETE FROM removed WHERE rowid <= {oldest}", MAX_REMEMBERED)


def recall(database: Database, row_id: str) -> tuple[str, int, str | None] | None:
    """Its name, its `seq`, and a point's sweep."""
    if not database.query("SELECT 1 FROM sqlite_master WHERE name = 'removed'"):
        return None
    rows = database.query("SELECT name, seq, sweep FROM removed WHERE id = ?", row_id)
    return next(iter(rows), None)
