"""Small facts about a home, each with its own key in the table `meta`."""

import json
from typing import Generic, TypedDict, TypeVar

from oarlock._host.store.database import Database

_Value = TypeVar("_Value")


class SavedConfig(TypedDict):
    path: str
    text: str


class Installation(TypedDict):
    """A Python environment that has submitted jobs."""

    python: str
    python_path: str
    sites: list[str]
    plugins: list[str]


class KeyedSubmission(TypedDict):
    """The jobs that were stored under an idempotency key, and a digest of what was asked."""

    digest: str
    jobs: list[str]
    time: float


class Fact(Generic[_Value]):
    """One value; or, given `of`, one for each runtime, observer or job."""

    def __init__(self, database: Database, key: str) -> None:
        self._database = database
        self._key = key

    def get(self, of: str = "") -> _Value | None:
        rows = self._database.query("SELECT value FROM meta WHERE key = ?", self._key + of)
        return json.loads(rows[0][0]) if rows else None

    def set(self, value: _Value | None, of: str = "") -> None:
        if self.get(of) != value:
            sql = "INSERT OR REPLACE INTO meta VALUES (?, ?)"
            self._database.query(sql, self._key + of, json.dumps(value))

    def forget(self, of: str = "") -> None:
        if self.get(of) is not None:
            self._database.query("DELETE FROM meta WHERE key = ?", self._key + of)


class Facts:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.home_id = Fact[str](database, "home_id").get() or ""
        # The last configuration that was valid, and the policies that loaded under it.
        self.config = Fact[SavedConfig](database, "config")
        self.policies = Fact[list[str]](database, "policies")
        # The machine's boot id, and when it booted by the clock as that was then set.
        self.boot = Fact[tuple[str, float]](database, "boot")
        self.installations = Fact[dict[str, Installation]](database, "installations")
        # Of the last submitter, until the controller has looked at it.
        self.new_installation = Fact[Installation](database, "launch")
        # By runtime, from the last admission pass, so that a reader can say why a job waits.
        self.capacity = Fact[dict[str, int]](database, "capacity:")
        self.reserved_for = Fact[list[str]](database, "reserved:")
        self.unavailable_queues = Fact[dict[str, str]](database, "unavailable:")
        # By observer: the id of the last event that it has had.
        self.observed = Fact[int](database, "observed:")
        # While a controller runs an observer that puts work off. If it dies, another is needed.
        self.observing = Fact[bool](database, "observing")
        # Until a new controller has looked at each job that was running before it started.
        self.catching_up = Fact[bool](database, "catching_up")
        self.keyed = Fact[KeyedSubmission](database, "request:")

    def add_keyed(self, key: str, submission: KeyedSubmission) -> None:
        self.keyed.set(submission, key)
        # Sorted by age, so that forgetting reads only what it removes.
        by_age = Fact[str](self._database, f"requested:{submission['time']:015.3f}:")
        by_age.set(f"request:{key}", key)

    def forget_keyed(self, before: float) -> None:
        old, query = "FROM meta WHERE key > 'requested:' AND key < ?", self._database.query
        limit = f"requested:{before:015.3f}"
        if query(f"SELECT 1 {old} LIMIT 1", limit):
            with self._database.transaction():
                keys = f"SELECT json_extract(value, '$') {old}"
                query(f"DELETE FROM meta WHERE key IN ({keys})", limit)
                query(f"DELETE {old}", limit)
