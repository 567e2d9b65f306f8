"""The framework `sbatch`."""

from collections.abc import Mapping
from typing import ClassVar

from oarlock import JobSpec, ReplicatedJob, Role
from oarlock_sbatch._options import BatchOptions


class BatchJob(ReplicatedJob):
    framework = "sbatch"
    job_options_model = BatchOptions
    roles: ClassVar[Mapping[str, Role]] = {"worker": Role(multiprocess=True)}

    def configure(self, spec: JobSpec) -> JobSpec:
        role = spec.roles["worker"]
        role = role.model_copy(update={"command": role.command or ("slurm_script",)})
        return spec.model_copy(update={"roles": {"worker": role}})
