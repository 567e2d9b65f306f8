"""`results`, `cp` and `rerun`. Every command that loads plugins imports this."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import click

from oarlock import Client, InputError, JobFlags, JobInfo, JobStatus, print_json

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  oarlock {line}" for line in lines)


def _say(message: str) -> None:
    print(f"oarlock: {message}", file=sys.stderr, flush=True)


def _jobs(client: Client, names: Sequence[str]) -> list[JobInfo]:
    return [*{job.id: job for name in names for job in client.jobs(name)}.values()]


def _patterns(_context: object, _option: object, values: Sequence[str]) -> dict[str, Any]:
    patterns = {}
    for key, _, pattern in (value.partition("=") for value in values):
        if not (key and pattern):
            raise click.BadParameter(r"write KEY=REGEX, as in 'loss=loss: (\S+)'")
        try:
            patterns[key] = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise click.BadParameter(f"{pattern!r} is not a regular expression: {error}") from None
    return patterns


@click.command(
    epilog=_examples(
        "results tune --sort loss", r"results tune --metric 'acc=accuracy: (\S+)' --csv"
    )
)
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option(
    "--sort",
    "key",
    metavar="KEY",
    help="Sort by this column, ascending; --sort=-KEY sorts descending.",
)
@click.option(
    "--metric",
    "patterns",
    multiple=True,
    metavar="KEY=REGEX",
    callback=_patterns,
    help="A metric from each log: the pattern's last match.",
)
@_json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.pass_obj
def results(
    client: Client,
    names: Sequence[str],
    key: str | None,
    patterns: dict[str, Any],
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show a row for each job of a sweep: its parameters, status, duration and metrics.

    Metrics are the numbers in $OARLOCK_OUTPUT_DIR/metrics.json. It works while the sweep runs.
    """
    from oarlock_experiments import _results

    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv")
    jobs = _jobs(client, names)
    rows = _results.collect(client, jobs, patterns, lambda message: _say(f"warning: {message}"))
    try:
        if key:
            _results.sort(rows, key)
    except InputError as error:
        if any(row.metrics for row in rows) or all(job.status.final for job in jobs):
            raise
        _say(f"warning: {error}")  # no job has reported yet
    if as_json:
        print_json(rows)
    elif as_csv:
        _results.print_csv(rows)
    else:
        _results.print_text(rows)


@click.command(epilog=_examples("cp mnist:model.pt .", "cp mnist: run-1", "cp tune:out models"))
@click.argument("source", metavar="JOB:PATH")
@click.argument("destination", metavar="DEST", type=click.Path())
@click.pass_obj
def cp(client: Client, source: str, destination: str) -> None:
    """Copy a file or a folder from a running or finished job.

    A relative PATH is in the job's output folder, and none is all that it holds. A sweep gives a
    folder for each point.
    """
    from oarlock_experiments._copying import copy

    copy(client, source, destination)


@click.command(
    cls=JobFlags,
    epilog=_examples(
        "rerun mnist --gpu 2", "rerun mnist --resume -- --epochs 20", "rerun tune --failed"
    ),
)
@click.argument("names", metavar="JOB...", nargs=-1, required=True)
@click.option("--failed", is_flag=True, help="Only the jobs that ended without success.")
@click.option("--resume", is_flag=True, help="Keep the output folder, with its checkpoints.")
@_json_option
@click.pass_obj
def rerun(
    client: Client,
    names: Sequence[str],
    failed: bool,
    resume: bool,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Submit jobs or sweeps again, and print the new ids.

    A job that had a snapshot runs from the same one; --snapshot takes a new one instead.
    Other flags change the job, and words after -- are added to its command.
    """
    found = _jobs(client, names)
    unsuccessful = (JobStatus.FAILED, JobStatus.TERMINATED)
    jobs = [job.id for job in found if job.status in unsuccessful or not failed]
    if not jobs:
        _say("nothing has failed")
    new = client.rerun(jobs, resume=resume, **overrides) if jobs else []
    if as_json:
        print_json(new[0] if len(new) == len(found) == 1 else new)
    elif new:
        print(*(job.id for job in new), sep="\n")
