"""`stop`, `delete`, `update`, `scale`, `suspend` and `resume`."""

import sys
from collections.abc import Sequence

import click

from oarlock._cli import output
from oarlock._cli.parameters import examples, job_argument, jobs_argument, pairs
from oarlock._cli.reading import verdict
from oarlock._client.client import Client
from oarlock._model.errors import OarlockError


def _ids(client: Client, jobs: Sequence[str]) -> list[str]:
    """Found first, so that a mistyped name changes none of them.

    Queued ones lead, or they would start in the room that the others leave.
    """
    found = sorted(map(client.status, jobs), key=lambda job: job.status != "queued")
    return list(dict.fromkeys(job.id for job in found))


@click.command(epilog=examples("stop mnist", "stop --force mnist"))
@jobs_argument
@click.option("--force", is_flag=True, help="Kill at once, with no grace period.")
@click.option("--abandon", is_flag=True, help="Give up on a cluster that is gone for good.")
@click.pass_obj
def stop(client: Client, jobs: Sequence[str], force: bool, abandon: bool) -> None:
    """Stop jobs, and return once their replicas are gone."""
    ids = _ids(client, jobs)
    with client._kept(*ids):
        for job in ids:
            if abandon:
                client.abandon(job)
            else:
                client.stop(job, force=force, wait=False)
        for job in ids:
            output.say(verdict(client.wait(job)))


@click.command(epilog=examples("delete mnist", "delete mnist --keep-output"))
@jobs_argument
@click.option("-y", "--yes", is_flag=True, help="Remove the output folder without asking.")
@click.option("--keep-output", is_flag=True, help="Leave the output folder where it is.")
@click.pass_obj
def delete(client: Client, jobs: Sequence[str], yes: bool, keep_output: bool) -> None:
    """Stop jobs and remove them, with their logs.

    Asks before removing an output folder that is not empty.
    """
    if yes and keep_output:
        raise click.UsageError("choose one of --yes and --keep-output")
    removals = {}
    for job in _ids(client, jobs):
        folders = [] if yes or keep_output else client.outputs(job)
        removals[job] = yes or (bool(folders) and _confirm(job, folders))
    for job, remove in removals.items():
        # Without a yes, even what the job writes while it stops is kept.
        for folder in client.delete(job, remove_output=remove):
            output.say(f"kept {folder}")
        output.say(f"job {job} deleted")


def _confirm(job: str, folders: Sequence[object]) -> bool:
    where = " and ".join(map(str, folders))
    print(
        f"{job} has output in {where}. Remove it too? [y/N] ", end="", file=sys.stderr, flush=True
    )
    answer = sys.stdin.readline() if sys.stdin else ""
    if answer.strip().lower() in ("y", "yes"):
        return True
    if not answer:
        print(file=sys.stderr)
    raise OarlockError(f"{job} was not deleted; --yes removes its output, --keep-output keeps it")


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

    It grows to N as room allows, and no further. `auto` hands it back to the autoscaler.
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
    for job in _ids(client, jobs):
        output.say(f"job {job} is {client.suspend(job).status}")


@click.command(epilog=examples("resume mnist"))
@jobs_argument
@click.pass_obj
def resume(client: Client, jobs: Sequence[str]) -> None:
    """Put suspended jobs back in their queue."""
    for job in _ids(client, jobs):
        output.say(f"job {job} is {client.resume(job).status}")
