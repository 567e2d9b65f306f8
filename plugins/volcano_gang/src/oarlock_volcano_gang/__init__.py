"""Volcano gangs and queues for Oarlock's Kubernetes runtime."""

from oarlock import GangScheduler, QueueInterface, hookimpl
from oarlock_volcano_gang._gang import VolcanoGang
from oarlock_volcano_gang._queue import VolcanoQueue

__all__ = ["VolcanoGang", "VolcanoQueue", "oarlock_gang_schedulers", "oarlock_queues"]

OARLOCK_API = 1


@hookimpl
def oarlock_gang_schedulers() -> list[type[GangScheduler]]:
    return [VolcanoGang]


@hookimpl
def oarlock_queues() -> list[type[QueueInterface]]:
    return [VolcanoQueue]
