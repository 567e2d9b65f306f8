"""The `mpi` framework.

Every command that loads plugins imports this module, so each method imports its own helpers.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from oarlock import Job, JobSpec, Replica, ReplicaState, ReplicatedJob, Role
from oarlock_mpi._options import MPIOptions


class MPI(ReplicatedJob):
    """The launcher, or else worker 0, runs mpirun, which reaches the workers through `rsh`."""

    framework = "mpi"
    job_options_model = MPIOptions
    option_grants = dict.fromkeys(MPIOptions.model_fields, "")
    roles: ClassVar[Mapping[str, Role]] = {
        "launcher": Role(ports=["rsh"], max_replicas=1, multiprocess=True),
        "worker": Role(ports=["rsh"], multiprocess=True),
    }
    identity_variables = (
        *("OARLOCK_MPI_*", "OARLOCK_RSH_*", "OMPI_COMM_WORLD_*", "OMPI_UNIVERSE_SIZE", "PMI_*"),
        *("PMIX_*", "MPI_LOCAL*", "HYDRA_*_FILE", "HYDRA_LAUNCHER*", "HYDI_*", "PRTE_*"),
        *("OMPI_MCA_orte_*", "OMPI_MCA_ess*", "OMPI_MCA_plm*", "OMPI_MCA_pmix*"),
    )

    def configure(self, spec: JobSpec) -> JobSpec:
        from oarlock_mpi import _roles

        return _roles.configure(spec)

    def command(self, replica: Replica) -> Sequence[str]:
        from oarlock_mpi import _files

        return (replica.file(_files.START), *super().command(replica))

    def replica_files(self, replica: Replica) -> Mapping[str, str]:
        from oarlock_mpi import _files

        return _files.files(replica)

    def python_startup(self, replica: Replica) -> str:
        from oarlock_mpi import _files

        return _files.python_startup()

    def attempt_warnings(
        self, job: Job, replicas: Sequence[ReplicaState], reports: Mapping[str, Sequence[str]]
    ) -> Sequence[str]:
        mark = f"{job.attempt} mpi warning: "
        lines = (line for report in reports.values() for line in report)
        return [line.removeprefix(mark) for line in lines if line.startswith(mark)]

    def find_error(self, lines: Sequence[str]) -> str | None:
        from oarlock_mpi import _errors

        return _errors.find_cause(lines, super().find_error)

    def is_collateral(self, error: str) -> bool:
        from oarlock_mpi import _errors

        return _errors.is_secondary(error)
