"""A job's attempt as plugins see it, and what they report back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from oarlock._model.job import JobStatus, ReplicaState
from oarlock._model.spec import STDIN, JobSpec
from oarlock._model.sweep import Point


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
    `output_of` is the id of an earlier job whose output folder this one resumes in.
    `point` is its place in a sweep. `dependencies` are those of `after`, and then of `after_any`;
    they are given only to `submit` and `render`, and so to `create_pods`.

    For a runtime that claims `restarts`: `retries` has the restarts so far, by budget.
    `restarting` says that the attempt is ending, and that another will follow it.
    `restart_plan` is given to `create_pods`, if the runtime may restart the gang.

    While the job's last attempt is being stopped and released, `verdict` is the status that the
    job will end in; unless its replicas succeed first, or its outputs cannot be kept.

    `interrupted` says that the attempt is ending only for a preemption, suspension or resize.
    `account` is the Unix account that a server's job runs as, on a runtime that has an
    `accounts_folder`. Its code and output are then in `account_folder`, outside the home.
    `python_startup` is the `Inspector`'s. It is given only to `submit` and `render`.

    For a runtime that claims `dependencies`: it must hold the job until each dependency is `met`,
    and run at most `max_parallel` points of its sweep at once, if that is set.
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
    retries: Mapping[str, int] = field(default_factory=dict)
    restarting: bool = False
    restart_plan: "RestartPlan | None" = None
    output_of: str | None = None
    point: Point | None = None
    dependencies: Sequence["Dependency"] = field(default=(), compare=False)
    max_parallel: int | None = None
    verdict: JobStatus | None = None
    interrupted: bool = False
    python_startup: str = field(default="", repr=False, compare=False)
    account: str = ""
    account_folder: Path | None = None

    @property
    def stdin(self) -> str | None:
        """Under `run -i`, what its first replica reads: a `pipe` or a `terminal`."""
        return self.spec.annotations.get(STDIN)

    @property
    def work_folder(self) -> Path:
        """Has the code and output of replicas on the host: `folder`, unless it has an account."""
        return self.account_folder / self.id if self.account_folder else self.folder

    @property
    def output_folder(self) -> Path:
        """Where the host keeps the job's outputs, for a runtime that brings them there."""
        return self.work_folder.with_name(self.output_of or self.work_folder.name) / "output"

    def members(self) -> list[tuple[str, int]]:
        """The role and index of each replica."""
        return [(role, index) for role, size in self.sizes.items() for index in range(size)]

    def replica_folder(self, replica: str) -> Path:
        """Where the host keeps this attempt's log and records of a replica, such as `worker-0`."""
        return self.folder / f"attempt-{self.attempt}" / replica

    def placeholder(self, name: str) -> str:
        """Text that stands for a value which is known only once the replicas start.

        `name` is a replica's name for its host, `secret` for the attempt's secret, or `files` for
        the folder of `Pod.files`. The text is a host name that never resolves. Its value is put in
        as it is, with no quoting. See `Pod.fill`. With a `RestartPlan`, there are also `attempt`
        and `restarts`, for those numbers.
        """
        return f"{self.id}.{name}.invalid"


class Dependency(Protocol):
    """A job or a sweep that another waits for. The first one's output is that job's input."""

    @property
    def id(self) -> str:
        """The job's or the sweep's."""

    @property
    def is_sweep(self) -> bool: ...

    @property
    def any_verdict(self) -> bool:
        """Whether it need only end, and not succeed."""

    @property
    def met(self) -> bool:
        """If not, it is on the same runtime, and each of its live jobs has been launched."""

    def jobs(self) -> Sequence[tuple[Job, JobStatus]]:
        """The job, or the sweep's points in order, at their latest attempts. None if deleted."""

    def folder(self) -> Path:
        """Offline: where `fetch` puts it."""

    def fetch(self) -> Path:
        """Once it is `met`: a folder on the host with all that `$OARLOCK_INPUT_DIR` should hold.

        Outputs are copied from other machines only the first time. Do not change the folder.
        """


class RetryBudget(NamedTuple):
    """Restarts that are counted under their own name instead of against `max_restarts`."""

    name: str
    limit: int


@dataclass(frozen=True, kw_only=True)
class RestartPlan:
    """The framework's rules, for a runtime that restarts a failed gang while no controller runs.

    The pods that come with it serve for every later attempt: the attempt's number and the count
    of restarts are placeholders in them. The host still judges each attempt when it next looks.

    Attributes:
        budgets: By role, what a restart after one of its replicas failed counts against.
        tolerated: Roles that go on without a failed replica, as long as they have another.
        decisive: Groups of replicas, by name, whose success ends the attempt whatever others do.
    """

    budgets: Mapping[str, RetryBudget]
    tolerated: Sequence[str] = ()
    decisive: Sequence[Sequence[str]] = ()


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
