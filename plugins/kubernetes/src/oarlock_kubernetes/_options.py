"""The runtime's table in the configuration, and `[options.kubernetes]` in a job file."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from oarlock import Duration, InputError, Integer, JobSpec, Options, Resources, Size, Text
from oarlock_kubernetes import _patches

_SOURCES = ("claim", "secret", "config_map", "host_path", "source")


def _matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise InputError(f"{text[:80]!r} is not {what}")
        return text

    return AfterValidator(check)


_Name = Annotated[
    Text, _matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a name; use a-z, 0-9, - and dots")
]
_Label = Annotated[
    Text, _matching(r"([a-z0-9.-]+/)?[\w.-]{0,63}", "a label; use letters, digits, -, _ and dots")
]
_Mount = Annotated[
    Text, _matching(r"(?!/oarlock(/.*)?$)/.+", "a free absolute path; /oarlock is taken")
]
_Inside = Annotated[Text, _matching(r"(?!/|(.*/)?\.\.(/|$)).+", "a relative path without ..")]
_Patch = Annotated[dict[str, Any], AfterValidator(_patches.checked)]


class Volume(Options):
    """A volume to mount in the pod. It has at most one source. With none, it is an empty folder."""

    path: _Mount = Field(description="Where the volume is mounted in the container.")
    claim: _Name | None = Field(default=None, description="The PersistentVolumeClaim to mount.")
    secret: _Name | None = Field(default=None, description="The Secret to mount.")
    config_map: _Name | None = Field(default=None, description="The ConfigMap to mount.")
    host_path: Text | None = Field(default=None, description="The path on the node to mount.")
    source: dict[str, Any] | None = Field(
        default=None, description="Any other volume source, written as in a pod."
    )
    sub_path: _Inside | None = Field(
        default=None, description="The part of the volume to mount, in place of all of it."
    )
    read_only: bool = Field(default=False, description="Whether the mount is read-only.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [key for key in _SOURCES if getattr(self, key) is not None]
        if len(given) > 1:
            raise InputError(f"has both {given[0]} and {given[1]}; keep one")
        return self


class SecretKey(Options):
    """Where the value of the environment variable NAME comes from."""

    secret: _Name = Field(description="The name of the Secret.")
    key: Text = Field(description="The key in that Secret.")


class Toleration(Options):
    """Lets the pod run on nodes that have a matching taint, as in Kubernetes."""

    key: Text | None = Field(default=None, description="The taint's key.")
    operator: Literal["Equal", "Exists"] | None = Field(
        default=None, description="Whether the taint must have `value`, or only exist."
    )
    value: Text | None = Field(default=None, description="The taint's value.")
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = Field(
        default=None, description="The taint's effect. Default: any."
    )
    seconds: Integer | None = Field(
        default=None,
        description="How long the pod may stay on a node after a NoExecute taint appears.",
    )


class PodOptions(Options):
    """Settings for pods, which a runtime, a job and a role can each have.

    Their tables and lists add up. Otherwise the role's value wins over the job's, and the job's
    over the runtime's.
    """

    volumes: tuple[Volume, ...] = Field(default=(), description="Volumes to mount.")
    secret_env: dict[Text, SecretKey] = Field(
        default_factory=dict,
        description="Environment variables that come from Secrets, by variable.",
    )
    env_from_secrets: tuple[_Name, ...] = Field(
        default=(), description="Secrets whose keys all become environment variables."
    )
    pull_secrets: tuple[_Name, ...] = Field(
        default=(), description="Secrets to pull the image with."
    )
    service_account: _Name | None = Field(
        default=None, description="The service account that the pod runs as."
    )
    node_selector: dict[_Label, _Label] = Field(
        default_factory=dict, description="Labels that the pod's node must have."
    )
    tolerations: tuple[Toleration, ...] = Field(
        default=(), description="Taints that the pod's node may have."
    )
    limits: Resources = Field(
        default_factory=Resources,
        description="The container's limits. By default, memory and devices are limited to their "
        "requests. 0 means no limit.",
    )
    init_image: Text | None = Field(
        default=None,
        description="An image that has `sh` and `tar`, for a job whose own image lacks them.",
    )
    setup: Text | None = Field(
        default=None, description="Shell code to run in each replica before its command."
    )
    pod_patch: _Patch = Field(
        default_factory=dict, description="Any other fields of the pod. They are merged in last."
    )


class JobOptions(PodOptions):
    """Settings for the job's pods on Kubernetes, added to those of the runtime."""

    output_claim: _Name | None = Field(
        default=None,
        description="The volume claim that keeps this job's outputs, in place of the runtime's.",
    )
    host_files: _Mount | None = Field(
        default=None,
        description="A folder in each pod, in which the file ROLE.host lists the hosts of each "
        "role.",
    )


