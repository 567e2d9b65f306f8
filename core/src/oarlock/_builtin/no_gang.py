"""The `none` gang scheduler: pods are created as soon as the host admits the job."""

from collections.abc import Sequence

from oarlock._contracts.gang import Gang, GangScheduler
from oarlock._model.job import Job
from oarlock._model.pod import Pod
from oarlock._plugins.hookspecs import hookimpl


class NoGang(GangScheduler):
    """Enough where admission itself knows the capacity, as on one machine."""

    name = "none"

    def create_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        return Gang(name=job.id)

    def bind_pod_to_gang(self, job: Job, pod: Pod, gang: Gang) -> Pod:
        return pod

    def get_gang(self, job: Job) -> Gang | None:
        return None

    def delete_gang(self, job: Job) -> None:
        """There is no record to remove."""


@hookimpl
def oarlock_gang_schedulers() -> list[type[GangScheduler]]:
    return [NoGang]
