"""`status`, `events`, `logs` and `wait`."""

import codecs
import contextlib
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import click

from oarlock._cli import output
from oarlock._cli.command_text import as_typed
from oarlock._cli.log_printer import LogPrinter
from oarlock._cli.parameters import (
    duration,
    examples,
    json_option,
    optional_job_argument,
)
from oarlock._cli.selecting import named_or_newest, select, selection_options
from oarlock._cli.verdicts import Verdicts
from oarlock._client.client import Client
from oarlock._model.errors import NotFoundError
from oarlock._model.info import JobInfo
from oarlock._model.job import Event, JobStatus
from oarlock._model.log import LogChunk
from oarlock._model.sweep import SweepInfo, describe_counts

_ANNOUNCED = ("waiting", "problem", "pending", "running", "restarting", "scaling", "suspended")
_LINES = click.IntRange(0, 1 << 40)


def print_stream(printer: LogPrinter, stream: Iterable[LogChunk | Event]) -> None:
    """Logs as results; what the job waits for, and its restarts, as messages."""
    try:
        for item in stream:
            if isinstance(item, LogChunk):
                printer.write(item)
            else:
                _announce(printer, item)
    finally:
        printer.finish()


def _announce(printer: LogPrinter, event: Event) -> None:
    if event.type == "warning" and not output.has_warned(event.message):
        printer.say(f"warning: {event.message}")
    elif event.type in _ANNOUNCED and event.message:
        if event.type in ("restarting", "scaling"):
            printer.finish()
        typed = event.message.startswith(event.type)
        printer.say(event.message if typed else f"{event.type}: {event.message}")


@click.command(epilog=examples("status mnist", "status mnist --json"))
@optional_job_argument
@json_option
@click.pass_obj
def status(client: Client, job: str | None, as_json: bool) -> None:
    """Show a job or a sweep: what it runs, what it waits for, or why it failed.

    JOB is an id or its start, or a name for the newest job with it. The default is the newest job.
    """
    info = _job_or_sweep(client, job)
    if as_json:
        output.print_json(info)
    elif isinstance(info, SweepInfo):
        _print_sweep(info)
    else:
        _print_job(info, _holders(client, info))


def _job_or_sweep(client: Client, word: str | None) -> JobInfo | SweepInfo:
    try:
        job = named_or_newest(client, word)
    except NotFoundError as error:
        with contextlib.suppress(NotFoundError):
            return client.sweep(word or "")
        raise error from None
    return client.sweep(job.point.sweep) if job.point and word is None else job


def _commands(info: JobInfo | SweepInfo) -> dict[str, str]:
    # An older server sends no commands either, but it does send a job's folders.
    if not (info.commands or (isinstance(info, JobInfo) and (info.working_dir or info.output_dir))):
        return {"Details": "hidden, because of a private queue"}
    return {
        "Command" if len(info.commands) == 1 else f"Command ({role})": as_typed(command)
        for role, command in info.commands.items()
    }


def _print_sweep(info: SweepInfo) -> None:
    counts = describe_counts(info.counts, info.deleted)
    facts = {
        "Sweep": f"{info.name} ({info.id})",
        "Status": info.status,
        "Jobs": f"{counts}; `oarlock list {info.id}` shows each",
        "At once": info.max_parallel and f"at most {info.max_parallel}",
        **_commands(info),
        "Runtime": info.runtime,
        "Queue": info.queue,
        "Submitted": f"{output.moment(info.submitted_at)} by {info.user}",
    }
    output.print_table((), [fact for fact in facts.items() if fact[1]])


def _holders(client: Client, info: JobInfo) -> list[tuple[str, str]]:
    rows = []
    for job in info.holders:
        with contextlib.suppress(NotFoundError):  # it has been deleted meanwhile
            holder = client.status(job)
            parts = (holder.user, holder.status, str(holder.resources))
            rows.append(("Held by", f"{job} ({', '.join(filter(None, parts))})"))
    return rows


def _print_job(info: JobInfo, holders: list[tuple[str, str]]) -> None:
    point = info.point
    facts = {
        "Job": f"{info.name} ({info.id})",
        "Status": info.status,
        "Reason": info.reason,
        **_commands(info),
        "Sweep": point and point.sweep + ", in which it has been rerun" * point.replaced,
        "Parameters": point and " ".join(f"{k}={v}" for k, v in point.parameters.items()),
        "After": ", ".join(info.after),
        "Framework": info.framework,
        "Runtime": f"{info.runtime} (gang scheduler: {info.gang_scheduler})",
        "Queue": f"{info.queue} (priority {info.priority})",
        "Resources": info.resources,
        "Attempt": info.attempt and f"{info.attempt} (restarts used: {info.restarts})",
        "Target": info.target,
        "Submitted": f"{output.moment(info.submitted_at)} by {info.user}",
        "Duration": output.duration(info),
        "Folder": info.working_dir,
        "Runs in": info.snapshot_dir and f"{info.snapshot_dir} (its snapshot)",
        "Commit": info.git_commit,
        "Output": info.output_dir,
        "Labels": ", ".join(f"{key}={value}" for key, value in info.labels.items()),
        "Annotations": ", ".join(f"{key}={value}" for key, value in info.annotations.items()),
    }
    warnings = [("Warning", warning) for warning in info.warnings]
    shown = [fact for fact in facts.items() if fact[1]]
    output.print_table((), [*shown[:2], *warnings, *shown[2:3], *holders, *shown[3:]])
    if info.attempt:
        print()
        rows = [
            (
                r.name,
                r.status,
                r.signal or r.exit_code,
                output.span(r.started_at, r.finished_at or info.finished_at),
                r.reason or r.node,
            )
            for r in info.replicas
        ]
        output.print_table(("REPLICA", "STATUS", "EXIT", "TIME", "DETAIL"), rows)
    if info.usage:
        print()
        used = [
            (u.attempt, u.role, output.length(u.cpu_time), output.size(u.peak_memory))
            for u in info.usage
        ]
        output.print_table(("ATTEMPT", "ROLE", "CPU TIME", "PEAK MEMORY OF A REPLICA"), used)


