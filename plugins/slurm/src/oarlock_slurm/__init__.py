"""A Slurm runtime for Oarlock, over the user's own ssh, with nothing installed on the cluster."""

from oarlock import RuntimeClient, hookimpl
from oarlock_slurm._runtime import SlurmRuntime

__all__ = ["SlurmRuntime"]

OARLOCK_API = 1


@hookimpl
def oarlock_runtimes() -> list[type[RuntimeClient]]:
    return [SlurmRuntime]
