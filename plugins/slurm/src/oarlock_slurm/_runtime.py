"""The `slurm` runtime.

Every command that loads plugins imports this module, so each method imports its own helpers.
"""

import hashlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from oarlock import (
    Address,
    Check,
    Failure,
    FileEntry,
    InputError,
    Job,
    JobSpec,
    LogFile,
    Manifest,
    OarlockError,
    Pod,
    PodProcess,
    QuotaSummary,
    ReplicaState,
    ReplicaSupervisor,
    RuntimeClient,
    RuntimeContext,
    UnavailableError,
)
from oarlock_slurm._options import JobOptions, SlurmOptions, check_joinable, is_batch

if TYPE_CHECKING:
    from oarlock_slurm._cluster import Cluster

# Below the range from which Linux takes the ports of outgoing connections.
_PORTS = range(15000, 32000)
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class SlurmRuntime(RuntimeClient):
    """Each gang is one batch job, whose agent starts the replicas and restarts them."""

    name = "slurm"
    options_model = SlurmOptions
    job_options_model = JobOptions
    options: SlurmOptions
    ships_code = True
    capabilities = (
        *ReplicaSupervisor.capabilities,
        *("restarts", "outputs", "dependencies", "exec", "attach"),
    )
    option_grants: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("partition", "constraint", "gpu_type", "setup"), ""),
        # These can spend another project's budget, or ask Slurm for anything.
        **dict.fromkeys(("account", "qos", "exclusive", "sbatch"), "options.slurm"),
    }

    def __init__(self, context: RuntimeContext, options: BaseModel | None = None) -> None:
        super().__init__(context, options)
        self._lock = threading.Lock()
        self._made: Cluster | None = None

    @property
    def _cluster(self) -> "Cluster":
        from oarlock_slurm._cluster import Cluster

        with self._lock:
            self._made = self._made or Cluster(self.context, self.options, self._changed)
            return self._made

    def _changed(self, job_id: str) -> None:
        self.notify("task", job_id)

    def start_listener(self, listener_type: str, stop: threading.Event) -> None:
        """Nothing to start: an attempt is followed from when it is first looked at."""

    def close(self) -> None:
        if self._made:
            self._made.close()

    def cluster_name(self) -> str:
        return self.options.ssh or self.context.name

    def list_node_quota(self) -> QuotaSummary:
        return self._cluster.nodes()

    def diagnose(self) -> Sequence[Check]:
        spec = JobSpec.model_validate({"roles": {"worker": {"command": "true"}}})
        trial = Job(id="doctor", spec=spec, attempt=1, sizes={"worker": 1}, folder=Path())
        return [*self._cluster.diagnose(trial)]

    # At submission

    def validate(self, spec: JobSpec) -> Sequence[str]:
        warnings = [f"{what}: does not apply on Slurm" for what in _only_for_pods(spec)]
        if spec.after or spec.after_any:
            check_joinable(self.options.for_job(spec).sbatch or ())
        for name, role in spec.roles.items():
            if role.command is None:
                message = 'is required on Slurm, as in command = "python train.py"'
                raise InputError(message, field=f"roles.{name}.command")
            for resource in role.resources.keys() - {"cpu", "memory", "gpu"}:
                fix = "options.slurm.sbatch can, with --gres or --tmp"
                warnings.append(f"roles.{name}.resources.{resource}: is not asked of Slurm; {fix}")
            for where, env in (("env", spec.env), (f"roles.{name}.env", role.env)):
                for variable in env.keys() & _GPU_VARIABLES:
                    message = "is set from resources.gpu, to the GPUs that Slurm gives; remove it"
                    raise InputError(message, field=f"{where}.{variable}")
            if is_batch(spec) and (role.image or spec.image):
                warnings.append("image: is ignored, as a batch script needs the cluster's own srun")
        gpus = {role.resources.gpu for role in spec.roles.values()} - {0}
        if len(gpus) > 1:
            warnings.append(f"Slurm's tasks are all alike, so each with GPUs will hold {max(gpus)}")
        return warnings

    def pinned_options(self) -> dict[str, Any]:
        cluster = self._cluster
        try:
            cluster.log_in()
        except UnavailableError:  # the job waits, and says so, if it is known where it would run
            if cluster.root(offline=True).startswith("~"):
                raise
        config = cluster.ssh_config and str(cluster.ssh_config)
        return {"ssh": self.options.ssh, "ssh_config": config, "folder": cluster.root()}

    def capture_environment(self) -> Mapping[str, str]:
        """On a login node, as sbatch would. A laptop's variables mean nothing on the cluster."""
        shell = {} if self.options.ssh else ReplicaSupervisor.capture_environment()
        left_out = ("OARLOCK_PROCESS_", *_GPU_VARIABLES)
        return {name: value for name, value in shell.items() if not name.startswith(left_out)}

    def snapshot_limit(self) -> int:
        return self.options.snapshot_limit

    def output_dir(self, job: Job) -> str:
        return self._cluster.output(job)

    def input_dir(self, job: Job) -> str:
        return self._cluster.dependencies.input_dir(job, self._cluster.root(offline=True))

    def max_submitted(self) -> int:
        return self._cluster.submit_limit() or super().max_submitted()

    def render_pods(self, job: Job, pods: Sequence[Pod]) -> Sequence[Manifest]:
        from oarlock_slurm import _script

        options = self.options.for_job(job.spec)
        words = _script.arguments(job, options, self._cluster.name(job, job.attempt))
        notes = _script.describe(job, pods, options.setup, variables=True)
        script = _script.batch_script(words, options.python, notes)
        return [{"script": script, "replicas": super().render_pods(job, pods)}]

    # Attempts

    def allot(
        self, job: Job, ports: Mapping[str, Sequence[str]], *, dry_run: bool = False
    ) -> Mapping[str, Address]:
        """The ports follow from the attempt, so a further allocation gets others."""
        seed = f"{self.context.home_id} {job.id} {job.attempt}"
        at, addresses = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:4]), {}
        for role, index in job.members():
            numbers = {name: _PORTS[(at + n) % len(_PORTS)] for n, name in enumerate(ports[role])}
            addresses[f"{role}-{index}"] = Address(job.placeholder(f"{role}-{index}"), numbers)
            at += len(numbers)
        return addresses

    def create_pods(self, job: Job, pods: Sequence[Pod]) -> None:
        self._cluster.start(job, pods, ReplicaSupervisor(self))

    def launch_warnings(self, job: Job) -> Sequence[str]:
        from oarlock_slurm import _record

        record = _record.load(job)
        return record.warnings if record else ()

    def list_pods(self, job: Job) -> Sequence[ReplicaState]:
        from oarlock_slurm import _record, _verdicts

        record = self._cluster.watcher.look(job)
        if record and (job.spec.timeout or job.spec.stall_timeout):
            # Or time that passed after its end would be held against it.
            self._cluster.watcher.confirm(job, record)
            record = _record.load(job)
        return _verdicts.replicas(job, record) if record else ()

    def attempt_failure(self, job: Job) -> Failure | None:
        from oarlock_slurm import _record, _verdicts

        record = _record.load(job)
        return _verdicts.failure(job, record) if record else None

    def has_restarted(self, job: Job) -> bool:
        record = self._cluster.watcher.look(job)
        return bool(record and record.goes_on and not record.released)

    def last_output_at(self, job: Job) -> float | None:
        """When output last reached the home. What has not been read does not count as silence."""
        if self._cluster.watcher.is_behind(job):
            return time.time()
        folders = (job.replica_folder(f"{role}-{index}") for role, index in job.members())
        return max(filter(None, (LogFile(one).last_written() for one in folders)), default=None)

    def stop_pods(self, job: Job, *, force: bool = False) -> None:
        self._cluster.stop(job, force=force)

    def keep_outputs(self, job: Job) -> Sequence[str]:
        return self._cluster.keep_outputs(job)

    def read_files(self, job: Job, path: str) -> Iterator[bytes]:
        return self._cluster.read_files(job, path)

    def list_files(self, job: Job, path: str, limit: int) -> Sequence[FileEntry]:
        return self._cluster.list_files(job, path, limit)

    def release(self, job: Job) -> None:
        self._cluster.release(job)

    # Inside replicas

    def exec_in_pod(
        self,
        job: Job,
        replica: str,
        command: Sequence[str],
        terminal: tuple[int, int] | None = None,
    ) -> PodProcess:
        return self._cluster.enter(job, replica, command, terminal)

    def attach_to_pod(self, job: Job, terminal: tuple[int, int] | None = None) -> PodProcess:
        return self._cluster.enter(job, "{}-{}".format(*job.members()[0]), (), terminal)

    def run_in_pods(
        self, job: Job, replicas: Sequence[str], script: str, timeout: float
    ) -> Mapping[str, str | OarlockError]:
        return self._cluster.run_script(job, replicas, script, timeout)


def _only_for_pods(spec: JobSpec) -> list[str]:
    """What a workstation ignores of a job that was written for pods, Slurm ignores too."""
    local = spec.options.get("local", {})
    ignored = [what for what in local.get("ignores", ()) if what != "image"]
    return [*ignored, "workingDir"] if local.get("working_dir") else ignored
