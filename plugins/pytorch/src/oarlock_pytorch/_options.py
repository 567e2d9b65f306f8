"""A job file's `[options.pytorch]`."""

from typing import Literal

from pydantic import Field

from oarlock import JobSpec, Options

PORT = "rendezvous"


class PyTorchOptions(Options):
    """For jobs of the framework `pytorch`."""

    launcher: Literal["auto", "kubeflow", "torchrun", "none"] = Field(
        default="auto",
        description="With `auto`, Oarlock decides from the command whether to add a launcher. "
        "`torchrun` says that the command calls torchrun where Oarlock cannot see it,"
        " as in a script. `none` never adds a launcher. `kubeflow` adds none either, "
        "and counts RANK and WORLD_SIZE as Kubeflow's operator does.",
    )
    success_policy: Literal["all", "master", "any"] = Field(
        default="all",
        description="Which replicas must succeed for the job to succeed. The others then have the"
        " `grace_period` to end.",
    )


def launcher(spec: JobSpec) -> str:
    return PyTorchOptions.model_validate(spec.options.get("pytorch", {})).launcher
