"""`run`, `submit` and `validate`."""

import shlex
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from oarlock._cli import output
from oarlock._cli.log_printer import LogPrinter
from oarlock._cli.parameters import examples, json_option, pairs
from oarlock._cli.reading import print_stream, verdict
from oarlock._client.client import Client
from oarlock._client.job_files import JobLike
from oarlock._model.errors import InputError
from oarlock._model.job import JobStatus
from oarlock._model.options import parse_options
from oarlock._model.spec import JobSpec

_COMMAND = "oarlock.command"
_FILE_TYPES = (".toml", ".yaml", ".yml", ".json")
_RESOURCES = ("cpu", "memory", "gpu")
_PER_ROLE = ("replicas", "processes", "resources")

_JOB_OPTIONS = [
    click.argument("files", metavar="[FILE | -- COMMAND...]", nargs=-1, type=click.Path()),
    click.option("-f", "--framework", help="See `oarlock plugins` (default: command)."),
    click.option("-n", "--replicas", metavar="N", help="How many replicas."),
    click.option("--processes", metavar="N", help="Processes per replica."),
    click.option("--name", help="The job's name."),
    click.option("--queue", help="The queue to wait in."),
    click.option("--priority", help="An integer, or very-low, low, normal, high, very-high."),
    click.option("--runtime", help="Where to run."),
    click.option("--image", help="The container image; local runtimes ignore it."),
    click.option("--cpu", metavar="CORES", help="Per replica, such as 2 or 500m."),
    click.option("--memory", metavar="SIZE", help="Per replica, such as 4Gi."),
    click.option("--gpu", metavar="N", help="Per replica."),
    click.option("--max-restarts", metavar="N", help="Whole-gang restarts after a failure."),
    click.option("--timeout", metavar="TIME", help="End the job after this long, such as 2h."),
    click.option("--stall-timeout", metavar="TIME", help="Fail an attempt silent for this long."),
    click.option("--pending-timeout", metavar="TIME", help="Give up after waiting this long."),
    click.option("--grace-period", metavar="TIME", help="From TERM to KILL (default: 10s)."),
    click.option("--snapshot/--no-snapshot", default=None, help="Freeze the working directory."),
    click.option(
        "-e", "--env", multiple=True, metavar="KEY=VALUE", callback=pairs, help="Set a variable."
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
    click.option("--dry-run", is_flag=True, help="Print what would be started, and store nothing."),
    json_option,
]


def _job_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_JOB_OPTIONS):
        function = option(function)
    return function


