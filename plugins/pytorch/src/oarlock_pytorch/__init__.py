"""PyTorch jobs for Oarlock. Nothing here imports torch."""

from oarlock import JobInterface, hookimpl
from oarlock_pytorch._job import PyTorch, PyTorchOptions

__all__ = ["PyTorch", "PyTorchOptions", "oarlock_jobs"]

OARLOCK_API = 1


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [PyTorch]
