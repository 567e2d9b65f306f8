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
    """A mount. With no source, it is an empty scratch folder."""

    path: _Mount
    claim: _Name | None = None
    secret: _Name | None = None
    config_map: _Name | None = None
    host_path: Text | None = None
    source: dict[str, Any] | None = Field(default=None, description="Any other, as in a pod.")
    sub_path: _Inside | None = None
    read_only: bool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [key for key in _SOURCES if getattr(self, key) is not None]
        if len(given) > 1:
            raise InputError(f"has both {given[0]} and {given[1]}; keep one")
        return self


class SecretKey(Options):
    secret: _Name
    key: Text


class Toleration(Options):
    key: Text | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: Text | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    seconds: Integer | None = None


class PodOptions(Options):
    """For every pod of a runtime, a job or a role. Tables and lists add up; the nearest wins."""

    volumes: tuple[Volume, ...] = ()
    secret_env: dict[Text, SecretKey] = Field(default_factory=dict, description="By variable.")
    env_from_secrets: tuple[_Name, ...] = Field(default=(), description="Every key of each.")
    pull_secrets: tuple[_Name, ...] = ()
    service_account: _Name | None = None
    node_selector: dict[_Label, _Label] = Field(default_factory=dict)
    tolerations: tuple[Toleration, ...] = ()
    limits: Resources = Field(default_factory=Resources, description="0 is none, as for CPU.")
    init_image: Text | None = Field(default=None, description="For images without sh and tar.")
    setup: Text | None = Field(default=None, description="Shell code to run before the command.")
    pod_patch: _Patch = Field(default_factory=dict, description="Merged in last.")


class JobOptions(PodOptions):
    output_claim: _Name | None = Field(default=None, description="The volume claim for outputs.")
    host_files: _Mount | None = Field(default=None, description="A folder for ROLE.host files.")


class KubernetesOptions(Options):
    kubeconfig: Text | None = Field(default=None, description="Default: as kubectl finds it.")
    context: Text | None = None
    namespace: _Name | None = None
    in_cluster: bool = Field(default=False, description="Use the pod's own service account.")
    server: Text | None = Field(default=None, description="Refuse any other API server.")
    image: Text | None = Field(default=None, description="For jobs that name none.")
    output_claim: _Name | None = Field(default=None, description="The volume claim for outputs.")
    output_limit: Size = Field(default=1 << 30, description="What one replica may bring home.")
    rescue_time: Duration = Field(
        default=3600.0, description="How long a pod keeps outputs that could not come home."
    )
    operator: Literal["kubeflow"] | None = Field(
        default=None, description="Hand PyTorch and Paddle jobs to this operator."
    )
    priority_classes: dict[_Name, Integer] = Field(
        default_factory=dict, description="Each PriorityClass, and the least priority that gets it."
    )
    gpu_resource: Text = Field(default="nvidia.com/gpu", description="What `gpu` stands for.")
    capacity: Resources | None = Field(default=None, description="A fixed total for admission.")
    pods: PodOptions = Field(default_factory=PodOptions, description="For every pod.")
    snapshot_limit: Size = Field(default=10 << 20, description="One job's code, compressed.")
    code_budget: Size = Field(default=100 << 20, description="All shipped code in the namespace.")
    start_timeout: Duration = Field(default=300.0, description="For a bad image or absent peers.")
    node_lost_timeout: Duration = Field(
        default=300.0, description="How long a silent node may keep a replica."
    )
    request_timeout: Annotated[Duration, Field(ge=0.1)] = 30.0
    watch_timeout: Annotated[Duration, Field(ge=1)] = 60.0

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
