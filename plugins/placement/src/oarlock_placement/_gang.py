"""The gang scheduler. The engine, and numpy with it, loads on first use."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

import oarlock_kubernetes
from oarlock import (
    FrameworkVersion,
    Gang,
    GangScheduler,
    InputError,
    Job,
    Manifest,
    Pod,
    QuotaSummary,
    RuntimeClient,
    Submitter,
    UnavailableError,
)
from oarlock_placement._options import JobOptions, PlacementOptions

if TYPE_CHECKING:
    from oarlock_placement._service import Service


class PlacementGang(GangScheduler):
    """No pod is created until all fit; each is then steered to its node by affinity."""

    name = "placement"
    options_model = PlacementOptions
    job_options_model = JobOptions
    option_grants = dict.fromkeys(["strategy"], "")
    options: PlacementOptions

    def __init__(self, runtime: RuntimeClient, options: BaseModel | None = None) -> None:
        super().__init__(runtime, options)
        self._lock = threading.Lock()
        self._started: Service | None = None

    def _service(self) -> "Service":
        from oarlock_placement._service import Service

        with self._lock:
            self._started = self._started or Service(self.runtime, self.options)
            return self._started

    def close(self) -> None:
        with self._lock:
            if self._started:
                self._started.close()
            self._started = None

    @classmethod
    def check_grants(cls, table: Mapping[str, Any], submitter: Submitter) -> None:
        super().check_grants(table, submitter)
        if table.get("strategy") == "exclusive":  # it holds whole machines, which no queue counts
            submitter.require(f"options.{cls.name}", "strategy")

    def check(self) -> None:
        runtime = self.runtime
        if not isinstance(runtime, oarlock_kubernetes.KubernetesRuntime):
            raise InputError(f"placement needs a Kubernetes runtime, not {runtime.name}")
        # A job for a cluster that is out of reach is accepted, and waits.
        with contextlib.suppress(UnavailableError):
            kinds = (FrameworkVersion(kind, "v1") for kind in ("Node", "Pod"))
            denied = [verb for k in kinds for verb in runtime.denied(k, ["list"], everywhere=True)]
            if denied:
                raise InputError(
                    f"placement cannot see the cluster: these credentials may not "
                    f"{' or '.join(denied)} cluster-wide; bind the ClusterRole oarlock-nodes, "
                    'or set gang_scheduler = "none"'
                )

    def create_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        return self._service().create(job, pods)

    def bind_pod_to_gang(self, job: Job, pod: Pod, gang: Gang) -> Pod:
        node, annotations = gang.details.get(pod.name, (None, {}))
        return replace(pod, node=node, annotations={**pod.annotations, **annotations})

    def get_gang(self, job: Job) -> Gang | None:
        return self._service().get(job)

    def delete_gang(self, job: Job) -> None:
        self._service().delete(job)

    def list_node_quota(self) -> QuotaSummary:
        return self._service().nodes()

    def forecast(
        self, jobs: Sequence[Job], listing: Sequence[Manifest] | None, strategy: str | None
    ) -> Sequence[Mapping[str, Any]]:
        return self._service().forecast(jobs, listing, strategy)

    def history(
        self, *, decision: str | None, before: str | None, limit: int, forecasts: bool
    ) -> Sequence[Mapping[str, Any]]:
        return self._service().history(decision, before, limit, forecasts=forecasts)
