"""The inspector. Every command that loads plugins imports this, so methods import their helpers."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from pydantic import Field

from oarlock import (
    Client,
    Duration,
    Inspector,
    Job,
    JobSpec,
    Options,
    PodProcess,
    ReplicaState,
    RuntimeClient,
)

if TYPE_CHECKING:
    from oarlock_inspect._remarks import Remarks


class InspectOptions(Options):
    """When a running job is marked as silent or idle, and how often its usage is recorded."""

    min_silence: Duration = Field(
        default=120.0,
        description="A job that has printed nothing for less than this is never pointed out.",
    )
    idle_gpus_after: Duration = Field(
        default=600.0,
        description="How long a GPU may be idle before its job is marked. 0 turns the marking off.",
    )
    usage_every: Duration = Field(
        default=30.0,
        description="The shortest time between two samples of a job's usage. 0 records none.",
    )


class ProcessInspector(Inspector):
    name = "inspect"
    options_model = InspectOptions
    options: InspectOptions

    def check(self, spec: JobSpec) -> Sequence[str]:
        if not spec.preload:
            return ()
        from oarlock_inspect import _preload

        return _preload.check(spec)

    def python_startup(self, spec: JobSpec) -> str:
        from oarlock_inspect import _startup

        if not spec.preload:
            return _startup.source(spec)
        from oarlock_inspect import _preload

        return _preload.source(spec) + _startup.source(spec)

    @classmethod
    def attach(cls, client: Client, job: str, terminal: tuple[int, int] | None) -> PodProcess:
        from oarlock_inspect._session_client import SessionProcess

        return SessionProcess(client, job, kind="input", terminal=terminal)

    def remark(self, runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState]) -> str:
        return self._remarks.about(runtime, job, replicas)

    def explain_stall(
        self, runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState]
    ) -> str:
        if "exec" not in runtime.capabilities:
            return ""
        from oarlock_inspect import _reports

        report = _reports.take(runtime, job, replicas)
        _reports.keep(job, report)
        return str(report["verdict"])

    @cached_property
    def _remarks(self) -> "Remarks":
        from oarlock_inspect._recorder import Recorder
        from oarlock_inspect._remarks import Remarks

        options = self.options
        made = Remarks(options.min_silence, options.idle_gpus_after, Recorder(options.usage_every))
        kept: Remarks = vars(self).setdefault("_remarks", made)  # two threads may be here
        return kept
