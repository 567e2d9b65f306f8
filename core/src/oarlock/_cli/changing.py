"""`stop`, `delete`, `update`, `scale`, `suspend` and `resume`."""

import re
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import click

from oarlock._cli import output
from oarlock._cli.parameters import duration, examples, job_argument, jobs_argument, pairs
from oarlock._cli.selecting import LIVE, in_stopping_order, select, selection_options
from oarlock._cli.verdicts import Verdicts, sweep_name
from oarlock._client.client import Client
from oarlock._model.errors import OarlockError
from oarlock._model.info import JobInfo

_MAX_LISTED = 20


def _age(context: object, parameter: click.Parameter, value: str | None) -> float | None:
    """Elsewhere a bare number is seconds, but here people mean days."""
    if value is not None and re.fullmatch(r"\s*[0-9.]+\s*", value):
        raise click.BadParameter(f"{value} has no unit; for days, write {value.strip()}d")
    return duration(context, parameter, value)


@click.command(epilog=examples("stop mnist", "stop --force mnist", "stop --label owner=ana"))
@selection_options
@click.option("--force", is_flag=True, help="Kill at once, with no grace period.")
@click.option("--abandon", is_flag=True, help="Give up on a cluster that is gone for good.")
@click.pass_obj
def stop(client: Client, /, force: bool, abandon: bool, **selection: Any) -> None:
    """Stop jobs or sweeps, and return once their replicas are gone."""
    jobs = select(client, among=LIVE, **selection)
    ids, verdicts = in_stopping_order(jobs), Verdicts(client, jobs, warnings=False)
    if not ids:
        output.say("no live job matches")
    with client._kept(*ids):
        for job in ids:
            if abandon:
                client.abandon(job)
            else:
                client.stop(job, force=force, wait=False)
        for job in ids:
            verdicts.say(client.wait(job))


@click.command(
    epilog=examples(
        "delete mnist", "delete --status failed --keep-output", "delete --older-than 30d"
    )
)
@selection_options
@click.option(
    "--older-than", metavar="TIME", callback=_age, help="Only jobs that ended this long ago."
)
@click.option("-y", "--yes", is_flag=True, help="Remove output folders without asking.")
@click.option("--keep-output", is_flag=True, help="Leave output folders where they are.")
@click.pass_obj
def delete(
    client: Client, /, older_than: float | None, yes: bool, keep_output: bool, **selection: Any
) -> None:
    """Stop jobs and remove them, with their logs.

    Asks before removing an output folder that is not empty.
    """
    if yes and keep_output:
        raise click.UsageError("choose one of --yes and --keep-output")
    selection["everything"] |= older_than is not None and not selection["jobs"]
    jobs = select(client, replaced=True, **selection)
    if older_than is not None:
        before = time.time() - older_than
        jobs = [job for job in jobs if job.finished_at and job.finished_at <= before]
    if not (ids := in_stopping_order(jobs)):
        output.say("no job matches")
    with client._kept(*ids):
        outputs = {} if yes or keep_output else {job: client.outputs(job) for job in ids}
        if agreed := {job: folders for job, folders in outputs.items() if folders}:
            _confirm(agreed)
        for job_id in in_stopping_order([job for job in jobs if not job.status.final]):
            client.stop(job_id, wait=False)
        done = _Done(jobs)
        for job_id in ids:
            # Without a yes, even what the job writes while it stops is kept.
            for folder in client.delete(job_id, remove_output=yes or job_id in agreed):
                output.say(f"kept {folder}")
            done.say(job_id, "deleted")


class _Done:
    """Says what became of each job, and of a sweep's points once."""

    def __init__(self, jobs: Sequence[JobInfo]) -> None:
        self._jobs = {job.id: job for job in jobs}
        self._sizes = Counter(job.point.sweep for job in self._jobs.values() if job.point)
        self._said = Counter[str]()

    def say(self, job_id: str, words: str) -> None:
        job = self._jobs[job_id]
        if not job.point or (size := self._sizes[job.point.sweep]) == 1:
            output.say(f"job {job_id} {words}")
            return
        self._said[job.point.sweep] += 1
        if self._said[job.point.sweep] == size:
            words = words.replace("is ", "are ", 1)
            output.say(f"{output.jobs(size)} of the sweep {sweep_name(job)} {words}")


