"""A job as users see it. It never holds the job's environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from oarlock._model.job import JobStatus, ReplicaState
from oarlock._model.resources import Resources
from oarlock._model.sweep import Point


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a role used in an attempt, over the `replicas` that were measured.

    `cpu_time` is their sum, in seconds. `peak_memory` is that of the largest, in bytes.
    """

    attempt: int
    role: str
    replicas: int
    cpu_time: float
    peak_memory: int


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A job as a `Client` reports it. `reason` says what a waiting job lacks, or why it failed.

    `attempt` is 0 until it is first admitted. `restarts` counts only those after a failure.
    `place` is its turn in its queue. `target` is the size that `scale` asked for.
    `commands` has each role's, as the job gave it. `snapshot_dir` is the copy of the working
    directory in which it runs, if that is on the host. `warnings` do not change the verdict.
    `point` is its place in a sweep. `after` has the ids of the jobs and sweeps that it depends on.
    `usage` is that of each attempt that is over, on a runtime that measures it.
    `ran_for` is its running time so far over all attempts, in seconds, or None before it starts.
    `holders` has the ids of up to 10 jobs that hold what a queued job lacks, largest first.
    """

    id: str
    name: str
    status: JobStatus
    reason: str
    attempt: int
    replicas: tuple[ReplicaState, ...]
    framework: str
    runtime: str
    queue: str
    priority: int
    gang_scheduler: str
    user: str
    restarts: int
    place: int | None
    elastic: bool
    target: int | None
    resources: Resources
    working_dir: str | None
    output_dir: str | None
    git_commit: str | None
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    commands: Mapping[str, str | tuple[str, ...] | None] = field(default_factory=dict)
    snapshot_dir: str | None = None
    warnings: tuple[str, ...] = ()
    point: Point | None = None
    after: tuple[str, ...] = ()
    usage: tuple[Usage, ...] = ()
    ran_for: float | None = field(default=None, compare=False)  # it grows while nothing changes
    holders: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class AttemptInfo:
    """One start of a job's gang. `reason` says why it ended, or what it waits for."""

    number: int
    reason: str
    replicas: tuple[ReplicaState, ...]
