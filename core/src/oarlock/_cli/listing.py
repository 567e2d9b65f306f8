"""`list`."""

from collections.abc import Sequence
from typing import Any

import click

from oarlock._cli import output
from oarlock._cli.command_text import as_typed, summaries
from oarlock._cli.parameters import examples, json_option, label_option, status_option
from oarlock._client.client import Client
from oarlock._model.info import JobInfo
from oarlock._model.job import JobStatus
from oarlock._model.sweep import SweepInfo, describe_counts

_PAGE = 100
_HEADINGS = ("ID", "NAME", "STATUS", "QUEUE", "SIZE", "AGE", "COMMAND", "REASON")


@click.command(
    "list", epilog=examples("list", "list tune", "list --status failed", "list --all --json")
)
@click.argument("sweep", required=False)
@status_option
@click.option("--queue", help="Only jobs of this queue.")
@label_option
@click.option(
    "--limit",
    type=click.IntRange(0, 1 << 40),
    metavar="N",
    default=_PAGE,
    help=f"How many finished jobs (default: {_PAGE}).",
)
@click.option("-a", "--all", "everything", is_flag=True, help="Every finished job.")
@json_option
@click.pass_obj
def list_jobs(
    client: Client,
    sweep: str | None,
    statuses: Sequence[str],
    queue: str | None,
    labels: dict[str, str | None],
    limit: int,
    everything: bool,
    as_json: bool,
) -> None:
    """List every live job and the newest finished ones.

    A sweep is one line. Naming it, --status, --label, --all or --json shows its jobs.
    """
    folded = not (sweep or statuses or labels or everything or as_json)
    sweeps = [s for s in client.sweeps(limit=limit) if queue in (None, s.queue)] if folded else []
    # Left out where it is not needed, as an older server does not know it.
    only: dict[str, Any]
    only = {"sweep": client.sweep(sweep).id} if sweep else {"sweep": ""} if sweeps else {}
    wanted = [JobStatus(status) for status in statuses] or [*JobStatus]
    found: dict[str, JobInfo] = {}
    # Live ones first: a job that finishes between the two readings then appears in the second.
    for final, most in ((False, None), (True, None if everything or sweep else limit + 1)):
        if group := [status for status in wanted if status.final == final]:
            page = client.list(statuses=group, queue=queue, labels=labels, limit=most, **only)
            if len(page) == most:
                page.pop()
                output.say(f"showing the newest {limit} finished jobs; --all shows the rest")
            found |= {job.id: job for job in page}
    jobs = sorted(found.values(), key=_age, reverse=not sweep)
    if sweep:
        jobs.sort(key=lambda job: job.point.index if job.point else 0)
    if as_json:
        output.print_json(jobs)
        return
    rows = [
        (job.submitted_at, _row(job, text)) for job, text in zip(jobs, summaries(jobs), strict=True)
    ]
    if sweeps:
        rows += [(one.submitted_at, _sweep_row(one)) for one in sweeps]
        rows.sort(key=lambda row: row[0], reverse=True)
    if rows:
        output.print_wide_table(_HEADINGS, [row for _, row in rows], long=2)
    else:
        output.say("no jobs")


def _age(job: JobInfo) -> tuple[float, int]:
    return job.submitted_at, job.point.index if job.point else 0


def _row(job: JobInfo, command: str) -> Sequence[object]:
    reason = job.reason or next((f"warning: {warning}" for warning in job.warnings), "")
    if job.point and job.point.replaced:
        reason = "; ".join(filter(None, ["was rerun", reason]))
    size, age = len(job.replicas), output.span(job.submitted_at)
    return job.id, job.name, job.status, job.queue, size, age, command, _short(reason, 100)


def _sweep_row(sweep: SweepInfo) -> Sequence[object]:
    command = " ; ".join({as_typed(command): None for command in sweep.commands.values()})
    size, age = output.jobs(sweep.size), output.span(sweep.submitted_at)
    counts = describe_counts(sweep.counts, sweep.deleted)
    return sweep.id, sweep.name, sweep.status, sweep.queue, size, age, _short(command, 50), counts


def _short(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
