"""A sweep: ordinary jobs that were submitted together, and go by one name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from oarlock._model.job import JobStatus

MAX_POINTS = 100_000


@dataclass(frozen=True, kw_only=True)
class Point:
    """A job's place in the sweep whose id is `sweep`. It is `replaced` once it has been rerun."""

    sweep: str
    index: int
    parameters: Mapping[str, str] = field(default_factory=dict)
    replaced: bool = False


@dataclass(frozen=True, kw_only=True)
class SweepInfo:
    """`counts` has its points by status, and `deleted` those that are gone. Reruns replace theirs.

    It has `succeeded` only if all `size` of them have. `commands` has each role's, with its
    placeholders.
    """

    id: str
    name: str
    status: JobStatus
    counts: Mapping[str, int]
    deleted: Mapping[str, int]
    size: int
    max_parallel: int | None
    runtime: str
    queue: str
    user: str
    submitted_at: float
    commands: Mapping[str, str | tuple[str, ...] | None]


def overall_status(counts: Mapping[str, int]) -> JobStatus:
    live = {status for status in map(JobStatus, counts) if not status.final}
    if live - {JobStatus.QUEUED, JobStatus.SUSPENDED, JobStatus.PENDING}:
        return JobStatus.RUNNING
    order = ("pending", "queued", "suspended", "failed", "terminated")
    return JobStatus(next((status for status in order if status in counts), "succeeded"))


def describe_counts(counts: Mapping[str, int], deleted: Mapping[str, int] | None = None) -> str:
    parts = [f"{counts[status]:,} {status}" for status in JobStatus if counts.get(status)]
    return ", ".join(
        parts + [f"{n:,} {status} and deleted" for status, n in (deleted or {}).items()]
    )
