"""A job file's `[options.mpi]`."""

from typing import Literal

from pydantic import Field

from oarlock import JobSpec, Options


class MPIOptions(Options):
    """A job file's `[options.mpi]`."""

    run: Literal["auto", "ranks", "once"] = Field(
        default="auto",
        description="ranks: run the command as the ranks. once: it calls mpirun itself.",
    )
    launcher_is_worker: bool = Field(
        default=False, description="The launcher is the first host, and runs ranks too."
    )
    worker_command: Literal["beside", "before"] = Field(
        default="beside",
        description="With a launcher: whether a worker's command must succeed before ranks start.",
    )
    implementation: Literal["auto", "openmpi", "mpich"] = Field(
        default="auto", description="Which MPI the job uses. auto asks mpirun."
    )
    tag_output: bool = Field(
        default=False, description="Begin each line of a rank's output with its rank."
    )


def options(spec: JobSpec) -> MPIOptions:
    return MPIOptions.model_validate(spec.options.get("mpi", {}))
