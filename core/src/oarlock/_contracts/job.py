"""The contract for running one framework's jobs on a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel

from oarlock._contracts.gang import GangScheduler
from oarlock._contracts.plugin import ANY_RUNTIME, Listener, ListenerType, Plugin
from oarlock._contracts.runtime import Manifest, RuntimeClient
from oarlock._model.job import AttemptStatus, FrameworkVersion, Job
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
        """Offline, before anything is stored: add defaults, or raise `InputError`."""
        return spec

    def submission_warnings(self, spec: JobSpec) -> Sequence[str]:
        """Offline, after `prepare`: what is probably a mistake, each with what to write instead."""
        return ()

    def render(self, job: Job) -> Sequence[Manifest]:
        """Offline: what `submit` would create, for `--dry-run`."""
        return ()

    @abstractmethod
    def submit(self, job: Job) -> None:
        """Start the attempt, or whatever part of it has not been started."""

    @abstractmethod
    def get_status(self, job: Job) -> AttemptStatus:
        """The attempt as it is now. Changes nothing."""

    @abstractmethod
    def update(self, job: Job) -> None:
        """Apply changed labels and annotations to the running attempt."""

    @abstractmethod
    def stop(self, job: Job, *, force: bool = False) -> None:
        """Begin to end the attempt, started or not. Called until it is no longer live."""

    @abstractmethod
    def delete(self, job: Job) -> None:
        """Remove what is left of an attempt that is no longer live, except its logs."""

    @abstractmethod
    def get_log(self, job: Job, request: LogRequest) -> LogPage:
        """A page of one replica's log, during the attempt or after it."""

    def add_event_listener(self, listener_type: ListenerType, listener: Listener) -> None:
        """Have `listener` called with the id of a job that may have changed."""
        self.runtime.register_listener(listener_type, listener)
