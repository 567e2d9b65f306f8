"""A job file's `[options.pytorch]`."""

from typing import Literal

from pydantic import Field

from oarlock import JobSpec, Options

PORT = "rendezvous"


class PyTorchOptions(Options):
    """A job file's `[options.pytorch]`."""

    launcher: Literal["auto", "kubeflow", "torchrun", "none"] = Field(
        default="auto",
        description="torchrun: the command calls it, out of sight. none: never add a launcher. "
        "kubeflow: never add one, and count RANK and WORLD_SIZE as Kubeflow's operator does.",
    )
    success_policy: Literal["all", "master", "any"] = Field(
        default="all",
        description="Which replicas must succeed. The others then get the grace_period to end.",
    )


def launcher(spec: JobSpec) -> str:
    return PyTorchOptions.model_validate(spec.options.get("pytorch", {})).launcher