class KubernetesOptions(Options):
    """Runs replicas as pods in one namespace of a Kubernetes cluster."""

    kubeconfig: Text | None = Field(
        default=None, description="The kubeconfig file. Default: the one that kubectl would use."
    )
    context: Text | None = Field(
        default=None, description="The kubeconfig's context. Default: its current context."
    )
    namespace: _Name | None = Field(
        default=None, description="The namespace for jobs. Default: the one that kubectl would use."
    )
    in_cluster: bool = Field(
        default=False,
        description="Whether to log in as the service account of the pod that Oarlock runs in, "
        "even if there is a kubeconfig.",
    )
    server: Text | None = Field(
        default=None,
        description="The API server's address. A context that leads to another address is refused.",
    )
    image: Text | None = Field(
        default=None, description="The container image for jobs that name none."
    )
    output_claim: _Name | None = Field(
        default=None,
        description="A volume claim that every node can mount. Each job's outputs stay in a "
        "folder on it.",
    )
    output_limit: Size = Field(
        default=1 << 30,
        description="With no `output_claim`, the most output that is copied from one replica to "
        "the home.",
    )
    rescue_time: Duration = Field(
        default=3600.0,
        description="How long a pod keeps outputs that could not be copied to the home.",
    )
    operator: Literal["kubeflow"] | None = Field(
        default=None,
        description="An operator to hand PyTorch and Paddle jobs to, which then creates their "
        "pods.",
    )
    priority_classes: dict[_Name, Integer] = Field(
        default_factory=dict,
        description="Existing PriorityClasses, each with the lowest job priority that gets it.",
    )
    gpu_resource: Text = Field(
        default="nvidia.com/gpu", description="The Kubernetes resource that `gpu` stands for."
    )
    capacity: Resources | None = Field(
        default=None,
        description="The most that admitted jobs may request together. Without it, only the "
        "queues' `max` holds jobs back.",
    )
    pods: PodOptions = Field(
        default_factory=PodOptions, description="Settings for every pod of this runtime."
    )
    snapshot_limit: Size = Field(
        default=10 << 20, description="The largest snapshot of a job's code, compressed."
    )
    code_budget: Size = Field(
        default=100 << 20,
        description="The most compressed code that all running jobs may have in the namespace.",
    )
    start_timeout: Duration = Field(
        default=300.0,
        description="How long a pod may fail to pull its image or mount a volume, or wait for a "
        "peer that makes no progress.",
    )
    node_lost_timeout: Duration = Field(
        default=300.0,
        description="How long a node may be silent before its job is restarted without it.",
    )
    request_timeout: Annotated[Duration, Field(ge=0.1)] = Field(
        default=30.0, description="How long a request to the API server may take."
    )
    watch_timeout: Annotated[Duration, Field(ge=1)] = Field(
        default=60.0,
        description="How long one watch of the API server lasts. A dead connection is noticed "
        "within about this time.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.snapshot_limit > self.code_budget:
            raise InputError("is above code_budget; raise that too", field="snapshot_limit")
        if self.in_cluster and (self.kubeconfig or self.context):
            raise InputError("goes with neither kubeconfig nor context", field="in_cluster")
        return self


def job_options(spec: JobSpec) -> JobOptions:
    return JobOptions.model_validate(spec.options.get("kubernetes", {}))


def pod_options(runtime: KubernetesOptions, spec: JobSpec, role: str) -> list[PodOptions]:
    """From the widest to the nearest."""
    own = PodOptions.model_validate(spec.roles[role].options.get("kubernetes", {}))
    return [runtime.pods, job_options(spec), own]
