"""Kueue and coscheduling gangs for Oarlock's Kubernetes runtime."""

from oarlock import GangScheduler, hookimpl
from oarlock_kueue._coscheduling import CoschedulingGang
from oarlock_kueue._kueue import KueueGang

__all__: list[str] = []

OARLOCK_API = 1


@hookimpl
def oarlock_gang_schedulers() -> list[type[GangScheduler]]:
    return [KueueGang, CoschedulingGang]
