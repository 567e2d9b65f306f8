"""What the home keeps about one attempt on Slurm, beside its logs."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from oarlock import Job

_lock = threading.RLock()


@dataclass(kw_only=True)
class Record:
    """It is written before sbatch is called, so an attempt that has none has no Slurm job."""

    # The attempt that asked for the allocation which this one runs in.
    first: int
    # The runtime's `ssh`, which tells its cluster from another's.
    login: str | None = None
    # Whether Slurm was to hold it for other jobs; and whether it gave up on those.
    held: bool = False
    dropped: bool = False
    slurm_id: str = ""
    claimed: bool = False
    limit: float | None = None
    continues: bool = False
    warnings: list[str] = field(default_factory=list)
    # As the agent last wrote it, and how far our clock is ahead of the cluster's.
    state: dict[str, Any] = field(default_factory=dict)
    skew: float | None = None
    waiting: str = ""
    # Whether nothing of the allocation runs any more. If Slurm ended it: its state, when and why.
    ended: bool = False
    slurm_state: str = ""
    ended_at: float | None = None
    output: str = ""
    # Seen while Slurm clears the job up, after which it may forget it at once.
    node_down: bool = False
    stopped_at: float | None = None
    cancelled_at: float = 0.0
    # The warnings and the problem from keeping its outputs.
    kept: dict[str, Any] | None = None
    # Whether the allocation was left to the next attempt, or removed.
    handed_on: bool = False
    released: bool = False

    @property
    def over(self) -> bool:
        """Whether the agent saw the attempt to its end."""
        return bool(self.state.get("over"))

    @property
    def goes_on(self) -> bool:
        return bool(self.state.get("next"))


def _path(job: Job) -> Path:
    return job.replica_folder("slurm.json")


def _read(job: Job) -> Record | None:
    try:
        keys = json.loads(_path(job).read_bytes())
    except FileNotFoundError:
        return None
    return Record(**{one.name: keys[one.name] for one in fields(Record) if one.name in keys})


def load(job: Job) -> Record | None:
    """An attempt inherits the allocation that the one before handed on."""
    if own := _read(job):
        return own
    before = _read(replace(job, attempt=job.attempt - 1))
    if before and before.handed_on and not before.released:
        kept = ("first", "login", "slurm_id", "claimed", "limit", "continues", "warnings", "skew")
        return Record(**{key: getattr(before, key) for key in (*kept, "stopped_at")})
    return None


def span(job: Job) -> tuple[float | None, float | None]:
    """When its first replica started, and how long after that it ended; by the cluster's clock."""
    records = [*filter(None, (_read(replace(job, attempt=n + 1)) for n in range(job.attempt)))]
    seen = [one for record in records for one in record.state.get("replicas", {}).values()]
    start = min((one["started"] for one in seen if "started" in one), default=None)
    if start is None:
        return None, None
    ends = (*(one.get("finished") for one in seen), *(record.ended_at for record in records))
    return start, round(max([start, *filter(None, ends)]) - start, 3)


@contextlib.contextmanager
def changing(job: Job) -> Iterator[Record]:
    """The attempt's record, or a new one; it is saved afterwards."""
    with _lock:
        stored, record = _read(job), load(job) or Record(first=job.attempt)
        yield record
        if record != stored:
            partial = _path(job).with_suffix(f".{os.getpid()}")
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("w") as file:
                json.dump(asdict(record), file)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(_path(job))
