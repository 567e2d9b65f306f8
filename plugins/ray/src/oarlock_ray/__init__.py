"""Ray jobs for Oarlock: a command on a private cluster that lasts as long as the job."""

from oarlock import JobInterface, hookimpl
from oarlock_ray._job import RayJob

__all__ = ["RayJob"]

OARLOCK_API = 1


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [RayJob]
