"""The contract for a place where replicas run."""

import builtins
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

from pydantic import BaseModel

from oarlock._contracts.guarded_policy import GuardedPolicy
from oarlock._contracts.plugin import Check, Listener, ListenerType, Plugin
from oarlock._contracts.pod_process import PodProcess
from oarlock._files.listing import FileEntry
from oarlock._files.locks import folder_lock
from oarlock._files.logs import LogFile
from oarlock._files.objects import Manifest as Manifest
from oarlock._files.objects import ObjectFolder
from oarlock._model.attempt import Failure, Job
from oarlock._model.errors import InputError, OarlockError
from oarlock._model.job import FrameworkVersion, ReplicaState
from oarlock._model.log import LogPage, LogRequest
from oarlock._model.pod import Address, Pod
from oarlock._model.queue import QueueInfo, QuotaSummary
from oarlock._model.resources import Resources
from oarlock._model.spec import JobSpec

JobType: TypeAlias = Literal["single", "distributed"]
"""The two shapes of job that `RuntimeClient.job_framework_version` is asked about."""


class QueueCatalog(Protocol):
    """The host's stored queues. Each write is one transaction, and an event."""

    def get(self, runtime: str, name: str) -> QueueInfo | None: ...
    def put(self, queue: QueueInfo) -> None: ...
    def remove(self, runtime: str, name: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class RuntimeContext:
    """What Oarlock gives a runtime plugin to work with.

    Attributes:
        name: The runtime's name in the configuration.
        home_id: Tells this home's objects from another's.
        folder: The runtime's own, for state that must outlast the controller. It may not exist yet.
        plugin_folder: Shared by all plugins. Each keeps to names that begin with its own.
        config_dir: The base of relative paths in the configuration.
        log_max_size: The most bytes to keep of each replica's log.
        driver_command: Starts the home's controller, unless one runs.
        policies: Makes a fresh set of the configured policies. Close each when done.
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

    Six methods are required, and they come first. For each attempt the controller calls `allot`
    and `create_pods`, then `list_pods` until there is a verdict, `stop_pods` until no replica is
    live, and `release`. `ReplicaSupervisor` does most of that for replicas that are processes.

    The controller may be killed at any moment, so every method can be repeated, by a later process
    too. Each has a timeout. One that cannot reach the runtime raises `UnavailableError`, and is
    called again later; it never reports things as gone. "Offline" means that a method contacts
    nothing, because `validate` and `--dry-run` call it.
    """

    gang_schedulers: ClassVar[Sequence[str]] = ("none",)
    """The default is the first of these that is installed and available."""
    ships_code: ClassVar[bool] = False
    """Whether jobs get a snapshot unless they say `snapshot = false`."""
    capabilities: ClassVar[Collection[str]] = ()
    """What it does beyond the required. The conformance suite tests each one that it lists.

    `files`: it provides `Pod.files`. `secret`: it fills in the attempt's secret. A job whose
    framework needs one of these two is refused at submission if it is missing.
    `timeout`: it ends replicas once `Job.time_left` has passed, and never sooner, even if no
    controller runs. Without it, only a running controller enforces the job's timeout.
    `grace_period`: it honours `Pod.grace_period`. Without it, every replica gets the job's.
    `restarts`: it restarts a failed gang by `Job.restart_plan`, even if no controller runs. The
    host then goes through the same attempts, and `create_pods` adopts each that has begun. While
    `Job.restarting`, `stop_pods` and `release` spare the next attempt; otherwise they end all.
    `outputs`: it keeps the job's `outputs`, and restores them where a later attempt, or a job that
    resumes, would lack them. A job that names any is refused at submission if it is missing.
    `isolation`: `read_files` of a full path reads only what the job itself could, so a server
    allows it.
    `dependencies`: it keeps to `Job.dependencies` and `Job.max_parallel`, even if no controller
    runs. Where no limit or policy of the host applies, such jobs are then launched at once. The
    host looks at one only when its dependencies are met. If the runtime has dropped it by then,
    `attempt_failure` says to `requeue` it.
    `exec`: it has `exec_in_pod`, and so `run_in_pods`. `attach`: it has `attach_to_pod`.
    `usage`: by the time of `release`, each replica that ended by itself has a file `usage` in
    `job.replica_folder`, with its CPU seconds and its peak memory in bytes, as in `1.5 8000000`.
    `warn_signal`: it sends that signal `warn_before` the timeout, and before TERM while
    `Job.interrupted`, to the processes that handle it. A job that names one is refused at
    submission if it is missing.
    """
    grant: ClassVar[str | None] = None
    """What a server's user needs to run jobs here: by default `runtime.NAME`, and "" for nothing.

    A subclass with another name does not inherit it.
    """

    def __init__(self, context: RuntimeContext, options: BaseModel | None = None) -> None:
        super().__init__(options)
        self.context = context
        self._listeners: dict[ListenerType, builtins.list[Listener]] = {}

    # Required

    @abstractmethod
    def list_node_quota(self) -> QuotaSummary:
        """The total and idle resources of each node that can take replicas.

        Called by `oarlock nodes`, by `doctor`, and by gang schedulers that choose nodes.
        """

    @abstractmethod
    def allot(
        self, job: Job, ports: Mapping[str, Sequence[str]], *, dry_run: bool = False
    ) -> Mapping[str, Address]:
        """Allocate an address to each replica. Called before `create_pods`, as often as that.

        If hosts are known only once the job is placed, give `job.placeholder(replica)` as each
        host, and fill those in where the replicas start (see `Pod.fill`).

        Args:
            ports: The names of the ports that each role's replicas need.
            dry_run: Be offline, and hold nothing. Any plausible answer will do.

        Returns:
            By replica name, such as `worker-0`. An attempt gets the same answer until `release`.

        Raises:
            UnavailableError: Nothing is free just now. The job waits, and shows the message.
        """

    @abstractmethod
    def create_pods(self, job: Job, pods: Sequence[Pod]) -> None:
        """Start each pod that this attempt has never started. None may start twice.

        Called until it returns once. A pod starts only when its `wait_for` ports accept
        connections, and in the job's snapshot if there is one. Do not wait for that here.

        Raises:
            UnavailableError: The job waits, and shows the message. Any other exception fails it.
        """

    @abstractmethod
    def list_pods(self, job: Job) -> Sequence[ReplicaState]:
        """The attempt's replicas as they are now. Called after each `notify`, and on a timer.

        Returns:
            Those that exist. Once `job.launched`, one that is left out counts as lost.
        """

    @abstractmethod
    def stop_pods(self, job: Job, *, force: bool = False) -> None:
        """Begin to end every replica, and return at once.

        Called until no replica is live, however the attempt ends, and even if it never started.

        Args:
            force: Send KILL now. Otherwise send TERM, and KILL after the grace period.
        """

    @abstractmethod
    def release(self, job: Job) -> None:
        """Free all that the attempt held, except its logs. Called once no replica is live.

        What is gone already is no error.
        """

    # At submission, in the submitter's process

    def adapt(self, spec: JobSpec, warn: Callable[[str], None]) -> JobSpec:
        """Offline, before `validate`: the job as it will run here. `warn` of what it loses."""
        return spec

    def validate(self, spec: JobSpec) -> Sequence[str]:
        """Offline: raise `InputError` if the job cannot run here. Returns warnings."""
        return ()

    def check_submission(self, job: Job, rendered: Sequence[Manifest]) -> Sequence[str]:
        """After `validate`: ask the runtime, and raise `InputError` if it would never run the job.

        Not called by `oarlock validate` or `--dry-run`, and only once for a sweep. Be quick, and
        change nothing. On `UnavailableError` the job is stored all the same. Returns warnings.

        Args:
            job: Its first attempt, with an elastic role at its smallest.
            rendered: What `--dry-run` would print.
        """
        return ()

    def pinned_options(self) -> dict[str, Any]:
        """Resolved options that a job keeps for life, so that no later edit can redirect it."""
        return {}

    def capture_environment(self) -> Mapping[str, str]:
        """What jobs keep of this process's environment. It comes back as `Job.shell_env`."""
        return {}

    def snapshot_limit(self) -> int:
        """The largest snapshot, in compressed bytes. A larger one is refused."""
        return 256 << 20

    def accounts_folder(self) -> Path | None:
        """Offline: where each Unix account gets a folder, if jobs here can run as `Job.account`.

        That takes `ReplicaSupervisor`, and opening nothing in `Job.work_folder` but through it.
        """
        return None

    def output_dir(self, job: Job) -> str | None:
        """Offline: where replicas find the job's lasting folder, as `$OARLOCK_OUTPUT_DIR`."""
        return None

    def output_location(self, job: Job) -> str | None:
        """Offline: where people find that folder, for `status`.

        A runtime that brings outputs home gives `job.output_folder`.
        """
        return job.output_dir

    def input_dir(self, job: Job) -> str | None:
        """Offline: where replicas find the output of `job.dependencies[0]`.

        It becomes `$OARLOCK_INPUT_DIR`, and `create_pods` fills it. None if they cannot have it.
        """
        return None

    def max_submitted(self) -> int:
        """For a runtime that claims `dependencies`: how many of a sweep's points it may hold."""
        return 1000

    def render_pods(self, job: Job, pods: Sequence[Pod]) -> Sequence[Manifest]:
        """Offline: what `create_pods` would make. `--dry-run` prints it.

        It is printed as YAML, unless it has the key `script`; then only that text is.
        """
        return [
            {
                "replica": pod.name,
                "command": [*pod.command],
                "env": {**pod.default_env, **pod.env},
                "labels": dict(pod.labels),
                **({"files": dict(pod.files)} if pod.files else {}),
            }
            for pod in pods
        ]

    def job_framework_version(self, job_type: JobType, framework: str) -> FrameworkVersion:
        """The kind of object that runs such a job here; it selects the job plugin."""
        return FrameworkVersion(framework)

    def get_job_type_framework(self, kind: FrameworkVersion) -> tuple[JobType, str]:
        """The inverse of `job_framework_version`."""
        return "distributed", kind.framework

    # Capacity

    def capacity(self) -> Resources | None:
        """The total that admission may hand out, or None if the runtime decides what fits.

        Called at submission and in each admission pass, so it must be quick.
        """
        return None

    def node_capacities(self) -> Sequence[Resources] | None:
        """Each node's total, or None if that is unknown, as in a cluster that adds nodes.

        Called at submission, which refuses a job whose replicas these nodes could never hold.
        """
        return None

    def max_gpus(self) -> int:
        """What `--gpu all` stands for: the most that one replica could get."""
        return max((node.total.gpu for node in self.list_node_quota().nodes), default=0)

    # While an attempt runs, and after it

    def attempt_secret(self, job: Job) -> str:
        """For `create_pods`: the value of `job.placeholder("secret")`, made on first use."""
        path = job.replica_folder("secret")
        path.parent.mkdir(parents=True, exist_ok=True)
        with folder_lock(path.parent):
            path.touch(0o600)
            if not path.read_text():
                path.write_text(os.urandom(32).hex())
            return path.read_text()

    def has_allocated(self, job: Job) -> bool:
        """Offline: False only if it is certain that `allot` has made nothing for this attempt.

        Such an attempt can be stopped or time out while the runtime cannot be reached: it gets no
        `list_pods`, `stop_pods` or `release`.
        """
        return True

    def launch_warnings(self, job: Job) -> Sequence[str]:
        """Once `create_pods` has returned: what the owner should know about what the job got."""
        return ()

    def attempt_failure(self, job: Job) -> Failure | None:
        """After each `list_pods`: why the whole attempt failed, if no replica is to blame.

        A scheduler's time limit is such a cause. It outranks what the replicas did.
        """
        return None

    def has_restarted(self, job: Job) -> bool:
        """Whether a runtime that claims `restarts` has gone on to a later attempt than this one."""
        return False

    def update_pods(self, job: Job) -> None:
        """After `oarlock update`: apply the job's labels and annotations, if replicas have any."""

    def read_log(self, job: Job, request: LogRequest) -> LogPage:
        """A page of a replica's log. Any process may ask, until the job is deleted.

        The default reads the `LogFile` in `job.replica_folder`. A replica that never started has
        an empty log.
        """
        return LogFile(job.replica_folder(request.replica)).read(request)

    def read_report(self, job: Job, replica: str) -> str:
        """What a replica that has ended wrote to `$OARLOCK_REPORT_FILE`, even after `release`.

        The default reads the file `report` in `job.replica_folder`.
        """
        try:
            return (job.replica_folder(replica) / "report").read_text("utf-8", "replace")
        except FileNotFoundError:
            return ""

    def keep_outputs(self, job: Job) -> Sequence[str]:
        """Once no replica is live, and before `release`: put `outputs` in the output folder.

        It may be repeated after `release`, too.

        Returns:
            Warnings, such as of an output that was never written, or of files that are lost.

        Raises:
            UnavailableError: The attempt stays, and this is called again.
            OarlockError: Outputs could not be kept, so the job does not count as a success.
        """
        return ()

    def read_files(self, job: Job, path: str) -> Iterator[bytes]:
        """A file or folder of a running or finished job, as `pack_files` gives it.

        Any process may ask. The default reads `job.output_dir`, if that is `job.output_folder`.

        Args:
            path: Normalised. Relative to the output folder, which itself is `.`; or a full path
                where the job runs.

        Raises:
            NotFoundError: There is no such path. Raise it at once, or for the first bytes.
        """
        from oarlock._files.streams import pack_files

        if job.output_dir != str(job.output_folder):
            raise InputError(f"a {self.name} runtime cannot copy a job's files")
        return pack_files(job.output_folder, path)

    def list_files(self, job: Job, path: str, limit: int) -> Sequence[FileEntry] | None:
        """At most `limit` entries of a folder that `read_files` could read, in no order.

        With None, which is the default, callers read the names from `read_files`.

        Args:
            path: Normalised, and relative to the output folder.

        Raises:
            NotFoundError: There is no such folder.
        """
        return None

    def last_output_at(self, job: Job) -> float | None:
        """When any replica last printed. For a job with no stall timeout, contact nothing."""
        return None

    # Inside a running replica. Any process may ask.

    def exec_in_pod(
        self,
        job: Job,
        replica: str,
        command: Sequence[str],
        terminal: tuple[int, int] | None = None,
    ) -> PodProcess:
        """Start a command with the replica's folder, variables and GPUs. It ends with the replica.

        Args:
            terminal: The rows and columns of a terminal to run it on. All output is then stream 1.
        """
        raise InputError(f"a {self.name} runtime cannot run commands in its replicas")

    def attach_to_pod(self, job: Job, terminal: tuple[int, int] | None = None) -> PodProcess:
        """Feed the standard input of the first replica, if `job.stdin` says that it has one.

        Its output goes only to its log. `read` returns None once the replica has ended.

        Raises:
            UnavailableError: The replica is not ready for it yet. `read` may raise this too.
        """
        raise InputError(f"a {self.name} runtime cannot give input to its replicas")

    def run_in_pods(
        self, job: Job, replicas: Sequence[str], script: str, timeout: float
    ) -> Mapping[str, str | OarlockError]:
        """Run a short shell script beside each replica. Returns what it printed, or the obstacle.

        The script must see the replica's processes in `/proc`. `$OARLOCK_PIDS` lists them, unless
        the replica has a container to itself. The default uses `exec_in_pod`.
        """
        from oarlock._contracts.pod_scripts import run_by_exec

        return run_by_exec(partial(self.exec_in_pod, job), replicas, script, timeout)

    # Events. They only make the controller look sooner, so a runtime may do without.

    def register_listener(self, listener_type: ListenerType, listener: Listener) -> None:
        """Have `notify` call `listener`: for a `job`'s objects, a `task` (replica) or a `queue`."""
        listeners = self._listeners.setdefault(listener_type, [])
        if listener not in listeners:
            listeners.append(listener)

    def start_listener(self, listener_type: ListenerType, stop: threading.Event) -> None:
        """Call `notify` from the background until `stop` is set. Return at once.

        The controller calls it once for each type, with the first job that needs it.
        """

    def notify(self, listener_type: ListenerType, key: str) -> None:
        """Tell the registered listeners that the job or queue with this id or name has changed."""
        for listener in tuple(self._listeners.get(listener_type, ())):
            listener(key)

    # Objects of any kind, for gang, queue and operator plugins. By default they are files.

    def get(self, kind: FrameworkVersion, name: str) -> Manifest | None:
        """The object, or None if there is none."""
        return ObjectFolder(self.context.folder, kind).get(name)

    def list(
        self, kind: FrameworkVersion, labels: Mapping[str, str] | None = None
    ) -> builtins.list[Manifest]:
        """Every object of the kind that has all of `labels`."""
        return ObjectFolder(self.context.folder, kind).select(labels or {})

    def create(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        """Create the object, unless one has its name. Returns the one that exists now."""
        return ObjectFolder(self.context.folder, kind).create(manifest)

    def update(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        """Replace the object, and return it. Raises `NotFoundError` if there is none."""
        return ObjectFolder(self.context.folder, kind).update(manifest)

    def patch(self, kind: FrameworkVersion, name: str, changes: Manifest) -> Manifest:
        """Apply a JSON merge patch, and return the object. Raises `NotFoundError` if absent."""
        return ObjectFolder(self.context.folder, kind).patch(name, changes)

    def delete(self, kind: FrameworkVersion, name: str) -> None:
        """Remove the object. One that is gone already is no error."""
        ObjectFolder(self.context.folder, kind).delete(name)

    def owner_reference(self, job: Job) -> Mapping[str, Any] | None:
        """The owner for objects that should go with the attempt. Valid after `allot`."""
        return None

    # The client itself

    def cluster(self) -> str:
        """A description for people."""
        return f"{self.cluster_name()} ({self.name})"

    def cluster_id(self) -> str:
        """Equal for two clients exactly when they reach the same objects."""
        return f"{self.context.home_id}/{self.context.name}"

    def cluster_name(self) -> str:
        """A short name for people."""
        return self.context.name

    def diagnose(self) -> Sequence[Check]:
        """For `oarlock doctor`: whether jobs could run now. An exception is a failed check."""
        quota = self.list_node_quota()
        return [Check("nodes", bool(quota.nodes), f"{len(quota.nodes)}, with {quota.total}")]

    def close(self) -> None:
        """Let go of connections and files, when the host is done with it. Replicas keep running."""
