"""The states of a job and its replicas, and its events."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple


class FrameworkVersion(NamedTuple):
    """A kind of object: `("Pod", "v1")`, or a framework that Oarlock runs itself."""

    framework: str
    api_version: str = "oarlock/v1"


class JobStatus(StrEnum):
    """Where a job is in its life. It ends as `succeeded`, `failed` or `terminated`."""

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
class ReplicaState:
    """One replica, as its runtime sees it.

    `terminated` means that the host stopped it, whatever its exit code.
    `live` stays true while anything of it exists that could hold resources.
    `disrupted` marks a failure that is not the program's: an eviction or a lost machine.
    One that was given up with its machine has a `finished_at`, but no `exit_code`.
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


@dataclass(frozen=True, kw_only=True)
class Event:
    """A committed change to a job or a queue.

    Attributes:
        id: Grows with each event of the home.
        time: Seconds since the epoch.
        type: The job's new `JobStatus`, such as `running`; `warning` or `problem`; a user's
            request, such as `stop-requested`; or a change to a queue, such as `queue-closed`.
        message: The reason, for people. It may be empty.
        job: The job's id, or None for a queue's event.
        attempt: The job's latest attempt, from 1; 0 before the first.
        actor: The user who caused it. Empty when the host did.
    """

    id: int = 0
    time: float
    type: str
    message: str
    job: str | None = None
    attempt: int = 0
    runtime: str = ""
    queue: str = ""
    actor: str = ""
