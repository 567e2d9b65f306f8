"""Queues in the store. Usage is always derived from live jobs, so it cannot leak."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from oarlock._host.store import privacy
from oarlock._host.store.store import Store
from oarlock._model.errors import NotFoundError, quote, suggest
from oarlock._model.job import Event
from oarlock._model.queue import (
    DEFAULT_QUEUE,
    JOBS,
    QueueInfo,
    ceilings,
    share,
    with_ceilings,
    with_share,
)
from oarlock._model.resources import Resources

# Stored only while they are set.
_LATER_KEYS = ("max_per_user", "max_priority", "private")


class StoredQueues:
    """Implements `QueueCatalog`. A stored state is `open` or `closed`; `closing` is derived."""

    def __init__(self, store: Store, clock: Callable[[], float], actor: str) -> None:
        self._store = store
        self._clock = clock
        self._actor = actor

    def settings(self, runtime: str | None = None) -> list[QueueInfo]:
        """Queues as stored, without their usage."""
        sql = "SELECT * FROM queues WHERE ifnull(?, runtime) = runtime ORDER BY runtime, name"
        return [_load(*row) for row in self._store.query(sql, runtime)]

    def all(self, runtime: str | None = None) -> list[QueueInfo]:
        with self._store.transaction(write=False):
            return [self._with_usage(queue) for queue in self.settings(runtime)]

    def get(self, runtime: str, name: str) -> QueueInfo | None:
        queue = self._setting(runtime, name)
        return self._with_usage(queue) if queue else None

    def find(self, name: str, runtime: str, field: str = "") -> QueueInfo:
        """As stored. Only `default` is on several runtimes; `runtime` says which is meant."""
        queues = self.settings()
        named = sorted(
            (q for q in queues if q.name == name),
            key=lambda q: (q.name != DEFAULT_QUEUE and bool(q.reason), q.runtime != runtime),
        )
        if not named:
            hint = suggest(name, {queue.name for queue in queues}, "queues")
            raise NotFoundError(f"no queue is named {quote(name)}; {hint}", field=field)
        return named[0]

    def put(self, queue: QueueInfo) -> None:
        with self._store.transaction():
            old = self._setting(queue.runtime, queue.name)
            record = _dump(queue)
            if old and _dump(old) == record:
                return
            sql = "INSERT OR REPLACE INTO queues VALUES (?, ?, ?)"
            stored = self._stored(queue.runtime, queue.name)
            kept = {key: value for key, value in stored.items() if key not in _LATER_KEYS}
            self._store.query(sql, queue.runtime, queue.name, json.dumps(kept | record))
            is_another = old and (old.reason or old.source != queue.source)  # of the same name
            if old and old.private and not queue.private and is_another:
                privacy.keep_private(self._store, old.runtime, old.name, self._clock())
            kind = "updated" if old else "created"
            if old and old.state != record["state"]:
                kind = "opened" if queue.state == "open" else "closed"
            self._record(queue.runtime, queue.name, kind, queue.reason or _describe(queue))

    def remove(self, runtime: str, name: str) -> None:
        with self._store.transaction():
            if (old := self._setting(runtime, name)) and old.private:
                privacy.keep_private(self._store, runtime, name, self._clock())
            sql = "DELETE FROM queues WHERE runtime = ? AND name = ?"
            self._store.query(sql, runtime, name)
            self._record(runtime, name, "deleted", "")

    def apply_config(self, configured: Iterable[QueueInfo]) -> None:
        """Make the configured queues exist. One that has left the file drains, and then goes."""
        wanted = {(queue.runtime, queue.name): queue for queue in configured}
        runtimes = {runtime for runtime, _ in wanted}
        moved = {name for _, name in wanted if name != DEFAULT_QUEUE}
        with self._store.transaction():
            for old in self.settings():
                new = wanted.pop((old.runtime, old.name), None)
                if new and old.source == new.source == "default":
                    self.put(replace(old, state="open", reason="") if old.reason else old)
                elif new:
                    self.put(new if old.reason else replace(new, state=old.state))
                elif old.source != "command" or old.name in moved or old.runtime not in runtimes:
                    self.put(replace(old, state="closed", reason="removed from the configuration"))
            for queue in wanted.values():
                self.put(queue)

    def retired(self, runtime: str | None = None) -> list[QueueInfo]:
        """Queues that left the configuration and have drained."""
        left = [self._with_usage(queue) for queue in self.settings(runtime) if queue.reason]
        return [queue for queue in left if queue.state == "closed"]

    def use_by_user(self, runtime: str, name: str) -> dict[str, Resources]:
        """What each user's jobs hold in a queue, with their number as `jobs`."""
        sql = """SELECT ifnull(json_extract(record, '$.user'), ''), held, count(*) FROM jobs
            WHERE live AND runtime = ? AND queue = ? AND held IS NOT NULL GROUP BY 1, 2"""
        used: dict[str, Resources] = {}
        for user, text, count in self._store.query(sql, runtime, name):
            each = Resources.from_milli({**json.loads(text), JOBS: 1000})
            used[user] = used.get(user, Resources()) + each * count
        return used

    def _stored(self, runtime: str, name: str) -> dict[str, Any]:
        """With any keys that a newer Oarlock wrote."""
        sql = "SELECT record FROM queues WHERE runtime = ? AND name = ?"
        return next((json.loads(row[0]) for row in self._store.query(sql, runtime, name)), {})

    def _setting(self, runtime: str, name: str) -> QueueInfo | None:
        rows = self._store.query(
            "SELECT * FROM queues WHERE runtime = ? AND name = ?", runtime, name
        )
        return _load(*rows[0]) if rows else None

    def _with_usage(self, queue: QueueInfo) -> QueueInfo:
        rows = self._store.query(
            """SELECT held, count(*) FROM jobs WHERE live AND runtime = ? AND queue = ?
            GROUP BY held""",
            queue.runtime,
            queue.name,
        )
        held = [(Resources.from_milli(json.loads(text)), n) for text, n in rows if text]
        return replace(
            queue,
            state="closing" if rows and queue.state == "closed" else queue.state,
            used=sum((amount * n for amount, n in held), Resources()),
            running=sum(n for _, n in held),
            waiting=sum(n for text, n in rows if not text),
        )

    def _record(self, runtime: str, name: str, kind: str, message: str) -> None:
        self._store.events.add(
            Event(
                time=self._clock(),
                type=f"queue-{kind}",
                message=message,
                runtime=runtime,
                queue=name,
                actor=self._actor,
            )
        )


