"""Volcano gangs and queues for Oarlock's Kubernetes runtime."""

from oarlock import GangScheduler, QueueInterface, Verb, hookimpl
from oarlock_volcano_gang._gang import VolcanoGang
from oarlock_volcano_gang._queue import VolcanoQueue
from oarlock_volcano_gang._settings import VolcanoSettings

__all__: list[str] = []

OARLOCK_API = 1


@hookimpl
def oarlock_gang_schedulers() -> list[type[GangScheduler]]:
    return [VolcanoGang]


@hookimpl
def oarlock_queues() -> list[type[QueueInterface]]:
    return [VolcanoQueue]


@hookimpl
def oarlock_verbs() -> list[type[Verb]]:
    return [VolcanoSettings]