class _JobCommand(click.Command):
    """Keeps what follows `--` apart from the files."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            split = args.index("--")
            args, ctx.meta[_COMMAND] = args[:split], args[split + 1 :]
        return super().parse_args(ctx, args)


@click.command(
    cls=_JobCommand,
    epilog=examples(
        "run job.toml",
        "run -f pytorch -n 4 --gpu 1 -- python train.py --lr 0.1",
        "run job.toml --dry-run",
    ),
)
@_job_options
@click.pass_obj
def run(
    client: Client, /, files: Sequence[str], dry_run: bool, as_json: bool, **flags: Any
) -> None:
    """Run a job, stream its logs, and exit with its verdict.

    Ctrl-C stops the job, and a second one kills it. If this command ends in any other way,
    the job keeps running. With --json, logs go to standard error.
    """
    jobs, overrides = _jobs(files, flags)
    if len(jobs) > 1:
        raise click.UsageError("run takes one job file; `oarlock submit` takes several")
    if dry_run:
        _dry_run(client, jobs, overrides, as_json)
        return
    job = client.submit(jobs[0], **overrides)
    labelled = len(job.replicas) > 1 or job.elastic
    printer = LogPrinter(sys.stderr if as_json else sys.stdout, labelled=labelled)
    interrupts = _stop_on_interrupt(client, job.id)
    output.say(f"job {job.id} submitted to queue {job.queue} on {job.runtime}")
    with client._kept(job.id):
        try:
            print_stream(printer, client.follow(job.id, from_start=True))
        except BrokenPipeError:
            output.say(f"output was closed; the job goes on: oarlock logs -f {job.id}")
            raise
        job = client.status(job.id)
    printer.say(verdict(job))
    if as_json:
        output.print_json(job)
    sys.exit(130 if interrupts else 0 if job.status == JobStatus.SUCCEEDED else 1)


def _stop_on_interrupt(client: Client, job_id: str) -> list[None]:
    """Returns a list that gains an item with each Ctrl-C."""
    interrupts: list[None] = []

    def stop(force: bool) -> None:
        client.stop(job_id, force=force, wait=False)
        output.say("killing the job" if force else "stopping the job; Ctrl-C again kills it")

    def handle(*_: object) -> None:
        interrupts.append(None)
        if len(interrupts) > 2:  # the runtime may be out of reach; the wish is stored
            raise KeyboardInterrupt
        # On a thread, because the interrupted code may be inside a transaction or a write.
        threading.Thread(target=stop, args=(len(interrupts) > 1,), daemon=True).start()

    signal.signal(signal.SIGINT, handle)
    return interrupts


@click.command(
    cls=_JobCommand,
    epilog=examples(
        "submit runs/*.toml", "submit --gpu 2 --snapshot --name night -- python train.py"
    ),
)
@_job_options
@click.pass_obj
def submit(
    client: Client, /, files: Sequence[str], dry_run: bool, as_json: bool, **flags: Any
) -> None:
    """Queue jobs and print their ids.

    If any file is wrong, none is submitted.
    """
    jobs, overrides = _jobs(files, flags)
    if dry_run:
        _dry_run(client, jobs, overrides, as_json)
        return
    submitted = client.submit_all(jobs, **overrides)
    if as_json:
        output.print_json(submitted[0] if len(submitted) == 1 else submitted)
    else:
        print(*(job.id for job in submitted), sep="\n")


@click.command(epilog=examples("validate job.toml", "validate job.yaml --json"))
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path())
@click.option("--runtime", help="Check it for this runtime.")
@json_option
@click.pass_obj
def validate(client: Client, files: Sequence[str], runtime: str | None, as_json: bool) -> None:
    """Check job files, offline.

    With --json, print each job with its defaults.
    """
    overrides = {"runtime": runtime} if runtime else {}
    checked = [(file, spec) for file in files for spec in client.validate(file, **overrides)]
    if as_json:
        specs = [spec for _, spec in checked]
        output.print_json(specs[0] if len(specs) == 1 else specs)
        return
    for file, spec in checked:
        roles = ", ".join(f"{role.replicas} {name}" for name, role in spec.roles.items())
        print(f"{file}: valid: {spec.framework} job {spec.name} with {roles}")


def _jobs(files: Sequence[str], flags: dict[str, Any]) -> tuple[list[JobLike], dict[str, Any]]:
    """The jobs that the arguments name, and the flags as overrides."""
    command = click.get_current_context().meta.get(_COMMAND)
    overrides = {key: value for key, value in flags.items() if value not in (None, {})}
    if resources := {name: overrides.pop(name) for name in _RESOURCES if name in overrides}:
        overrides["resources"] = resources
    _check_flags(overrides)
    if bool(files) == bool(command):
        raise click.UsageError("give either a job file, or a command after --")
    if command:
        return [{"name": _name_of(command), "roles": {"worker": {"command": command}}}], overrides
    first = Path(files[0])
    if (
        files[0] != "-"
        and first.suffix not in _FILE_TYPES
        and (first.suffix == ".py" or not first.exists())
    ):
        message = f"is not a job file; a command goes after --, as in: -- {shlex.join(files)}"
        raise InputError(message, source=files[0])
    return [*files], overrides


def _check_flags(overrides: dict[str, Any]) -> None:
    """So that an error names the flag, and not a file that is not at fault."""
    role = {key: value for key, value in overrides.items() if key in _PER_ROLE}
    keys = {key: value for key, value in overrides.items() if key not in _PER_ROLE}
    try:
        parse_options(JobSpec, {**keys, "roles": {"worker": role}})
    except InputError as error:
        key = error.field.removeprefix("roles.worker.").removeprefix("resources.").split(".")[0]
        flag = "label" if key == "labels" else key.replace("_", "-")
        raise InputError(error.message, field=f"--{flag}") from None


def _name_of(command: Sequence[str]) -> str:
    script = next((word for word in command if word.endswith((".py", ".sh"))), command[0])
    name = Path(script).stem[:60]
    return name if name.strip() and name.isprintable() else "job"


def _dry_run(
    client: Client, jobs: Sequence[JobLike], overrides: dict[str, Any], as_json: bool
) -> None:
    rendered = [manifest for job in jobs for manifest in client.dry_run(job, **overrides)]
    if as_json:
        output.print_json(rendered)
    elif all("replica" in manifest for manifest in rendered):
        for replica in rendered:
            print(f"{replica['replica']}: {shlex.join(replica['command'])}")
            for name, value in sorted(replica["env"].items()):
                print(f"  {name}={shlex.quote(value)}")
    else:
        import yaml

        print(yaml.safe_dump_all(output.plain(rendered), sort_keys=False), end="")