def _describe(queue: QueueInfo) -> str:
    parts = [f"max {ceilings(queue) or 'unlimited'}", f"min {queue.min or 'none'}"]
    parts += [f"max per user {share(queue)}"] * bool(share(queue))
    parts += [f"max priority {queue.max_priority}"] * (queue.max_priority is not None)
    return "; ".join(parts + ["private"] * queue.private)


def _dump(queue: QueueInfo) -> dict[str, Any]:
    later = (dict(share(queue).milli) or None, queue.max_priority, queue.private or None)
    return {
        "state": "open" if queue.state == "open" else "closed",
        "max": dict(ceilings(queue).milli),
        "min": dict(queue.min.milli),
        "weight": queue.weight,
        "preemption": queue.preemption,
        "source": queue.source,
        "reason": queue.reason,
        **{key: value for key, value in zip(_LATER_KEYS, later, strict=True) if value is not None},
    }


def _load(runtime: str, name: str, text: str) -> QueueInfo:
    record = json.loads(text)
    limits = {key: Resources.from_milli(record[key]) for key in ("max", "min")}
    known = {key: record[key] for key in ("state", "weight", "preemption", "source", "reason")}
    known |= {key: record[key] for key in ("max_priority", "private") if key in record}
    queue = QueueInfo(name=name, runtime=runtime, **known, min=limits["min"])
    if "max_per_user" in record:
        queue = with_share(queue, Resources.from_milli(record["max_per_user"]))
    return with_ceilings(queue, limits["max"])
