"""The flags of `run` and `submit`, and the jobs and overrides that they stand for."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from oarlock._cli import output
from oarlock._cli.job_arguments import JobCommand, given_command
from oarlock._cli.parameters import json_option, pairs
from oarlock._contracts.commands import python_script
from oarlock._host.submission.job_files import JobLike
from oarlock._host.submission.overrides import ONE_PER_GPU, check_overrides
from oarlock._model.errors import InputError
from oarlock._model.spec import JobSpec

# --processes and --nnodes are torchrun's flags, so they mean its framework.
_TORCHRUNS_FRAMEWORK = "pytorch"
_FRAMEWORK_KEYS = {"framework", "default_framework"}
_RESOURCES = ("cpu", "memory", "gpu")
_REPEATED = ("labels", "outputs")


def _variables(context: object, parameter: object, values: Sequence[str]) -> dict[str, str]:
    """As in Docker, a bare name takes the shell's value."""
    given = []
    for value in values:
        if "=" in value or not re.fullmatch(r"\w+", value):
            given.append(value)
        elif value in os.environ:
            given.append(f"{value}={os.environ[value]}")
        else:
            output.warn(f"--env {value}: this shell has no such variable, so it is not passed")
    return pairs(context, parameter, given)


def _grid(context: object, parameter: object, values: Sequence[str]) -> dict[str, str]:
    grid = pairs(context, parameter, values)
    if len(grid) < len(values):
        raise click.BadParameter("a parameter is given twice; join its values with commas")
    return grid


_FLAGS = [
    click.option(
        "-f",
        "--framework",
        help="The framework, such as pytorch; `oarlock plugins` lists them (default: command).",
    ),
    click.option("-n", "--replicas", metavar="N", help="How many replicas to run."),
    click.option(
        "--nnodes", metavar="N", help="Like -n, for a PyTorch job. MIN:MAX makes the job elastic."
    ),
    click.option(
        "--processes",
        "--nproc-per-node",
        metavar="N",
        help="Processes per replica, as for torchrun; gpu is one for each GPU.",
    ),
    click.option("--name", help="The job's name."),
    click.option("--queue", help="The queue to wait in."),
    click.option("--priority", help="An integer, or very-low, low, normal, high, very-high."),
    click.option("--runtime", help="The configured runtime to run on."),
    click.option("--image", help="The container image; local runtimes ignore it."),
    click.option("--cpu", metavar="CORES", help="CPUs for each replica, such as 2 or 500m."),
    click.option("--memory", metavar="SIZE", help="Memory for each replica, such as 4Gi."),
    click.option("--gpu", metavar="N", help="GPUs for each replica, or `all` of a machine's."),
    click.option(
        "--max-restarts", metavar="N", help="How often to restart all replicas after a failure."
    ),
    click.option("--timeout", metavar="TIME", help="End the job after this long, such as 2h."),
    click.option(
        "--stall-timeout", metavar="TIME", help="Fail an attempt that prints nothing for this long."
    ),
    click.option("--pending-timeout", metavar="TIME", help="Give up after waiting this long."),
    click.option(
        "--grace-period",
        metavar="TIME",
        help="Time to exit after TERM, before KILL (default: 10s).",
    ),
    click.option(
        "--warn-signal",
        metavar="NAME",
        help="A signal, such as USR1, to send before a timeout or preemption.",
    ),
    click.option(
        "--warn-before",
        metavar="TIME",
        help="How long before the timeout to send that signal (default: 1m).",
    ),
    click.option(
        "--preload",
        multiple=True,
        metavar="MODULE",
        help="Import this module once, and fork the ranks afterwards.",
    ),
    click.option(
        "--snapshot/--no-snapshot",
        default=None,
        help="Run in a copy of the working directory, taken now.",
    ),
    click.option(
        "--expand", is_flag=True, default=None, help="Replace $(NAME) in the command and variables."
    ),
    click.option(
        "-e",
        "--env",
        multiple=True,
        metavar="KEY[=VALUE]",
        callback=_variables,
        help="Set a variable, by default to this shell's value.",
    ),
    click.option(
        "-l",
        "--label",
        "labels",
        multiple=True,
        metavar="KEY=VALUE",
        callback=pairs,
        help="Set a label.",
    ),
    click.option(
        "--grid",
        multiple=True,
        metavar="KEY=VALUES",
        callback=_grid,
        help="A job for each value, as in lr=0.1,0.01 or seed=1..3. It replaces {KEY}.",
    ),
    click.option("--max-parallel", metavar="N", help="How many of a sweep's jobs run at once."),
    click.option(
        "--after", multiple=True, metavar="JOB", help="Start once this job has succeeded."
    ),
    click.option(
        "--after-any",
        multiple=True,
        metavar="JOB",
        help="Start once this job has ended, with any result.",
    ),
    click.option(
        "--output",
        "outputs",
        multiple=True,
        metavar="PATH",
        help="Keep this file or folder in the job's output folder.",
    ),
]
_OPTIONS = [
    click.argument(
        "files", metavar="[FILE | SCRIPT ARG... | -- COMMAND...]", nargs=-1, type=click.Path()
    ),
    *_FLAGS,
    click.option("--dry-run", is_flag=True, help="Print what would be started, and store nothing."),
    json_option,
]


