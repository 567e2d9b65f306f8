"""Volcano gangs and queues for Oarlock's Kubernetes runtime."""

from oarlock import GangScheduler, QueueInterface, hookimpl
from oarlock_volcano_gang._gang import VolcanoGang
from oarlock_volcano_gang._queue import VolcanoQueue

__all__ = ["VolcanoGang", "VolcanoQueue", "oarlock_gang_schedulers", "oarlock_queues"]


@hookimpl
def oarlock_gang_schedulers() -> list[type[GangScheduler]]:
    return [VolcanoGang]


@hookimpl
def oarlock_queues() -> list[type[QueueInterface]]:
    return [VolcanoQueue]
