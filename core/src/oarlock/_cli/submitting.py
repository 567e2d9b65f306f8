"""`run`, `submit` and `validate`."""

import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import click

from oarlock._cli import output
from oarlock._cli.job_arguments import JobCommand
from oarlock._cli.job_flags import job_options, jobs_and_overrides, say_implied
from oarlock._cli.log_printer import LogPrinter
from oarlock._cli.parameters import examples, json_option
from oarlock._cli.reading import print_stream
from oarlock._cli.verdicts import verdict
from oarlock._client.client import Client
from oarlock._contracts.verdicts import INPUT_CUT_SHORT
from oarlock._host.submission.further_files import with_further_files
from oarlock._host.submission.job_files import JobLike
from oarlock._model.errors import NotFoundError
from oarlock._model.info import JobInfo
from oarlock._model.job import JobStatus
from oarlock._model.spec import STDIN
from oarlock._model.text import plain


@click.command(
    cls=JobCommand,
    epilog=examples(
        "run job.toml",
        "run --processes 4 --gpu 4 train.py --lr 0.1",
        "run job.toml -- --lr 0.1",
        "run --grid lr=0.1,0.01 train.py --lr {lr}",
        "run -i --gpu 1 bash",
        "run job.toml --dry-run",
    ),
)
@job_options
@click.option("-i", "--interactive", is_flag=True, help="Give the first replica standard input.")
@click.pass_obj
def run(
    client: Client,
    /,
    files: Sequence[str],
    dry_run: bool,
    as_json: bool,
    interactive: bool,
    **flags: Any,
) -> None:
    """Run a job, stream its logs, and exit with its verdict.

    Flags go before a script or program; what follows it is its own. Ctrl-C stops the job, and a
    second one kills it. If this command ends in any other way, the job keeps running. With
    --json, logs go to standard error. Of a sweep or a pipeline, it shows the progress instead.
    """
    jobs, overrides = jobs_and_overrides(files, flags)
    jobs = [*with_further_files(jobs, client._connection.load_plugins)]
    if len(jobs) > 1:
        raise click.UsageError(
            "run takes one job file; `oarlock submit` takes several, and arguments go after --"
        )
    if dry_run:
        _dry_run(client, jobs, overrides, as_json)
        return
    stream, stdin = sys.stderr if as_json else sys.stdout, None
    if interactive:
        from oarlock._cli import interactive as console

        stdin = console.stdin_kind(stream)
        console.check_plugin(client)
        overrides["annotations"] = {STDIN: stdin}
    job, *others = client._submit_related(jobs[0], **overrides)
    say_implied(overrides, job.framework)
    if others or job.point:
        _run_several(client, [job, *others], as_json)
    printer = LogPrinter(stream, labelled=len(job.replicas) > 1 or job.elastic)
    if stdin == "terminal":
        printer = console.TerminalPrinter(stream, job.replicas[0].name)
    interrupts = _stop_on_interrupt(client, [job.id])
    output.say(f"job {job.id} submitted to queue {job.queue} on {job.runtime}")
    with client._kept(job.id), console.attached(client, job.id, stdin) if stdin else nullcontext():
        try:
            print_stream(printer, client.follow(job.id, from_start=True))
        except BrokenPipeError:
            output.say(f"output was closed; the job goes on: oarlock logs -f {job.id}")
            raise
        job = client.status(job.id)
    printer.say(verdict(job))
    if as_json:
        output.print_json(job)
    succeeded = job.status == JobStatus.SUCCEEDED and INPUT_CUT_SHORT not in job.warnings
    sys.exit(130 if interrupts else int(not succeeded))


def _run_several(client: Client, jobs: Sequence[JobInfo], as_json: bool) -> NoReturn:
    from oarlock._cli.progress import Progress

    ids = [job.id for job in jobs]
    interrupts = _stop_on_interrupt(client, ids[::-1])  # those that wait must not start meanwhile
    names = jobs[0].name + f" to {jobs[-1].name}" * (len(jobs) > 1)
    output.say(f"{output.jobs(len(jobs))} submitted, {names}; `oarlock logs -f NAME` follows one")
    with client._kept(*ids):
        ended = Progress(client, jobs).wait()
    if as_json:
        output.print_json([ended[job_id] for job_id in ids if job_id in ended])
    succeeded = sum(job.status == JobStatus.SUCCEEDED for job in ended.values())
    sys.exit(130 if interrupts else int(succeeded < len(jobs)))


def _stop_on_interrupt(client: Client, ids: Sequence[str]) -> list[None]:
    """Returns a list that gains an item with each Ctrl-C."""
    interrupts: list[None] = []

    def stop(force: bool) -> None:
        for job_id in ids:
            with suppress(NotFoundError):
                client.stop(job_id, force=force, wait=False)
        what, them = ("the job", "it") if len(ids) == 1 else ("the jobs", "them")
        output.say(f"killing {what}" if force else f"stopping {what}; Ctrl-C again kills {them}")

    def handle(*_: object) -> None:
        interrupts.append(None)
        if len(interrupts) > 2:  # the runtime may be out of reach; the request is stored
            raise KeyboardInterrupt
        # On a thread, because the interrupted code may be inside a transaction or a write.
        threading.Thread(target=stop, args=(len(interrupts) > 1,), daemon=True).start()

    signal.signal(signal.SIGINT, handle)
    return interrupts


@click.command(
    cls=JobCommand,
    epilog=examples(
        "submit runs/*.toml",
        "submit --gpu 2 --snapshot --name night train.py",
        "submit --after night evaluate.py",
    ),
)
@job_options
@click.pass_obj
def submit(
    client: Client, /, files: Sequence[str], dry_run: bool, as_json: bool, **flags: Any
) -> None:
    """Queue jobs and print their ids.

    If any file is wrong, none is submitted.
    """
    jobs, overrides = jobs_and_overrides(files, flags)
    if dry_run:
        _dry_run(client, jobs, overrides, as_json)
        return
    submitted = client.submit_all(jobs, **overrides)
    for framework in {job.framework for job in submitted}:
        say_implied(overrides, framework)
    if as_json:
        output.print_json(
            submitted[0] if len(submitted) == 1 and not submitted[0].point else submitted
        )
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
    jobs = with_further_files(files, client._connection.load_plugins)
    checked = [(file, spec) for file in jobs for spec in client.validate(file, **overrides)]
    if as_json:
        specs = [spec for _, spec in checked]
        output.print_json(specs[0] if len(specs) == 1 else specs)
        return
    for file, spec in checked:
        roles = ", ".join(f"{role.replicas} {name}" for name, role in spec.roles.items())
        kind = "job" if spec.sweep is None else "sweep"
        print(f"{file}: valid: {spec.framework} {kind} {spec.name} with {roles}")


def _dry_run(
    client: Client, jobs: Sequence[JobLike], overrides: dict[str, Any], as_json: bool
) -> None:
    jobs = with_further_files(jobs, client._connection.load_plugins)
    rendered = [manifest for job in jobs for manifest in client.dry_run(job, **overrides)]
    if as_json:
        output.print_json(rendered)
    elif all(isinstance(manifest.get("script"), str) for manifest in rendered):
        print(*(manifest["script"] for manifest in rendered), sep="\n", end="")
    elif all("replica" in manifest for manifest in rendered):
        for replica in rendered:
            print(f"{replica['replica']}: {shlex.join(replica['command'])}")
            for name, value in sorted(replica["env"].items()):
                print(f"  {name}={shlex.quote(value)}")
    else:
        import yaml

        print(yaml.safe_dump_all(plain(rendered), sort_keys=False), end="")
