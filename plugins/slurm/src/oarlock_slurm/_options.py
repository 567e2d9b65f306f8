"""`[runtimes.NAME]` of type `slurm`, and a job's `[options.slurm]`."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, Field

from oarlock import InputError, JobSpec, Options, Size, Text

_SHORT = {
    "A": "account",
    "C": "constraint",
    "D": "chdir",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "W": "wait",
    "a": "array",
    "c": "cpus-per-task",
    "d": "dependency",
    "e": "error",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
}
# Oarlock could not find, count or stop a job that had one of these.
_OURS = {
    **dict.fromkeys(("job-name", "output", "error", "chdir", "wrap"), "Oarlock sets it"),
    **dict.fromkeys(("wait", "test-only", "parsable", "quiet"), "Oarlock needs sbatch's answer"),
    "ntasks": "give the job more replicas",
    "array": "give the job a sweep",
    "clusters": "configure a runtime for that cluster's login node",
    "requeue": "Oarlock submits a disrupted job again, up to max_disruptions",
}


def is_batch(spec: JobSpec) -> bool:
    """Whether it is a batch script, which starts its own tasks."""
    return spec.framework == "sbatch"


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise InputError("must be one line of text")
    return text


def _word(text: str) -> str:
    if not _one_line(text).strip() or text.strip().startswith("-"):
        raise InputError("must not be empty, or start with -")
    return text.strip()


def flags_of(arguments: Sequence[str]) -> dict[str, str]:
    """The values of sbatch's arguments, by their long names."""
    flags: dict[str, str] = {}
    for word in arguments:
        if word.startswith("--"):
            name, _, flags[word[2:].partition("=")[0]] = word[2:].partition("=")
        elif word.startswith("-") and len(word) > 1:
            name = _SHORT.get(word[1], word[1])
            flags[name] = word[2:]
        elif flags and not flags[name] and word != ":":
            flags[name] = word
        else:
            raise InputError(f"{word!r} is not a flag; write each like --mail-type=END")
    return flags


def own_dependency(arguments: Sequence[str]) -> str:
    """The user's own `--dependency`, which may be abbreviated."""
    flags = reversed(flags_of(arguments).items())
    return next((v for flag, v in flags if "dependency".startswith(flag) and len(flag) > 2), "")


def check_joinable(arguments: Sequence[str]) -> None:
    """For a job that Slurm is to hold. It takes all of a list of dependencies, or any; not both."""
    if "?" in own_dependency(arguments):
        message = "a --dependency with ? cannot be joined with after, after_any or max_parallel"
        raise InputError(message, field="options.slurm.sbatch")


def _arguments(given: tuple[str, ...]) -> tuple[str, ...]:
    """An entry may hold both a flag and its value, as on a line of a batch script."""
    split = (re.fullmatch(r"(-[\w-]+)\s+(.+)", word.strip()) for word in given)
    words = tuple(
        word
        for entry, parts in zip(given, split, strict=True)
        for word in (parts.groups() if parts else [entry.strip()])
    )
    for flag in flags_of(words):
        for name, fix in _OURS.items():
            if name.startswith(flag) and len(flag) > 2:  # sbatch takes abbreviations
                raise InputError(f"--{name} cannot be given; {fix}")
    return words


_Word = Annotated[Text, AfterValidator(_word)]
_Arguments = Annotated[
    tuple[Annotated[Text, AfterValidator(_one_line)], ...], AfterValidator(_arguments)
]


class JobOptions(Options):
    """For a job on a Slurm runtime. The runtime's keys of the same names are the defaults."""

    partition: _Word | None = Field(
        default=None, description="The partition to submit to, as with sbatch's `--partition`."
    )
    account: _Word | None = Field(
        default=None, description="The account to charge, as with sbatch's `--account`."
    )
    qos: _Word | None = Field(
        default=None, description="The quality of service, as with sbatch's `--qos`."
    )
    constraint: _Word | None = Field(
        default=None,
        description="Features that the nodes must have, as with sbatch's `--constraint`.",
    )
    gpu_type: _Word | None = Field(
        default=None, description="The kind of GPU, as Slurm names it, such as a100."
    )
    exclusive: bool | None = Field(
        default=None, description="Whether the job has its nodes to itself."
    )
    setup: Text | None = Field(
        default=None, description="Shell code to run in each replica before its command."
    )
    sbatch: _Arguments | None = Field(default=None, description="Further arguments for sbatch.")


class SlurmOptions(JobOptions):
    """Runs jobs on a Slurm cluster, over ssh or from its login node."""

    ssh: _Word | None = Field(
        default=None,
        description="The login node, as you would name it to ssh. Leave it out if Oarlock runs on"
        " the login node.",
    )
    ssh_config: _Word | None = Field(
        default=None, description="A configuration file for ssh, as with `ssh -F`."
    )
    folder: _Word = Field(
        default="~/oarlock",
        description="The folder for jobs' files on the cluster. Login and compute nodes must all "
        "see it.",
    )
    python: _Word = Field(
        default="python3", description="The command for a Python 3.6 or newer on the cluster."
    )
    snapshot_limit: Size = Field(
        default=256 << 20, description="The largest snapshot of a job's code, compressed."
    )

    def for_job(self, spec: JobSpec) -> "SlurmOptions":
        own = JobOptions.model_validate(spec.options.get("slurm", {}))
        return self.model_copy(update=own.model_dump(exclude_none=True))
