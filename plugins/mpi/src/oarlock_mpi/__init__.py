"""MPI jobs for Oarlock. `oarlock_mpi.rsh` is its stand-in for ssh, which others may use too."""

from oarlock import JobInterface, hookimpl
from oarlock_mpi._job import MPI

__all__ = ["MPI"]

OARLOCK_API = 1


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [MPI]
