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
    replicas: Integer
    processes: Integer
    gpu: Integer


class BatchOptions(Options):
    script: Annotated[Text, AfterValidator(_script)] | None = Field(
        default=None, description="The script's text. Without it, the role's command is the body."
    )
    arguments: tuple[Text, ...] = Field(default=(), description="The script's $1, $2 and so on.")
    job_name: Text | None = Field(default=None, description="For SLURM_JOB_NAME.")
    asked: tuple[Request, ...] = Field(
        default=(), description="The directives that asked for tasks, CPUs, memory and GPUs."
    )
    ntasks: Annotated[Integer, Field(ge=1)] | None = Field(
        default=None, description="Tasks in all, if some nodes have fewer than `processes`."
    )
    spread: bool = Field(default=False, description="Slurm may choose the number of nodes.")
    written_size: WrittenSize | None = Field(
        default=None, description="The role's size as the directives gave it, before any flags."
    )
    chdir: Text | None = Field(default=None, description="Where the script starts.")
    output: Text | None = Field(default=None, description="A file for a copy of the output.")
    error: Text | None = Field(default=None, description="A file for a copy of the errors.")
    export: tuple[Text, ...] | None = Field(
        default=None, description="The only variables to take from the submitting shell."
    )
    signal_script: bool = Field(
        default=False, description="`warn_signal` is for the script's trap, as with --signal=B:."
    )
