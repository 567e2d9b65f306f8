"""Finds one page of the jobs that match some filters."""

import json
import unicodedata
from collections.abc import Iterator, Mapping, Set
from itertools import islice
from typing import NamedTuple

from oarlock._host.store.database import Database
from oarlock._host.store.sweeps import REPLACED, SWEEP
from oarlock._model.job import JobStatus
from oarlock._model.text import as_text

USER = "ifnull(json_extract(record, '$.user'), '')"
_FILTERS = {
    "queue": "queue = ?",
    "runtime": "runtime = ?",
    "name": "name = ?",
    "user": f"{USER} = ?",
    "user_in_any_case": f"caseless({USER}) = caseless(?)",
    "sweep": f"{SWEEP} IS nullif(?, '')",
    "after": """EXISTS (SELECT 1 FROM json_each(record, '$.after')
        WHERE json_extract(value, '$.id') = ?)""",
}
_LABEL = """EXISTS (SELECT 1 FROM json_each(record, '$.spec.labels')
    WHERE key = ? AND value = ifnull(?, value))"""
_CONTAINS = "instr(caseless(id || ' ' || name), ?)"
_EXACT = "? IN (id, caseless(name))"
_BY_SWEEP = "jobs INDEXED BY jobs_by_sweep"
_NO_LIMIT = 1 << 62

# A condition in SQL, and then its values.
_Condition = tuple[str, *tuple[object, ...]]
_Row = tuple[int, str]


class Cursor(NamedTuple):
    """The job that ended the previous page, and its sweep."""

    id: str
    name: str
    seq: int
    sweep: "Cursor | None" = None


def caseless(text: str) -> str:
    """The same for every letter case, and for every way to encode an accent."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())


class Listing:
    """With `fold`, one matching point stands for each sweep, at the place of the sweep itself."""

    def __init__(
        self,
        database: Database,
        statuses: Set[str],
        labels: Mapping[str, str | None],
        filters: Mapping[str, str | None],
        *,
        has_sweeps: bool,
        fold: bool,
    ) -> None:
        given = {name: as_text(value) for name, value in filters.items() if value is not None}
        self._query, self._statuses = database.query, statuses
        self._search = caseless(given.pop("search", ""))
        self._by_sweep = has_sweeps and "sweep" in given
        self._fold = has_sweeps and fold and "sweep" not in given
        self._conditions: list[_Condition] = []
        if "after" in given:  # far quicker than parsing each record
            self._conditions.append(("instr(record, ?)", given["after"]))
        self._conditions += [(_FILTERS[name], value) for name, value in given.items()]
        self._conditions += [
            (_LABEL, as_text(key), None if value is None else as_text(value))
            for key, value in labels.items()
        ]

    def records(self, before: Cursor | None, limit: int | None) -> list[str]:
        """Newest first, after those whose id or name is exactly what was searched for."""
        most = _NO_LIMIT if limit is None or limit < 0 else limit
        if self._fold and before and before.sweep and not self._is_exact(before.id, before.name):
            before = before.sweep
        start, rows = before.seq if before else _NO_LIMIT, []
        if self._search and (not before or self._is_exact(before.id, before.name)):
            rows, start = self._rows(start, most, exact=True), _NO_LIMIT
        return [record for _, record in rows + self._rows(start, most - len(rows), exact=False)]

    def _is_exact(self, row_id: str, name: str) -> bool:
        return self._search in (row_id, caseless(name))

    def _searched(self, *, exact: bool) -> list[_Condition]:
        if exact:
            return [(_EXACT, self._search)]
        return [(_CONTAINS, self._search), (f"NOT {_EXACT}", self._search)] if self._search else []

    def _rows(self, start: int, most: int, *, exact: bool) -> list[_Row]:
        conditions = [("seq < ?", start), *self._searched(exact=exact)]
        by_sweep = self._by_sweep
        if self._fold and not exact:  # a point that is named exactly has a row of its own
            by_sweep, conditions = True, [*conditions, (f"{SWEEP} IS NULL",)]
        # One short index scan per status; `status IN (...)` would sort every match.
        table, newest = _BY_SWEEP if by_sweep else "jobs", f"ORDER BY seq DESC LIMIT {most:d}"
        scans: list[list[_Condition]] = [[("status = ?", one)] for one in self._statuses] or [[]]
        rows = [row for scan in scans for row in self._select(table, conditions + scan, newest)]
        if self._fold:
            rows += islice(self._sweeps(start, exact=exact), most)
        return sorted(rows, reverse=True)[:most]

    def _sweeps(self, start: int, *, exact: bool) -> Iterator[_Row]:
        current: list[_Condition] = []
        if not self._statuses >= {*JobStatus}:  # as in its counts, without what was rerun
            among = ("status IN (SELECT value FROM json_each(?))", json.dumps([*self._statuses]))
            current = [among, (f"{REPLACED} IS NULL",)]
        sql = "SELECT id, name, seq FROM sweeps WHERE seq < ? ORDER BY seq DESC"
        for sweep_id, name, seq in self._query(sql, start):
            if self._is_exact(sweep_id, name) == exact:
                searched = [] if exact else self._searched(exact=False)
                conditions = [(f"{SWEEP} = ?", sweep_id), *searched, *current]
                for _, record in self._select(_BY_SWEEP, conditions, "LIMIT 1"):
                    yield seq, record

    def _select(self, table: str, conditions: list[_Condition], ending: str) -> list[_Row]:
        conditions = conditions + self._conditions
        where = " AND ".join(sql for sql, *_ in conditions)
        values = [value for _, *values in conditions for value in values]
        return self._query(f"SELECT seq, record FROM {table} WHERE {where} {ending}", *values)
