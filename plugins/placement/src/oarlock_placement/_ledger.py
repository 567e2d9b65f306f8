"""Tasks, their holds and their history, in a store of the plugin's own."""

import contextlib
import fcntl
import json
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from oarlock import UnavailableError

try:
    from oarlock import PluginStore, Table
except ImportError:  # in a controller of the first release, after an upgrade in place
    raise UnavailableError(
        "Oarlock was upgraded; placement goes on when the next job is submitted"
    ) from None

State: TypeAlias = Literal["waiting", "running", "success", "failed", "killed"]

# Older versions of Oarlock share the file. They count on these defaults, and on the order of the
# columns of `holds`.
_FORMAT = 1
_TABLES = {
    "tasks": Table(
        {
            **dict.fromkeys(("seq", "id", "line", "runtime", "job", "attempt", "open", "forecast")),
            **dict.fromkeys(("state", "priority", "request", "submitted_at", "created_at")),
            **dict.fromkeys(("asked_at", "decided_at", "expires_at")),
            "reason": "",
            "overtaken": 0,
            "refused": "[]",
            "nodes": "{}",
            "verdicts": "[]",
        },
        indexes=[["id"], ["job"], ["line", "state"], ["open", "forecast"]],
        numbered=True,
    ),
    "holds": Table(dict.fromkeys(("name", "task", "line", "node", "usage")), indexes=[["task"]]),
}
# As an inequality, so that a search uses the index of its other column, which is narrower.
_OPEN = {"open !=": False}
_NEWEST_FIRST = ["-seq"]
_SERVING_ORDER = ["-priority", "submitted_at", "seq"]
_END = 1 << 62
_SEARCH_PAGE = 1000


class Task(NamedTuple):
    """One request of one attempt. It is `open` until its gang is deleted.

    `request` and `nodes` are JSON, and so is `refused`: the nodes that would not take its pods.
    """

    seq: int
    id: str
    runtime: str
    job: str
    attempt: int
    open: bool
    forecast: bool
    state: State
    reason: str
    created_at: float
    asked_at: float
    decided_at: float | None
    expires_at: float | None
    overtaken: int
    refused: str
    request: str
    nodes: str


class Hold(NamedTuple):
    name: str
    node: str
    usage: str


class Ledger(PluginStore):
    """A `line` is one runtime's tasks on one cluster."""

    def __init__(self, path: Path) -> None:
        fix = "move it aside, which loses only the history and the present holds"
        super().__init__(path, _TABLES, version=_FORMAT, if_damaged=fix)

    @contextlib.contextmanager
    def exclusive(self, line: str) -> Iterator[None]:
        """Makes checking and holding one step, even across a change of configuration."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.with_suffix(f".{zlib.crc32(line.encode()):08x}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    # Tasks

    def open_tasks(self, job: str) -> list[Task]:
        return self._tasks({"job": job, **_OPEN})

    def withdrawn(self, job: str) -> list[Task]:
        """The job's tasks whose nodes would not take its pods."""
        return self._tasks({"job": job, "refused !=": "[]"})

    def waiting(self, line: str, limit: int = -1) -> list[Task]:
        """In the order in which they are served."""
        where = {"line": line, "state": ("waiting", "running"), **_OPEN}
        return self._tasks(where, _SERVING_ORDER, limit)

    def first_waiting(self, line: str) -> str | None:
        """Its job."""
        return next((task.job for task in self.waiting(line, 1)), None)

    def add(self, **columns: object) -> str:
        columns["id"] = task = uuid.uuid4().hex[:16]
        self.insert("tasks", columns)
        return task

    def change(self, task: str, **columns: object) -> bool:
        """False if the task has been closed meanwhile, and so is left as it is."""
        return bool(self.update("tasks", {"id": task, **_OPEN}, columns))

    def overtake(self, task: str) -> None:
        with self.transaction():
            for (times,) in self.select("tasks", ["overtaken"], {"id": task}):
                self.update("tasks", {"id": task}, {"overtaken": times + 1})

    def _tasks(
        self, where: Mapping[str, object], order: Sequence[str] = (), limit: int = -1
    ) -> list[Task]:
        rows = self.select("tasks", Task._fields, where, order=order, limit=limit)
        return [Task(*row) for row in rows]

    # History

    def page(self, before: Task | None, limit: int, *, forecasts: bool) -> list[Task]:
        """Newest first."""
        where = {"seq <": before.seq if before else _END, "forecast <=": forecasts}
        return self._tasks(where, _NEWEST_FIRST, limit)

    def find(self, name: str) -> Task | None:
        """By its id, or else the latest of the job with that id or name. Forecasts come last."""
        with self.transaction(write=False):
            if found := self._tasks({"id": name}):
                return found[0]
            quoted = json.dumps(name)  # searching for it spares parsing most requests
            forecast, before = None, _END
            columns = ("seq", "forecast", "job", "request")
            while rows := self.select(
                "tasks", columns, {"seq <": before}, order=_NEWEST_FIRST, limit=_SEARCH_PAGE
            ):
                for seq, is_forecast, job, request in rows:
                    if is_forecast and forecast:
                        continue
                    if job == name or (quoted in request and json.loads(request)["name"] == name):
                        [task] = self._tasks({"seq": seq})
                        if not is_forecast:
                            return task
                        forecast = task
                before = rows[-1][0]
            return forecast

    def verdicts(self, task: str) -> Any:
        return json.loads(self.select("tasks", ["verdicts"], {"id": task})[0][0])

    def prune(self, keep: int) -> None:
        """Forecasts are counted apart, so they never push out a real decision."""
        for forecast in (False, True):
            closed = {"open": False, "forecast": forecast}
            for (newest_old,) in self.select(
                "tasks", ["seq"], closed, order=_NEWEST_FIRST, limit=1, offset=keep
            ):
                self.delete("tasks", {**closed, "seq <=": newest_old})

    # Holds

    def holds(self, line: str, now: float) -> list[Hold]:
        """Those that have not expired."""
        with self.transaction(write=False):
            rows = self.select("holds", ("task", *Hold._fields), {"line": line})
            unexpired = {"id": tuple({row[0] for row in rows}), "expires_at >": now}
            tasks = {task for (task,) in self.select("tasks", ["id"], unexpired)}
        return [Hold(*row[1:]) for row in rows if row[0] in tasks]

    def held(self, task: str) -> int:
        return len(self.select("holds", ["task"], {"task": task}))

    def hold(self, line: str, task: str, holds: Sequence[Hold]) -> None:
        for hold in holds:
            self.insert("holds", {"task": task, "line": line, **hold._asdict()}, existing="replace")

    def release(self, *, task: str = "", name: str = "") -> None:
        self.delete("holds", {"task": task} if task else {"name": name})
