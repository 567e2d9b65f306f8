"""A job file's `[options.mpi]`."""

from typing import Literal

from pydantic import Field

from oarlock import JobSpec, Options


class MPIOptions(Options):
    """For jobs of the framework `mpi`."""

    run: Literal["auto", "ranks", "once"] = Field(
        default="auto",
        description="With `ranks`, the command is run as each rank. With `once`, it is run once "
        "and calls mpirun itself.",
    )
    launcher_is_worker: bool = Field(
        default=False, description="Whether the launcher is also the first host, and runs ranks."
    )
    worker_command: Literal["beside", "before"] = Field(
        default="beside",
        description="In a job with a launcher, whether a worker's command runs beside the ranks, "
        "or must succeed before they start.",
    )
    implementation: Literal["auto", "openmpi", "mpich"] = Field(
        default="auto", description="Which MPI the job uses. With `auto`, Oarlock asks mpirun."
    )
    tag_output: bool = Field(
        default=False, description="Whether each line of a rank's output begins with its rank."
    )


def options(spec: JobSpec) -> MPIOptions:
    return MPIOptions.model_validate(spec.options.get("mpi", {}))
