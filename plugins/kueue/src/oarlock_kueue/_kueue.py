"""Each attempt's pods form one pod group. Kueue gates them until it admits their Workload."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from oarlock import (
    FrameworkVersion,
    Gang,
    InputError,
    Job,
    JobSpec,
    NotFoundError,
    Options,
    Pod,
    Text,
    UnavailableError,
)
from oarlock_kueue._base import ClusterGang, group_name
from oarlock_kueue._workloads import NO_WORKLOAD, why_waiting

_VERSIONS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")  # the first came with Kueue 0.15
_POD = FrameworkVersion("Pod", "v1")
_QUEUE = "kueue.x-k8s.io/queue-name"
_GROUP = "kueue.x-k8s.io/pod-group-name"
_SIZE = "kueue.x-k8s.io/pod-group-total-count"
_RETRIABLE = "kueue.x-k8s.io/retriable-in-group"
_FINALIZER = "kueue.x-k8s.io/managed"
_GATE = "kueue.x-k8s.io/admission"
_NOT_HANDLED = (
    "Kueue is not handling the pods of {cluster}, so they would run outside any quota; ask its "
    "administrator to turn on its pod integration, and to select this namespace in "
    "managedJobsNamespaceSelector"
)


class KueueOptions(Options):
    """For Kubernetes runtimes whose `gang_scheduler` is `kueue`."""

    queue: Text | None = Field(
        default=None,
        min_length=1,
        description="Kueue's LocalQueue to submit to. Default: the one with the name of the job's"
        " own queue.",
    )


class KueueGang(ClusterGang):
    name = "kueue"
    options_model = KueueOptions
    job_options_model = KueueOptions
    option_grants = dict.fromkeys(["queue"], "options.kueue")  # it may be another team's quota
    options: KueueOptions

    def check(self) -> None:
        self._require(
            "Kueue", {self._kind("Workload"): ["get"], self._kind("LocalQueue"): ["list"]}
        )
        if self.options.queue and (missing := self._missing(self.options.queue)):
            raise self._unusable(missing)
        if self._cluster.options.operator:  # Kueue may be set up for its resources alone
            return
        image = self._cluster.options.image or "none"
        spec = JobSpec.model_validate({"image": image, "roles": {"worker": {"command": ["true"]}}})
        job = Job(id="kueue-check", spec=spec, attempt=1, sizes={"worker": 1}, folder=Path())
        pods = [Pod(role="worker", index=0, command=("true",), env={}, image=image)]
        with contextlib.suppress(UnavailableError):  # a job would wait for that, and say so
            if unhandled := self._unhandled(job, pods):
                raise self._unusable(unhandled)

    def create_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        """Kueue itself refuses nothing: pods would wait for ever, or start with no quota."""
        gang = self.preview_gang(job, pods)
        problem = self._missing(gang.details["queue"]) or self._unhandled(job, pods)
        if problem and job.attempt == 1:
            raise InputError(problem)
        # It has worked before, so the job is kept until the administrator has restored that.
        return replace(gang, state="waiting", reason=problem) if problem else gang

    def preview_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        details = {"queue": self._queue(job.spec), "size": len(pods)}
        return Gang(name=group_name(job), details=details)

    def bind_pod_to_gang(self, job: Job, pod: Pod, gang: Gang) -> Pod:
        labels = {**pod.labels, _QUEUE: gang.details["queue"], _GROUP: gang.name}
        # Or Kueue would keep the quota, and wait for replacements of the pods that have failed.
        group = {_SIZE: str(gang.details["size"]), _RETRIABLE: "false"}
        return replace(pod, labels=labels, annotations={**pod.annotations, **group})

    def get_gang(self, job: Job) -> Gang | None:
        name = group_name(job)
        if workload := self.runtime.get(self._kind("Workload"), name):
            return Gang(name=name, reason=why_waiting(workload))
        return Gang(name=name, reason=NO_WORKLOAD) if job.launched else None

    def delete_gang(self, job: Job) -> None:
        """Kueue keeps its finalizer, and the quota, until every pod of the group has a final phase.

        One on a dead node never gets that. The Workload goes with the pods, which own it.
        """
        for pod in self.runtime.list(_POD, {_GROUP: group_name(job)}):
            metadata = pod["metadata"]
            if _FINALIZER in metadata.get("finalizers", ()):
                others = [name for name in metadata["finalizers"] if name != _FINALIZER]
                # The version keeps one that its owner has just removed from coming back.
                version = {"resourceVersion": metadata["resourceVersion"]} if others else {}
                changes = {"metadata": {"finalizers": others, **version}}
                with contextlib.suppress(NotFoundError):
                    self.runtime.patch(_POD, metadata["name"], changes)

    def _queue(self, spec: JobSpec) -> str:
        own = KueueOptions.model_validate(spec.options.get(self.name, {})).queue
        label = spec.labels.get(_QUEUE)
        if own and label and own != label:
            message = f"is {own}, but the label {_QUEUE} is {label}; keep one"
            raise InputError(message, field="options.kueue.queue")
        for key in {_GROUP, _SIZE, _RETRIABLE} & {*spec.labels, *spec.annotations}:
            table = "labels" if key in spec.labels else "annotations"
            raise InputError("is set for each attempt; remove it", field=f"{table}.{key}")
        return own or label or self.options.queue or spec.queue or "default"

    def _missing(self, queue: str) -> str:
        names = [each["metadata"]["name"] for each in self.runtime.list(self._kind("LocalQueue"))]
        if queue in names:
            return ""
        fix = f"set [options.kueue] queue to one of: {', '.join(names)}"
        fix = fix if names else "it has none, so ask its administrator for one"
        return f"Kueue has no LocalQueue named {queue} in {self._cluster.cluster()}; {fix}"

    def _unhandled(self, job: Job, pods: Sequence[Pod]) -> str:
        if self._cluster.options.operator and not pods:
            return ""
        pod = self.bind_pod_to_gang(job, pods[0], self.preview_gang(job, pods))
        admitted = self._cluster.dry_run_pod(job, pod)
        if admitted is None or {"name": _GATE} in admitted["spec"].get("schedulingGates", ()):
            return ""
        return _NOT_HANDLED.format(cluster=self._cluster.cluster())

    def _kind(self, name: str) -> FrameworkVersion:
        """In the newest version that the cluster serves. The runtime remembers its discovery."""
        for version in _VERSIONS:
            with contextlib.suppress(InputError):
                self._cluster.denied(kind := FrameworkVersion(name, version), ())
                return kind
        return FrameworkVersion(name, _VERSIONS[0])
