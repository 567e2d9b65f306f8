"""The contract for running one framework's jobs on a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel

from oarlock._contracts.gang import GangScheduler
from oarlock._contracts.plugin import ANY_RUNTIME, Listener, ListenerType, Plugin
from oarlock._contracts.runtime import Manifest, RuntimeClient
from oarlock._model.attempt import AttemptStatus, Job
from oarlock._model.job import FrameworkVersion
from oarlock._model.log import LogPage, LogRequest
from oarlock._model.spec import JobSpec


class JobInterface(Plugin, ABC):
    """Runs attempts. Most frameworks subclass `ReplicatedJob` instead.

    The host may be killed at any moment, so each method can be repeated, by a new instance
    in a new process. `UnavailableError` leaves the job as it is, to be tried again. Any other
    exception fails the job if it comes from `submit`, and is shown and retried otherwise.
    """

    framework: ClassVar[str]
    """The job file's `framework`."""
    runtime_type: ClassVar[str] = ANY_RUNTIME
    framework_version: ClassVar[FrameworkVersion]
    """With `runtime_type`, its key in the registry. By default, made from `framework`."""
    identity_variables: ClassVar[Sequence[str]] = ()
    """Names or `fnmatch` patterns of the variables that tell a process its place in a gang.

    List those that the framework's own launchers set. A job that is submitted from inside
    another inherits neither these nor anything that Oarlock gave the other.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "framework" in vars(cls):
            cls.name = vars(cls).get("name", cls.framework)
            cls.framework_version = vars(cls).get(
                "framework_version", FrameworkVersion(cls.framework)
            )

    def __init__(
        self, runtime: RuntimeClient, gang: GangScheduler, options: BaseModel | None = None
    ) -> None:
        super().__init__(options)
        self.runtime = runtime
        self.gang = gang

    def prepare(self, spec: JobSpec) -> JobSpec:
        """Check a job at submission, and add defaults. It contacts nothing.

        Returns:
            The job as it will be stored.

        Raises:
            InputError: The job is wrong, and nothing is stored. Give the `field` that is at fault.
        """
        return spec

    def submission_warnings(self, spec: JobSpec) -> Sequence[str]:
        """Offline, after `prepare`: what is probably a mistake, each with what to write instead."""
        return ()

    def render(self, job: Job) -> Sequence[Manifest]:
        """Offline: what `submit` would create, for `--dry-run`."""
        return ()

    @abstractmethod
    def submit(self, job: Job) -> None:
        """Start the attempt, or whatever part of it has not been started.

        Called once the job is admitted, until it returns; after that `job.launched` is true.

        Raises:
            UnavailableError: The job stays pending, with this as its reason. Any other exception
                fails the job.
        """

    @abstractmethod
    def get_status(self, job: Job) -> AttemptStatus:
        """The attempt as it is now. It changes nothing.

        Called after `submit`, after each event, and on a timer. A `phase` of `succeeded` or
        `failed` ends the attempt. Its resources stay held until `live` is false.
        """

    @abstractmethod
    def update(self, job: Job) -> None:
        """After `oarlock update`: apply the job's labels and annotations to the live attempt."""

    @abstractmethod
    def stop(self, job: Job, *, force: bool = False) -> None:
        """Begin to end the attempt, started or not, and return at once.

        Called until `get_status` says that it is no longer live, however it ends.

        Args:
            force: Kill it now, without the job's grace period.
        """

    @abstractmethod
    def delete(self, job: Job) -> None:
        """Remove what is left of the attempt, except its logs. What is gone is no error.

        Called once it is no longer live.
        """

    @abstractmethod
    def get_log(self, job: Job, request: LogRequest) -> LogPage:
        """A page of one replica's log. Any process may ask, during the attempt or after it.

        A replica that never started has an empty log.
        """

    def add_event_listener(self, listener_type: ListenerType, listener: Listener) -> None:
        """Have `listener` called with the id of a job that may have changed.

        The controller calls it for `job` and for `task`, before it first uses this instance.
        """
        self.runtime.register_listener(listener_type, listener)
