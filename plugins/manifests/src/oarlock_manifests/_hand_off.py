"""Jobs that go out as Kubeflow's resources, on a runtime with `operator = "kubeflow"`."""

from collections.abc import Sequence
from functools import cached_property

from oarlock import (
    AttemptStatus,
    FrameworkVersion,
    Job,
    JobInterface,
    JobSpec,
    LogPage,
    LogRequest,
    Manifest,
)


class HandOff(JobInterface):
    """Only a Kubernetes runtime asks for one, so that plugin is imported on first use."""

    runtime_type = "kubernetes"

    @cached_property
    def _operator(self) -> JobInterface:
        from oarlock_manifests._operator import Operator

        return Operator(self)

    def prepare(self, spec: JobSpec) -> JobSpec:
        return self._operator.prepare(spec)

    def render(self, job: Job) -> Sequence[Manifest]:
        return self._operator.render(job)

    def submit(self, job: Job) -> None:
        self._operator.submit(job)

    def get_status(self, job: Job) -> AttemptStatus:
        return self._operator.get_status(job)

    def update(self, job: Job) -> None:
        self._operator.update(job)

    def stop(self, job: Job, *, force: bool = False) -> None:
        self._operator.stop(job, force=force)

    def delete(self, job: Job) -> None:
        self._operator.delete(job)

    def get_log(self, job: Job, request: LogRequest) -> LogPage:
        return self._operator.get_log(job, request)


class PyTorchHandOff(HandOff):
    name = "kubeflow-pytorch"
    framework = "pytorch"
    framework_version = FrameworkVersion("PyTorchJob", "kubeflow.org/v1")


class PaddleHandOff(HandOff):
    name = "kubeflow-paddle"
    framework = "paddle"
    framework_version = FrameworkVersion("PaddleJob", "kubeflow.org/v1")
