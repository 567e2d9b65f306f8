"""The contract for looking inside running jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oarlock._contracts.plugin import Plugin
from oarlock._contracts.pod_process import PodProcess
from oarlock._contracts.runtime import RuntimeClient
from oarlock._model.attempt import Job
from oarlock._model.errors import InputError
from oarlock._model.job import ReplicaState
from oarlock._model.spec import JobSpec

if TYPE_CHECKING:
    from oarlock._client.client import Client


class Inspector(Plugin):
    """Watches attempts from inside, whatever their framework. `[options.NAME]` configures it.

    The first that is loaded is used, and it carries out a job's `preload`. Its failures while a
    job runs are logged, and change no verdict.
    """

    def check(self, spec: JobSpec) -> Sequence[str]:
        """Offline, at submission: raise `InputError` if the job is wrong. Returns warnings."""
        return ()

    def python_startup(self, spec: JobSpec) -> str:
        """As `ReplicatedJob.python_startup`, for every replica. It runs before the framework's."""
        return ""

    @classmethod
    def attach(cls, client: "Client", job: str, terminal: tuple[int, int] | None) -> PodProcess:
        """In the process of `run -i`: `attach_to_pod` for the job's attempt, through the client."""
        raise InputError(f"the {cls.name} plugin cannot give a job input")

    def remark(self, runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState]) -> str:
        """What is odd about a running attempt, for its `reason`. Each change is an event.

        The controller calls it whenever it looks at the attempt, so it must be quick.
        """
        return ""

    def explain_stall(
        self, runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState]
    ) -> str:
        """Once `stall_timeout` has passed, and before anything is stopped: where the job is."""
        return ""
