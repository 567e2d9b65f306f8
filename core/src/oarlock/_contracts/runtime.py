"""The contract for a place where replicas run."""

import builtins
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

from pydantic import BaseModel

from oarlock._contracts.guarded_policy import GuardedPolicy
from oarlock._contracts.plugin import Check, Listener, ListenerType, Plugin
from oarlock._model.job import FrameworkVersion, Job, ReplicaState
from oarlock._model.log import LogPage, LogRequest
from oarlock._model.pod import Address, Pod
from oarlock._model.queue import QueueInfo, QuotaSummary
from oarlock._model.resources import Resources
from oarlock._model.spec import JobSpec

Manifest: TypeAlias = dict[str, Any]
"""An object as a plain dictionary, named by `["metadata"]["name"]`."""
JobType: TypeAlias = Literal["single", "distributed"]


class QueueCatalog(Protocol):
    """The host's stored queues. Each write is one transaction, and an event."""

    def get(self, runtime: str, name: str) -> QueueInfo | None: ...
    def put(self, queue: QueueInfo) -> None: ...
    def remove(self, runtime: str, name: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class RuntimeContext:
    """What the host lends a runtime.

    `name` is its name in the configuration, and `config_dir` the base of relative paths there.
    `home_id` tells this home's objects from another's. `folder` is the runtime's own, for
    state that must outlast the driver; it may not exist yet. `plugin_folder` is the same
    for all runtimes, and each plugin keeps to names that begin with its own. `log_max_size` caps
    each replica's log. `driver_command` starts the home's driver, unless one runs.
    `policies` makes a fresh set of the configured policies; close each when done.
    """

    name: str
    home_id: str
    folder: Path
    plugin_folder: Path
    config_dir: Path
    queues: QueueCatalog
    log_max_size: int = 100 << 20
    driver_command: tuple[str, ...] = ()
    clock: Callable[[], float] = time.time
    policies: Callable[[], Sequence[GuardedPolicy]] = tuple


class RuntimeClient(Plugin, ABC):
    """A machine or a cluster. `name` is the `type` that a configuration gives it.

    Every method can be repeated, by a later process too, and has a timeout. One that cannot
    reach the runtime raises `UnavailableError`; it never reports things as gone.
    """

    gang_schedulers: ClassVar[Sequence[str]] = ("none",)
    """The default is the first of these that is installed and available."""
    ships_code: ClassVar[bool] = False
    """Whether jobs get a snapshot unless they say `snapshot = false`."""

    def __init__(self, context: RuntimeContext, options: BaseModel | None = None) -> None:
        super().__init__(options)
        self.context = context
        self._listeners: dict[ListenerType, builtins.list[Listener]] = {}

    # Identity

    def cluster(self) -> str:
        """A description for people."""
        return f"{self.cluster_name()} ({self.name})"

    def cluster_id(self) -> str:
        """Equal for two clients exactly when they reach the same objects."""
        return f"{self.context.home_id}/{self.context.name}"

    def cluster_name(self) -> str:
        return self.context.name

    def pinned_options(self) -> dict[str, Any]:
        """Resolved options that a job keeps for life, so that no later edit can redirect it."""
        return {}

    def job_framework_version(self, job_type: JobType, framework: str) -> FrameworkVersion:
        """The kind of object that runs such a job here; it selects the job plugin."""
        return FrameworkVersion(framework)

    def get_job_type_framework(self, kind: FrameworkVersion) -> tuple[JobType, str]:
        """The inverse of `job_framework_version`."""
        return "distributed", kind.framework

    def diagnose(self) -> Sequence[Check]:
        """Whether jobs could run now. An exception counts as a failed check."""
        quota = self.list_node_quota()
        return [Check("nodes", bool(quota.nodes), f"{len(quota.nodes)}, with {quota.total}")]

    def close(self) -> None:
        """Let go of connections and files. Replicas keep running."""

    # Capacity

    @abstractmethod
    def list_node_quota(self) -> QuotaSummary:
        """Total and idle resources of each node that can take replicas."""

    def capacity(self) -> Resources | None:
        """The total that admission may hand out, or None if the runtime decides what fits."""
        return None

    # Objects of any kind, for gang, queue and operator plugins

    @abstractmethod
    def get(self, kind: FrameworkVersion, name: str) -> Manifest | None:
        """The object, or None if there is none."""

    @abstractmethod
    def list(
        self, kind: FrameworkVersion, labels: Mapping[str, str] | None = None
    ) -> builtins.list[Manifest]:
        """Every object of the kind that has all of `labels`."""

    @abstractmethod
    def create(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        """Create the object, unless one has its name. Returns the one that exists now."""

    @abstractmethod
    def update(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        """Replace the object; `NotFoundError` if there is none."""

    @abstractmethod
    def patch(self, kind: FrameworkVersion, name: str, changes: Manifest) -> Manifest:
        """Apply a JSON merge patch; `NotFoundError` if there is no such object."""

    @abstractmethod
    def delete(self, kind: FrameworkVersion, name: str) -> None:
        """Remove the object. One that is gone already is no error."""

    def owner_reference(self, job: Job) -> Mapping[str, Any] | None:
        """The owner for objects that should go with the attempt. Valid after `allot`."""
        return None

    # Listeners

    def register_listener(self, listener_type: ListenerType, listener: Listener) -> None:
        """Call `listener` when a job's objects, one of its replicas, or a queue changes."""
        listeners = self._listeners.setdefault(listener_type, [])
        if listener not in listeners:
            listeners.append(listener)

    def start_listener(self, listener_type: ListenerType, stop: threading.Event) -> None:
        """Call `notify` from the background until `stop` is set. Returns at once.

        A runtime that never does still works, at the pace of the host's resync timer.
        """

    def notify(self, listener_type: ListenerType, key: str) -> None:
        """Call the registered listeners."""
        for listener in tuple(self._listeners.get(listener_type, ())):
            listener(key)

    # Replicas

    def adapt(self, spec: JobSpec, warn: Callable[[str], None]) -> JobSpec:
        """Offline, before `validate`: the job as it will run here. `warn` of what it loses."""
        return spec

    def validate(self, spec: JobSpec) -> Sequence[str]:
        """Offline: raise `InputError` if the job cannot run here. Returns warnings."""
        return ()

    def capture_environment(self) -> Mapping[str, str]:
        """In the submitter's process: what jobs keep of its environment, as `Job.shell_env`."""
        return {}

    def snapshot_limit(self) -> int:
        """The largest snapshot, in compressed bytes."""
        return 256 << 20

    def output_dir(self, job: Job) -> str | None:
        """Offline: where replicas find the job's lasting folder, if it has one."""
        return None

    @abstractmethod
    def allot(
        self, job: Job, ports: Mapping[str, Sequence[str]], *, dry_run: bool = False
    ) -> Mapping[str, Address]:
        """An address for each replica, by name, with the named `ports` of its role.

        The same attempt gets the same answer until `release`. A dry run is offline and
        holds nothing.
        """

    def render_pods(self, job: Job, pods: Sequence[Pod]) -> Sequence[Manifest]:
        """Offline: what `create_pods` would make, for `--dry-run`."""
        return [
            {
                "replica": pod.name,
                "command": [*pod.command],
                "env": {**pod.default_env, **pod.env},
                "labels": dict(pod.labels),
            }
            for pod in pods
        ]

    @abstractmethod
    def create_pods(self, job: Job, pods: Sequence[Pod]) -> None:
        """Start each pod that this attempt has never started. None may start twice."""

    @abstractmethod
    def list_pods(self, job: Job) -> Sequence[ReplicaState]:
        """The attempt's replicas. One that is left out does not exist, and is lost if it did."""

    def update_pods(self, job: Job) -> None:
        """Apply the job's current labels and annotations, where the runtime has any."""

    @abstractmethod
    def stop_pods(self, job: Job, *, force: bool = False) -> None:
        """Begin to end every replica: TERM, then KILL after the grace period or with `force`.

        Called until no replica is live, and also for an attempt that never started.
        """

    @abstractmethod
    def release(self, job: Job) -> None:
        """Free all that the attempt held, except its logs. No replica is live."""

    @abstractmethod
    def read_log(self, job: Job, request: LogRequest) -> LogPage:
        """A page of a replica's log, from any process, until the job is deleted."""

    def launch_warnings(self, job: Job) -> Sequence[str]:
        """Once the attempt has started: what its owner should know about what it was given."""
        return ()

    def read_report(self, job: Job, replica: str) -> str:
        """What a replica that has ended wrote to OARLOCK_REPORT_FILE, even after `release`."""
        return ""

    def last_output_at(self, job: Job) -> float | None:
        """When any replica last printed. Asked only for jobs with a stall timeout."""
        return None