def _confirm(outputs: Mapping[str, Sequence[object]]) -> None:
    lines = [f"{job} has output in {' and '.join(map(str, outputs[job]))}." for job in outputs]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED - 1 :] = [f"So have {len(lines) - _MAX_LISTED + 1:,} more jobs."]
    print(*lines, sep="\n", end=" Remove it too? [y/N] ", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if answer.strip().lower() not in ("y", "yes"):
        if not answer:
            print(file=sys.stderr)
        what = next(iter(outputs)) if len(outputs) == 1 else "the selection"
        fix = "--yes removes its output, --keep-output keeps it"
        raise OarlockError(f"{what} was not deleted; {fix}")


@click.command(
    epilog=examples("update mnist --priority high", "update mnist --label owner=ana --label old=")
)
@job_argument
@click.option("--priority", help="An integer, or very-low to very-high; only while it waits.")
@click.option("--queue", help="Another queue of the same runtime; only while it waits.")
@click.option(
    "-l",
    "--label",
    "labels",
    multiple=True,
    metavar="KEY=VALUE",
    callback=pairs,
    help="Set a label; KEY= removes it.",
)
@click.option(
    "--annotation",
    "annotations",
    multiple=True,
    metavar="KEY=VALUE",
    callback=pairs,
    help="Set an annotation; KEY= removes it.",
)
@click.pass_obj
def update(
    client: Client,
    job: str,
    priority: str | None,
    queue: str | None,
    labels: dict[str, str],
    annotations: dict[str, str],
) -> None:
    """Change a job's priority, queue, labels or annotations."""
    if priority is None and queue is None and not labels and not annotations:
        raise click.UsageError("give --priority, --queue, --label or --annotation")
    info = client.update(
        job,
        priority=priority,
        queue=queue,
        labels={key: value or None for key, value in labels.items()},
        annotations={key: value or None for key, value in annotations.items()},
    )
    output.say(f"job {info.id} updated")


@click.command(epilog=examples("scale mnist 4", "scale mnist auto"))
@job_argument
@click.argument("size", metavar="N|auto")
@click.pass_obj
def scale(client: Client, job: str, size: str) -> None:
    """Set the size that an elastic job aims for.

    It grows to N as free resources allow, and no further. `auto` hands it back to the autoscaler.
    """
    if size != "auto" and not (size.isdecimal() and len(size) < 10):
        raise click.UsageError(f"{size!r} is neither a number of replicas nor auto")
    info = client.scale(job, None if size == "auto" else int(size))
    output.say(f"job {info.id} now aims for {info.target or 'whatever is idle'}")


@click.command(epilog=examples("suspend mnist"))
@jobs_argument
@click.pass_obj
def suspend(client: Client, jobs: Sequence[str]) -> None:
    """Stop jobs' replicas and free their quota, until `resume`."""
    found = select(client, jobs, among=LIVE)
    ids, done = in_stopping_order(found), _Done(found)
    with client._kept(*ids):
        for job in ids:
            client.suspend(job, wait=False)
        for job in ids:
            info = client.status(job)
            if not info.status.final:  # it may have finished instead
                info = client.suspend(job)
            done.say(job, f"is {info.status}")


@click.command(epilog=examples("resume mnist"))
@jobs_argument
@click.pass_obj
def resume(client: Client, jobs: Sequence[str]) -> None:
    """Put suspended jobs back in their queue."""
    done = _Done(found := select(client, jobs, among=LIVE))
    for job in in_stopping_order(found):
        done.say(job, f"is {client.resume(job).status}")