class JobFlags(JobCommand):
    """For `click.command(cls=JobFlags)`: a command that also takes the flags of `submit`.

    Its function gets them as one argument, `overrides`, for `Client.submit_all` or `rerun`.
    Words after `--` become the override `arguments`.
    """

    takes_program = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        own = len(self.params)
        for flag in _FLAGS:
            flag(self)
        self._flags = [parameter.name or "" for parameter in self.params[own:]]

    def invoke(self, ctx: click.Context) -> Any:
        overrides = _overrides({name: ctx.params.pop(name) for name in self._flags})
        command = given_command()
        ctx.params["overrides"] = overrides | ({"arguments": command} if command else {})
        return super().invoke(ctx)


def job_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def jobs_and_overrides(
    files: Sequence[str], flags: dict[str, Any]
) -> tuple[list[JobLike], dict[str, Any]]:
    command, overrides = given_command(), _overrides(flags)
    if not (files or command):
        raise click.UsageError("give a job file, a script or a command")
    for name in re.findall(r"--grid[ =]([\w.-]+)=", text := " ".join(command)):
        if f"{{{name}}}" in text and name not in flags["grid"]:
            output.warn("--grid is the script's own there; for a sweep, put it before the script")
    if not files:
        if (flags["processes"] or flags["nnodes"]) and not {*overrides} & _FRAMEWORK_KEYS:
            output.say(
                f"one process runs as a plain command; -f {_TORCHRUNS_FRAMEWORK} gives it a RANK"
            )
        elif _copies_of_a_script(command, overrides):
            output.say(
                "the replicas run as separate copies of the script; "
                f"-f names a framework that joins them, such as {_TORCHRUNS_FRAMEWORK}"
            )
        return [{"name": _name_of(command), "roles": {"worker": {"command": command}}}], overrides
    return [*files], overrides | ({"arguments": command} if command else {})


def _copies_of_a_script(command: Sequence[str], overrides: dict[str, Any]) -> bool:
    if {*overrides} & _FRAMEWORK_KEYS or not python_script(command):
        return False
    return _check(overrides, "--replicas").roles["worker"].replicas > 1


def say_implied(overrides: dict[str, Any], framework: str) -> None:
    if overrides.get("default_framework") == framework:
        output.say(f"running it as a {framework} job; -f names another framework")


def _overrides(flags: dict[str, Any]) -> dict[str, Any]:
    overrides = {key: value for key, value in flags.items() if value not in (None, {}, ())}
    if sweep := {key: overrides.pop(key) for key in ("grid", "max_parallel") if key in overrides}:
        overrides["sweep"] = sweep
    nodes = overrides.pop("nnodes", None)
    if nodes is not None:
        if "replicas" in overrides:
            raise click.UsageError("--nnodes and -n mean the same; keep one")
        fewest, colon, most = nodes.partition(":")
        overrides["replicas"] = most if colon else fewest
        overrides |= {"min_replicas": fewest, "max_replicas": most} if colon else {}
    if resources := {name: overrides.pop(name) for name in _RESOURCES if name in overrides}:
        overrides["resources"] = resources
    role = _check(overrides, "--replicas" if nodes is None else "--nnodes").roles["worker"]
    several = role.processes > 1 or overrides.get("processes") in ONE_PER_GPU
    if "framework" not in overrides and (several or (nodes and role.replicas > 1)):
        overrides["default_framework"] = _TORCHRUNS_FRAMEWORK
    return overrides


def _check(overrides: dict[str, Any], replicas_flag: str) -> JobSpec:
    """So that an error names the flag, and not a file that is not at fault."""
    try:
        return check_overrides(overrides)
    except InputError as error:
        key = error.field.removeprefix("roles.worker.").removeprefix("resources.").split(".")[0]
        flag = f"--{key.removesuffix('s') if key in _REPEATED else key.replace('_', '-')}"
        raise InputError(
            error.message, field=replicas_flag if "replicas" in key else flag
        ) from None


def _name_of(command: Sequence[str]) -> str:
    script = next((word for word in command if word.endswith((".py", ".sh"))), command[0])
    name = Path(script).stem[:60]
    return name if name.strip() and name.isprintable() else "job"
