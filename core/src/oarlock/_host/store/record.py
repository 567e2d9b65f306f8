"""What the store keeps about a job.

A new field needs a default, and a default never changes: records leave out what has it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from oarlock._model.job import FrameworkVersion, JobStatus, ReplicaState
from oarlock._model.resources import Resources
from oarlock._model.sweep import Point

if TYPE_CHECKING:
    from oarlock._model.spec import JobSpec

if TYPE_CHECKING:
    from dataclasses import replace as replace
else:

    def replace(record, /, **changes):
        """As in `dataclasses`, whose own took a tenth of a short job's time in the controller."""
        new = object.__new__(type(record))
        vars(new).update(vars(record), **changes)
        return new


# How many random letters end a job's id.
ID_LETTERS = 7


@dataclass(frozen=True, kw_only=True)
class Binding:
    """The plugins that run a job, fixed at submission.

    `options` are the runtime's at that time, for when it leaves the configuration.
    """

    runtime_type: str
    options: dict[str, Any]
    pinned: dict[str, Any]
    kind: FrameworkVersion
    gang_scheduler: str
    replicated: bool
    # Whether the runtime restarts a failed gang by itself, and so may be attempts ahead of us.
    runtime_restarts: bool = False
    # The Unix account that it runs as, and that account's folder. Here, because a release that
    # does not know them must not run the job.
    account: str = ""
    account_folder: str = ""


@dataclass(frozen=True)
class Ending:
    """The decision to end the open attempt, and the job's status once it is gone."""

    then: JobStatus
    reason: str = ""


@dataclass(frozen=True)
class Wait:
    """What admission remembers about a blocked job.

    `lacked` holds (queue, resource) pairs, with "" for the runtime itself. `claiming` says that
    others are stopping to free resources for it.
    """

    overtaken: int = 0
    lacked: frozenset[tuple[str, str]] = frozenset()
    claiming: bool = False
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class After:
    """A dependency. A sweep was `met` by its points up to the one whose `seq` is `as_of`."""

    id: str
    name: str
    is_sweep: bool = False
    any_verdict: bool = False
    met: bool = False
    as_of: int = 0


@dataclass(frozen=True)
class Unknown:
    """A record that a newer Oarlock wrote: as `stored`, and as far as it was `understood`.

    `needs` names what this release would have to know in order to run the job.
    """

    stored: dict[str, Any]
    understood: dict[str, Any]
    needs: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    # Unknown keys are noticed, so that `record_format` can keep them.
    __pydantic_config__: ClassVar[Any] = {
        "extra": "forbid",
        "alias_generator": lambda name: "wish" if name == "request" else name,  # its stored key
    }

    id: str
    seq: int = 0
    version: int = 0
    spec: "JobSpec"
    binding: Binding
    user: str = ""
    git_commit: str | None = None
    # Relative to the job's folder if it is inside it, so that a home can be moved.
    output_dir: str | None = None
    # Where people find that folder, if it is not where replicas do: in the home, or as described.
    outputs_come_home: bool = False
    output_location: str | None = None
    # The earlier job whose output folder it resumes in; and whether a later job does so in its.
    output_of: str | None = None
    resumed: bool = False
    point: Point | None = None
    # Points that were stored together share a snapshot and an environment, under this name.
    batch: str = ""
    after: tuple[After, ...] = ()
    # Whether the runtime keeps to its dependencies and its sweep's limit, so that we need not.
    handed_over: bool = False
    # The key of the Python environment that submitted it; see `installations`.
    installation: str = ""
    # Whether its logs are plain files in its folder, which can be read without any plugin.
    log_files: bool = False
    unknown: Unknown | None = None

    status: JobStatus = JobStatus.QUEUED
    reason: str = ""
    # Why the host cannot act on the job just now.
    problem: str = ""
    warnings: tuple[str, ...] = ()
    wait: Wait = field(default_factory=Wait)

    # What users have asked for, until the controller has done it
    request: Literal["stop", "kill", "abandon", "suspend"] | None = None
    deleting: Literal["all", "keep-output"] | None = None
    relabel: bool = False
    target: int | None = None
    rescale: bool = False

    # The latest attempt. It is open from admission until it is seen gone.
    attempt: int = 0
    open: bool = False
    launched: bool = False
    ending: Ending | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    next_sizes: dict[str, int] | None = None
    replicas: tuple[ReplicaState, ...] = ()
    retries: dict[str, int] = field(default_factory=dict)

    submitted_at: float
    waiting_since: float
    first_started_at: float | None = None
    started_at: float | None = None
    running_at: float | None = None
    ending_at: float | None = None
    failing_since: float | None = None
    not_before: float = 0.0
    ran_for: float = 0.0
    finished_at: float | None = None
    expires_at: float | None = None

    @property
    def runtime(self) -> str:
        return self.spec.runtime or ""

    @property
    def queue(self) -> str:
        return self.spec.queue or ""

    @property
    def needs_newer(self) -> str:
        """Why this release cannot run the job, if that is so."""
        if not (self.unknown and self.unknown.needs):
            return ""
        names = (path.removeprefix("spec.") for path in self.unknown.needs)
        return f"needs a newer Oarlock, which knows its {', '.join(names)}"

    @property
    def state_known(self) -> bool:
        """Whether this release can tell what the job is doing, and so may end or change it."""
        return all(
            path.startswith("spec.") for path in (self.unknown.needs if self.unknown else ())
        )

    @property
    def holding(self) -> bool:
        """Whether it counts against its queue. It keeps its resources between restarts."""
        return self.open or self.status == JobStatus.RESTARTING

    @property
    def blocked(self) -> bool:
        """Whether it still waits for a dependency."""
        return not all(dependency.met for dependency in self.after)

    @property
    def restarting(self) -> bool:
        """Whether its attempt is ending, for another like it."""
        return bool(self.ending and self.ending.then == JobStatus.RESTARTING)

    @property
    def active(self) -> bool:
        """Whether it needs a controller."""
        if self.status == JobStatus.SUSPENDED:
            return self.request is not None
        return not self.status.final or self.deleting is not None

    def sizes_with(self, elastic_size: int | None = None) -> dict[str, int]:
        """Every role's size; the elastic one as given, else its smallest."""
        return {
            name: (elastic_size or role.bounds[0]) if role.elastic else role.replicas
            for name, role in self.spec.roles.items()
        }

    def demand(self, sizes: Mapping[str, int]) -> Resources:
        roles = self.spec.roles
        return sum((roles[name].resources * size for name, size in sizes.items()), Resources())

    def held_sizes(self) -> dict[str, int]:
        """While it is resized, it holds resources for both the old gang and the new."""
        later = self.next_sizes or {}
        return {name: max(size, later.get(name, 0)) for name, size in self.sizes.items()}

    def held(self) -> Resources:
        return self.demand(self.held_sizes()) if self.holding else Resources()


@dataclass(frozen=True, kw_only=True)
class AttemptRecord:
    """An attempt that is over."""

    number: int
    sizes: dict[str, int]
    reason: str
    replicas: tuple[ReplicaState, ...]
