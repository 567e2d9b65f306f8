"""Paddle jobs for Oarlock: collective training, and training with parameter servers."""

from oarlock import JobInterface, hookimpl
from oarlock_paddle._job import PaddleJob

__all__ = ["PaddleJob"]

OARLOCK_API = 1


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [PaddleJob]
