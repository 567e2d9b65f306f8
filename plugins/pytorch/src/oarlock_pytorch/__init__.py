"""PyTorch jobs for Oarlock. Nothing here imports torch."""

from oarlock import JobInterface, hookimpl
from oarlock_pytorch._job import PyTorch

__all__ = ["PyTorch"]

OARLOCK_API = 1


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [PyTorch]
