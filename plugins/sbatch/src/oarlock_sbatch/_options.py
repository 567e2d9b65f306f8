"""A job's `[options.sbatch]`."""

from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator, Field

from oarlock import InputError, Integer, Options, Text

_MAX_SCRIPT_BYTES = 128 << 10

Request: TypeAlias = Literal[
    "ntasks",
    "ntasks-per-node",
    "ntasks-per-gpu",
    "cpus-per-task",
    "cpus-per-gpu",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "gres",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
]


def _script(text: str) -> str:
    if not text.startswith("#!"):
        raise InputError("must start with the line that names its interpreter, such as #!/bin/bash")
    if "\r\n" in text:
        raise InputError("has Windows line ends, which a shell cannot read; save it with Unix ones")
    if len(text.encode()) > _MAX_SCRIPT_BYTES:
        raise InputError("is over 128 KiB; move a part into a file that it runs")
    return text


class WrittenSize(Options):
    """The size that the script's `#SBATCH` lines asked for."""

    replicas: Integer = Field(description="The number of nodes.")
    processes: Integer = Field(description="The tasks on each node.")
    gpu: Integer = Field(description="The GPUs on each node.")


class BatchOptions(Options):
    """For jobs of the framework `sbatch`. Oarlock fills these in when it reads a batch script."""

    script: Annotated[Text, AfterValidator(_script)] | None = Field(
        default=None,
        description="The whole text of the script. Without it, the role's `command` is the "
        "script's body.",
    )
    arguments: tuple[Text, ...] = Field(default=(), description="The script's $1, $2 and so on.")
    job_name: Text | None = Field(
        default=None, description="The value of SLURM_JOB_NAME. Default: the job's name."
    )
    asked: tuple[Request, ...] = Field(
        default=(),
        description="Which `#SBATCH` options the script used to ask for tasks, CPUs, memory and "
        "GPUs.",
    )
    ntasks: Annotated[Integer, Field(ge=1)] | None = Field(
        default=None,
        description="The number of tasks in all, if some nodes have fewer than `processes`.",
    )
    spread: bool = Field(default=False, description="Whether Slurm may choose the number of nodes.")
    written_size: WrittenSize | None = Field(
        default=None,
        description="The role's size as the script gave it, before any flags changed it.",
    )
    chdir: Text | None = Field(
        default=None,
        description="The folder that the script starts in, relative to the working directory.",
    )
    output: Text | None = Field(
        default=None,
        description="A file that gets a copy of the output, as with sbatch's `--output`.",
    )
    error: Text | None = Field(
        default=None,
        description="A file that gets a copy of the errors, as with sbatch's `--error`.",
    )
    export: tuple[Text, ...] | None = Field(
        default=None, description="The only variables to take from the submitting shell."
    )
    signal_script: bool = Field(
        default=False,
        description="Whether `warn_signal` goes to the script's own trap, as with "
        "`--signal=B:USR1`.",
    )
