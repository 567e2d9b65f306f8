"""The contract for starting a job's replicas all together or not at all."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from oarlock._contracts.plugin import Check, Plugin
from oarlock._contracts.runtime import Manifest, RuntimeClient
from oarlock._model.attempt import Job
from oarlock._model.pod import Pod
from oarlock._model.queue import QuotaSummary


@dataclass(frozen=True, kw_only=True)
class Gang:
    """A gang scheduler's record of one attempt.

    While it is `waiting` no pod is created; a `withdrawn` one goes back to its queue.
    `reason` is shown while the job is pending. `details` is the scheduler's own.
    """

    name: str
    state: Literal["waiting", "ready", "withdrawn"] = "ready"
    reason: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)


class GangScheduler(Plugin, ABC):
    """Chosen by a runtime's `gang_scheduler`. Every method can be repeated."""

    queue_plugin: ClassVar[str | None] = None
    """The `QueueInterface` that mirrors queues for this scheduler, if it needs one."""

    def __init__(self, runtime: RuntimeClient, options: BaseModel | None = None) -> None:
        super().__init__(options)
        self.runtime = runtime

    def plugin_name(self) -> str:
        """The name that a runtime's `gang_scheduler` gives."""
        return self.name

    def scheduler_name(self) -> str | None:
        """The cluster scheduler that bound pods are sent to; None for the default one."""
        return None

    def check(self) -> None:
        """Find out whether it can work on this runtime. Called at submission, and by `doctor`.

        Raises:
            InputError: It cannot, and this says why. If it was only the runtime's default, the next
                default is used; otherwise the job is refused.
        """

    def diagnose(self) -> Sequence[Check]:
        """Further lines for `doctor`, once `check` has passed. They refuse no job."""
        return ()

    @abstractmethod
    def create_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        """Create the attempt's gang, or bring the existing one up to date.

        Called before any pod exists, and again until the gang is `ready` and its pods are created.

        Args:
            pods: All of the attempt's pods, not yet bound.

        Raises:
            UnavailableError: The job waits, as for a `waiting` gang. Any other exception fails it.
        """

    @abstractmethod
    def bind_pod_to_gang(self, job: Job, pod: Pod, gang: Gang) -> Pod:
        """A copy of `pod` that belongs to `gang`, as by a label, a scheduler's name or a node.

        Called for each pod just before it is created, and for `--dry-run`. It does no I/O.
        """

    @abstractmethod
    def get_gang(self, job: Job) -> Gang | None:
        """The gang as it is now, or None. Asked while any of the attempt's pods is pending.

        Its `reason` is shown, and a `withdrawn` gang sends the job back to its queue.
        """

    @abstractmethod
    def delete_gang(self, job: Job) -> None:
        """Remove the gang. One that is gone, or was never created, is no error.

        Called once no pod is live, however the attempt ended, or when the runtime refused them.
        """

    def preview_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        """Offline: the gang that `--dry-run` binds pods to. It shows `details["manifest"]`."""
        return Gang(name=job.id)

    def close(self) -> None:
        """Let go of threads and files. Gangs stay as they are."""

    # For one that chooses nodes itself

    def list_node_quota(self) -> QuotaSummary:
        """The nodes as it sees them, with what it holds on each."""
        return self.runtime.list_node_quota()

    def forecast(
        self, jobs: Sequence[Job], listing: Sequence[Manifest] | None, strategy: str | None
    ) -> Sequence[Mapping[str, Any]]:
        """For each job, in JSON's types: where it would go after those before it. Holds nothing.

        A `listing` of nodes and pods stands in for the runtime.
        """
        raise NotImplementedError

    def history(
        self, *, decision: str | None, before: str | None, limit: int, forecasts: bool
    ) -> Sequence[Mapping[str, Any]]:
        """Its decisions in JSON's types, newest first; or the one named, in full."""
        raise NotImplementedError


class NoGang(GangScheduler):
    """Enough where admission itself knows the capacity, as on one machine."""

    name = "none"

    def create_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        return Gang(name=job.id)

    def bind_pod_to_gang(self, job: Job, pod: Pod, gang: Gang) -> Pod:
        return pod

    def get_gang(self, job: Job) -> Gang | None:
        return None

    def delete_gang(self, job: Job) -> None:
        """There is no record to remove."""
