"""The `command` framework: any program, any roles."""

from oarlock._contracts.job import JobInterface
from oarlock._contracts.replicated import ReplicatedJob
from oarlock._plugins.hookspecs import hookimpl


class Command(ReplicatedJob):
    """Replicas find each other through the `OARLOCK_*` variables alone."""

    framework = "command"


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [Command]
