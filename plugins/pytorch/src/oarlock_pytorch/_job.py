"""The `pytorch` framework.

Every command that loads plugins imports this module, so each method imports its own helpers.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from oarlock import Job, JobSpec, Peers, Replica, ReplicaState, ReplicatedJob, Role
from oarlock_pytorch._options import PORT, PyTorchOptions

_LAUNCHER_FILE = "start_ranks.py"


class PyTorch(ReplicatedJob):
    """One process group over all replicas. The master, or else worker 0, hosts its store."""

    framework = "pytorch"
    job_options_model = PyTorchOptions
    option_grants = dict.fromkeys(["launcher", "success_policy"], "")
    roles: ClassVar[Mapping[str, Role]] = {
        "master": Role(ports=[PORT], max_replicas=1, multiprocess=True),
        "worker": Role(ports=[PORT], multiprocess=True),
    }
    identity_variables = (
        *("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        *("NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK"),
        *("ROLE_WORLD_SIZE", "TORCHELASTIC_*", "PET_MASTER_*", "PET_RDZV_*", "PET_LOCAL_ADDR"),
        *("PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE"),
        *("PL_TRAINER_NUM_NODES", "PL_TRAINER_DEVICES", "PL_GLOBAL_SEED", "PL_SEED_WORKERS"),
        *("LT_CLI_USED", "LT_NUM_NODES", "LT_DEVICES", "LT_ACCELERATOR", "LT_STRATEGY"),
        *("LT_PRECISION", "ACCELERATE_USE_*", "ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_*"),
        *("ACCELERATE_DEEPSPEED_*", "FSDP_*", "PARALLELISM_CONFIG_*", "FORK_LAUNCHED"),
        *("CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE"),  # DeepSpeed's
    )

    def configure(self, spec: JobSpec) -> JobSpec:
        from oarlock_pytorch import _forms

        return _forms.configure(spec)

    def submission_warnings(self, spec: JobSpec) -> Sequence[str]:
        from oarlock_pytorch import _warnings

        return _warnings.about_gpus(spec)

    def command(self, replica: Replica) -> Sequence[str]:
        from oarlock_pytorch import _forms, _launchers, _shell, _variables

        spec, written = replica.job.spec, replica.spec.command
        if own := _forms.own_launchers(spec, replica.spec):
            port = replica.ports[PORT]
            added = [(c.script, _launchers.flags(replica, c, port)) for c in own if c.script]
            return _shell.keeping_startup(_shell.insert(written, added))
        command = _shell.keeping_startup(written)
        if not _forms.has_launchers(spec):
            return command
        from oarlock_pytorch import _wrapping

        if not _forms.uses_rank_launcher(replica.job):
            return _wrapping.under_torchrun(written, command)
        file = replica.file(_LAUNCHER_FILE) if self._has_files() else None
        return _wrapping.under_rank_launcher(written, command, _variables.first_rank(replica), file)

    def replica_files(self, replica: Replica) -> Mapping[str, str]:
        from oarlock_pytorch import _forms, _ranks

        needed = _forms.uses_rank_launcher(replica.job) and self._has_files()
        return {_LAUNCHER_FILE: _ranks.source()} if needed else {}

    def environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        from oarlock_pytorch import _variables

        return _variables.required(replica, peers)

    def default_environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        from oarlock_pytorch import _forms, _ranks, _variables
        from oarlock_pytorch._ranks.protocol import SOURCE_VARIABLE

        env = _variables.defaults(replica)
        if _forms.uses_rank_launcher(replica.job) and not self._has_files():
            env[SOURCE_VARIABLE] = _ranks.source()
        return env

    def python_startup(self, replica: Replica) -> str:
        from oarlock_pytorch import _variables

        return _variables.python_startup(replica)

    def succeeded(self, job: Job, replicas: Sequence[ReplicaState]) -> bool:
        from oarlock_pytorch import _success

        return super().succeeded(job, replicas) or _success.has_succeeded(job, replicas)

    def tolerates(self, job: Job, failed: ReplicaState, replicas: Sequence[ReplicaState]) -> bool:
        from oarlock_pytorch import _success

        return _success.is_decided(job, replicas)

    def attempt_warnings(
        self, job: Job, replicas: Sequence[ReplicaState], reports: Mapping[str, Sequence[str]]
    ) -> Sequence[str]:
        from oarlock_pytorch import _success, _warnings

        return [*_warnings.about_attempt(job, replicas, reports), *_success.warnings(job, replicas)]

    def find_error(self, lines: Sequence[str]) -> str | None:
        from oarlock_pytorch import _errors

        return _errors.find_cause(lines, super().find_error)

    def inner_exit_codes(self, lines: Sequence[str]) -> Collection[int]:
        from oarlock_pytorch import _errors

        return _errors.exit_codes(lines)

    def is_collateral(self, error: str) -> bool:
        from oarlock_pytorch import _errors

        return _errors.is_secondary(error)

    def _has_files(self) -> bool:
        return "files" in self.runtime.capabilities
