"""The framework `sbatch`, which runs a Slurm batch script on any runtime."""

from oarlock import JobInterface, hookimpl
from oarlock_sbatch._job import BatchJob

__all__: list[str] = []

OARLOCK_API = 1


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [BatchJob]
