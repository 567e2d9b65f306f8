"""Paddle jobs for Oarlock: collective training, and training with parameter servers."""

from oarlock import JobInterface, hookimpl
from oarlock_paddle._job import PaddleJob
from oarlock_paddle._options import PaddleOptions

__all__ = ["PaddleJob", "PaddleOptions"]

OARLOCK_API = 1


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [PaddleJob]
