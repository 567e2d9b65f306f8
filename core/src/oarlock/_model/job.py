"""A job's attempt as plugins see it, and what they report back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

from oarlock._model.spec import JobSpec


class FrameworkVersion(NamedTuple):
    """A kind of object: `("Pod", "v1")`, or a framework that Oarlock runs itself."""

    framework: str
    api_version: str = "oarlock/v1"


class JobStatus(StrEnum):
    QUEUED = "queued"
    PENDING = "pending"
    RUNNING = "running"
    RESTARTING = "restarting"
    SCALING = "scaling"
    SUSPENDED = "suspended"
    TERMINATING = "terminating"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TERMINATED = "terminated"

    @property
    def final(self) -> bool:
        return self in (JobStatus.SUCCEEDED, JobStatus.FAILED, JobStatus.TERMINATED)


@dataclass(frozen=True, kw_only=True)
class Job:
    """One attempt of a job.

    `id` is a valid DNS label. `sizes` gives each role's replicas in this attempt.
    `folder` is the job's own folder on the host; it lasts until the job is deleted.
    `snapshot` is a gzipped tar of the working directory, if the job has one.
    `time_left` is what remains of the job's timeout, in seconds.
    `launched` says that a `submit` of this attempt has returned.
    `restarts` counts those charged to `max_restarts`.
    `shell_env` may hold secrets; it is what the runtime captured at submission.
    """

    id: str
    spec: JobSpec
    attempt: int
    sizes: Mapping[str, int]
    folder: Path
    user: str = ""
    submitted_at: float = 0.0
    output_dir: str | None = None
    snapshot: Path | None = None
    time_left: float | None = None
    launched: bool = False
    restarts: int = 0
    shell_env: Mapping[str, str] = field(default_factory=dict, repr=False)

    def members(self) -> list[tuple[str, int]]:
        """The role and index of each replica."""
        return [(role, index) for role, size in self.sizes.items() for index in range(size)]


@dataclass(frozen=True, kw_only=True)
class ReplicaState:
    """One replica, as its runtime sees it.

    `terminated` means that the host stopped it, whatever its exit code.
    `live` stays true while anything of it exists that could hold resources.
    `disrupted` marks a failure that is not the program's: an eviction or a lost machine.
    After a signal, `exit_code` is 128 plus its number.
    """

    role: str
    index: int
    status: Literal["pending", "running", "succeeded", "failed", "terminated"] = "pending"
    exit_code: int | None = None
    signal: str | None = None
    reason: str = ""
    live: bool = False
    disrupted: bool = False
    node: str | None = None
    started_at: float | None = None
    finished_at: float | None = None

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"


class RetryBudget(NamedTuple):
    """Restarts that are counted under their own name instead of against `max_restarts`."""

    name: str
    limit: int


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why an attempt failed.

    `collateral` marks an error that another replica probably caused, such as a broken
    connection; the host waits a moment for the real cause.
    `requeue` sends the job back to its queue, at no cost.
    """

    message: str
    fatal: bool = False
    budget: RetryBudget | None = None
    collateral: bool = False
    requeue: bool = False


@dataclass(frozen=True, kw_only=True)
class AttemptStatus:
    """The state of an attempt. While `live` is true, its quota stays held.

    `warnings` stay with the job until its next attempt, and do not change its verdict.
    """

    phase: Literal["pending", "running", "succeeded", "failed"]
    live: bool
    replicas: tuple[ReplicaState, ...] = ()
    reason: str = ""
    failure: Failure | None = None
    last_output_at: float | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Event:
    """A committed change to a job or a queue. `actor` is empty when the host itself made it."""

    id: int = 0
    time: float
    type: str
    message: str
    job: str | None = None
    attempt: int = 0
    runtime: str = ""
    queue: str = ""
    actor: str = ""