@click.command(epilog=examples("events mnist", "events --json"))
@click.argument("job", required=False)
@json_option
@click.pass_obj
def events(client: Client, job: str | None, as_json: bool) -> None:
    """Show a job's history, or that of all jobs and queues."""
    found = client.events(job)
    if as_json:
        output.print_json(found)
        return
    rows = [
        (output.moment(e.time), e.attempt if job else e.job or e.queue, e.type, e.actor, e.message)
        for e in found
    ]
    output.print_table(("TIME", "ATTEMPT" if job else "OF", "EVENT", "BY", "MESSAGE"), rows)


@click.command(
    epilog=examples(
        "logs mnist -f",
        "logs mnist --replica worker-0 --attempt 1",
        "logs mnist --tail 100 --page 2",
    )
)
@optional_job_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@click.option("--replica", metavar="NAME", help="Only this replica, such as worker-0, unlabelled.")
@click.option("--attempt", type=int, metavar="N", help="This attempt (default: the latest).")
@click.option("--tail", type=_LINES, metavar="N", help="Each replica's last N lines.")
@click.option("--head", type=_LINES, metavar="N", help="Each replica's first N lines.")
@click.option(
    "--page",
    type=click.IntRange(1, 1 << 20),
    default=1,
    metavar="P",
    help="With --tail or --head, print the Pth page of N lines.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with -f, one object a line.")
@click.pass_obj
def logs(
    client: Client,
    job: str | None,
    follow: bool,
    replica: str | None,
    attempt: int | None,
    tail: int | None,
    head: int | None,
    page: int,
    as_json: bool,
) -> None:
    """Print what a job's replicas wrote. The default is the newest job."""
    if head is not None and (follow or tail is not None):
        raise click.UsageError("--head goes with neither --tail nor --follow")
    if page > 1 and (follow or (head is None and tail is None)):
        raise click.UsageError("--page needs --head or --tail, and does not go with --follow")
    info = named_or_newest(client, job)
    if job is None:
        output.say(f"the newest job is {info.id}")
    stream: Iterable[LogChunk | Event]
    if follow:
        stream = client.follow(info.id, replica=replica, attempt=attempt, tail=tail)
    else:
        stream = client.logs(
            info.id, replica=replica, attempt=attempt, head=head, tail=tail, page=page
        )
        if not info.attempt:
            output.say(f"job {info.id} has no logs: it is {info.status}, and has never started")
    if as_json:
        _print_chunks(stream, as_array=not follow)
    else:
        labelled = replica is None and (len(info.replicas) > 1 or info.elastic)
        print_stream(LogPrinter(sys.stdout, labelled=labelled, in_turn=not follow), stream)


def _print_chunks(stream: Iterable[LogChunk | Event], *, as_array: bool) -> None:
    decoders: defaultdict[object, codecs.IncrementalDecoder]
    decoders = defaultdict(lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    separator = "["
    for chunk in stream:
        if isinstance(chunk, LogChunk):
            text = decoders[chunk.replica, chunk.attempt].decode(chunk.data)
            keys = {"replica": chunk.replica, "attempt": chunk.attempt, "dropped": chunk.dropped}
            print(separator * as_array + json.dumps({**keys, "text": text}), flush=True)
            separator = ","
    if as_array:
        print("]" if separator == "," else "[]")


@click.command(epilog=examples("wait mnist", "wait tune --timeout 1h"))
@selection_options
@click.option(
    "--timeout", metavar="TIME", callback=duration, help="Give up after this long, with status 124."
)
@json_option
@click.pass_obj
def wait(client: Client, /, timeout: float | None, as_json: bool, **selection: Any) -> None:
    """Wait for jobs or sweeps to end. Exits 0 only if all succeeded.

    Flags also select jobs that have already ended, so that no failure is missed.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    jobs = select(client, **selection)
    ids, verdicts = [job.id for job in jobs], Verdicts(client, jobs)
    if not ids and selection["labels"]:
        raise NotFoundError("no job matches; see `oarlock list`")
    ended, timed_out = [], False
    with client._kept(*ids):
        for job in jobs:
            try:
                left = None if deadline is None else deadline - time.monotonic()
                ended.append(job if job.status.final else client.wait(job.id, left))
                verdicts.say(ended[-1])
            except TimeoutError as error:
                ended.append(job if timed_out and job.point else client.status(job.id))
                if not (timed_out and job.point):
                    output.say(f"timed out: {error}")
                timed_out = True
    if as_json:
        output.print_json(ended)
    statuses = {job.status for job in ended}
    for sweep in verdicts.sweeps.values():
        if sweep.deleted and {sweep.id, sweep.name} & {*selection["jobs"]}:
            output.say(f"the sweep {sweep.name} also had {describe_counts({}, sweep.deleted)}")
            statuses |= {JobStatus(status) for status in sweep.deleted}
    sys.exit(124 if timed_out else int(not statuses <= {JobStatus.SUCCEEDED}))
