"""The `none` gang scheduler: pods are created as soon as the host admits the job."""

from oarlock._contracts.gang import GangScheduler, NoGang
from oarlock._plugins.hookspecs import hookimpl


@hookimpl
def oarlock_gang_schedulers() -> list[type[GangScheduler]]:
    return [NoGang]
