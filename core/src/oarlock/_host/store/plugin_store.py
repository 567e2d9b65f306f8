"""A database of a plugin's own, which needs no SQL."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from oarlock._files.locks import folder_lock
from oarlock._host.store.sqlite import SqliteFile
from oarlock._model.errors import OarlockError, UnavailableError

_Where: TypeAlias = Mapping[str, object]
# Unlike = and !=, IS and IS NOT can compare with None.
_COMPARISONS = {"": "IS", "!=": "IS NOT", "<": "<", "<=": "<=", ">": ">", ">=": ">="}


class Table(NamedTuple):
    """`columns` has each one's default, or None. The first is the key.

    If `numbered`, a row that is given no key gets the next whole number, never used before.
    Each of `indexes` names columns that are searched together.
    """

    columns: Mapping[str, str | float | None]
    indexes: Sequence[Sequence[str]] = ()
    numbered: bool = False


class PluginStore(SqliteFile):
    """Tables of text and numbers in the file `path`, which is made on first use.

    Keep it in a context's folder, under a name that begins with the plugin's. Threads and processes
    may share it. Commits survive a killed process, but not a power cut. Tables, columns and indexes
    that the file lacks are added; one with a higher `version` is refused. If the file cannot be
    used, methods raise `UnavailableError`, which for a damaged one ends with `if_damaged`.

    In a `where`, all entries must hold. `{"state": "open"}` asks for that value, a tuple for any of
    its items, and a key such as `"time <"` compares, with one of `< <= > >= !=`.
    """

    def __init__(
        self,
        path: Path,
        tables: Mapping[str, Table],
        *,
        version: int = 0,
        if_damaged: str = "move it aside",
    ) -> None:
        super().__init__(path)
        self._tables, self._version, self._if_damaged = tables, version, if_damaged

    def insert(
        self, table: str, row: _Where, *, existing: Literal["keep", "replace"] = "keep"
    ) -> bool:
        """Add a row. False if one had its key, and was kept."""
        into = f"INTO {_name(table)} ({_names(row)}) VALUES ({_marks(row)})"
        # INSERT OR IGNORE would also drop, in silence, a row that lacks its key.
        sql = {"keep": f"INSERT {into} ON CONFLICT DO NOTHING", "replace": f"REPLACE {into}"}
        return self._change(sql[existing], *row.values()) > 0

    def select(
        self,
        table: str,
        columns: Sequence[str],
        where: _Where | None = None,
        *,
        order: Sequence[str] = (),
        limit: int = -1,
        offset: int = 0,
    ) -> list[Any]:
        """A tuple of `columns` for each row. In `order`, a leading `-` is for descending."""
        test, values = _test(where)
        keys = [f"{_name(key.lstrip('-'))} {'DESC' * key.startswith('-')}" for key in order]
        sql = f"SELECT {_names(columns)} FROM {_name(table)} WHERE {test}"
        sql += f" ORDER BY {', '.join(keys)}" if keys else ""
        return self.query(f"{sql} LIMIT ? OFFSET ?", *values, limit, offset)

    def update(self, table: str, where: _Where, changes: _Where) -> int:
        """Set columns in the rows that match. Returns how many did."""
        (test, values), changed = _test(where), ", ".join(f"{_name(key)} = ?" for key in changes)
        sql = f"UPDATE {_name(table)} SET {changed} WHERE {test}"
        return self._change(sql, *changes.values(), *values)

    def delete(self, table: str, where: _Where | None = None) -> int:
        """Remove the rows that match. Returns how many did."""
        test, values = _test(where)
        return self._change(f"DELETE FROM {_name(table)} WHERE {test}", *values)

    def _change(self, sql: str, *values: object) -> int:
        with self._lock:
            self.query(sql, *values)
            return int(self.query("SELECT changes()")[0][0])

    def _open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        super()._open()
        with folder_lock(self.path.parent):
            if (found := self.query("PRAGMA user_version")[0][0]) > self._version:
                raise OarlockError(f"{self.path} has the newer format {found}; upgrade Oarlock")
            self._use_wal_if_safe()
            self._choose_journal(durable=False)
            for name, table in self._tables.items():
                self._create(name, table)
            if found < self._version:
                self.query(f"PRAGMA user_version = {self._version:d}")

    def _create(self, name: str, table: Table) -> None:
        key = next(iter(table.columns))
        kind = "INTEGER PRIMARY KEY AUTOINCREMENT" if table.numbered else "PRIMARY KEY NOT NULL"
        self.query(f"CREATE TABLE IF NOT EXISTS {_name(name)} ({_name(key)} {kind})")
        present = self.query("SELECT name FROM pragma_table_info(?)", name)
        for column, value in table.columns.items():
            if (column,) not in present:
                [(default,)] = self.query("SELECT quote(?)", value)
                self.query(f"ALTER TABLE {_name(name)} ADD {_name(column)} DEFAULT {default}")
        for index in table.indexes:
            called = _name(f"{name}_by_{'_'.join(index)}")
            self.query(f"CREATE INDEX IF NOT EXISTS {called} ON {_name(name)} ({_names(index)})")

    def _damaged(self, how: str) -> OarlockError:
        return UnavailableError(f"{self.path} is damaged: {how}; {self._if_damaged}")


def _name(name: str) -> str:
    if not re.fullmatch(r"\w+", name):
        raise ValueError(f"{name!r} cannot name a table or a column")
    return f"`{name}`"


def _names(names: Sequence[str] | _Where) -> str:
    return ", ".join(map(_name, names))


def _marks(values: Sequence[object] | _Where) -> str:
    return ", ".join("?" * len(values))


def _test(where: _Where | None) -> tuple[str, list[object]]:
    tests, values = ["1"], list[object]()
    for key, value in (where or {}).items():
        column, _, sign = key.partition(" ")
        if sign not in _COMPARISONS:
            raise ValueError(f"{sign!r} is not a comparison")
        items = value if isinstance(value, tuple) and not sign else (value,)
        compared = f"IN ({_marks(items)})" if items is value else f"{_COMPARISONS[sign]} ?"
        tests.append(f"{_name(column)} {compared}")
        values += items
    return " AND ".join(tests), values
