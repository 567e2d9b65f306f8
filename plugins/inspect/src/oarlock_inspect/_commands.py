"""`exec`, `attach`, `stack` and `top`."""

import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import click

from oarlock import Client, OarlockError, print_json

_REFRESH_SECONDS = 2.0
_DETACHED = 128 + 15
_replica = click.option("--replica", metavar="NAME", help="The replica, such as worker-1.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  oarlock {line}" for line in lines)


def _say(message: str) -> None:
    click.echo(f"oarlock: {message}", err=True)


@click.command(
    "exec", epilog=_examples("exec mnist", "exec mnist --replica worker-1 -- nvidia-smi -L")
)
@click.argument("job")
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@_replica
@click.pass_obj
def exec_command(client: Client, job: str, command: Sequence[str], replica: str | None) -> None:
    """Run a command or a shell in a replica.

    It has the folder, variables and GPUs of that replica, by default the first that is running.
    This exits with the command's status. The command ends when the replica does.
    """
    from oarlock_inspect import _terminal
    from oarlock_inspect._session_client import SessionProcess

    size, term = _terminal.size(), os.environ.get("TERM", "")
    process = SessionProcess(
        client, client.status(job).id, replica=replica, command=command, terminal=size, term=term
    )
    sys.exit(_terminal.relay(process, terminal=bool(size)))


@click.command(epilog=_examples("attach mnist", "attach mnist --rank 3"))
@click.argument("job")
@_replica
@click.option("--rank", type=click.IntRange(0), metavar="N", help="The process with this RANK.")
@click.pass_obj
def attach(client: Client, job: str, replica: str | None, rank: int | None) -> None:
    """Join a rank that waits in breakpoint().

    The debugger's `continue` lets it run on. Ctrl-D leaves it waiting.
    """
    from oarlock_inspect import _terminal
    from oarlock_inspect._debugger_client import DebuggerSession

    job = client.status(job).id
    process = DebuggerSession(client, job, replica=replica, rank=rank, piped=not os.isatty(0))
    _say(f"attached to {process.name}; `continue` lets it run on, and Ctrl-D leaves it waiting")
    code = _terminal.relay(process, terminal=False)
    sys.exit(0 if code == _DETACHED else code)


@click.command(epilog=_examples("stack mnist", "stack mnist --attempt 1 --threads"))
@click.argument("job")
@click.option(
    "--attempt",
    type=click.IntRange(1),
    metavar="N",
    help="Show the stacks that were kept when this attempt stalled.",
)
@click.option("--threads", is_flag=True, help="Show every thread, and not only the main one.")
@_json
@click.pass_obj
def stack(client: Client, job: str, attempt: int | None, threads: bool, as_json: bool) -> None:
    """Show where each Python process of a job is.

    Equal stacks are grouped, and the odd ones come first. The job keeps running.
    """
    from oarlock_inspect._printing import print_stacks

    report = client.call("stack", job=job, attempt=attempt)
    if as_json:
        print_json(report)
    else:
        print_stacks(report, threads=threads)
    if report["unreached"] and not report["groups"]:
        sys.exit(1)


@click.command(epilog=_examples("top", "top mnist --json"))
@click.argument("job", required=False)
@_json
@click.pass_obj
def top(client: Client, job: str | None, as_json: bool) -> None:
    """Show the CPU, memory and GPU use of replicas.

    The default is every running job. On a terminal it goes on until Ctrl-C.
    """
    from oarlock_inspect._printing import print_usage

    live = sys.stdout.isatty() and not as_json
    ids = [one.id for one in client.jobs(job)] if job else None
    while found := _usage(client, ids):
        if as_json:
            break
        click.clear()
        print_usage(found)
        if not live:
            return
        time.sleep(_REFRESH_SECONDS)
    if as_json:
        print_json(found)
    else:
        _say(f"{job} is not running" if job else "no job is running")


def _usage(client: Client, ids: Sequence[str] | None) -> list[dict[str, Any]]:
    from concurrent.futures import ThreadPoolExecutor

    def ask(job: Any) -> dict[str, Any]:
        try:
            return dict(client.call("top", job=job.id))
        except OarlockError as error:
            if len(jobs) == 1 and ids:
                raise
            return {"id": job.id, "name": job.name, "replicas": [], "problem": str(error)}

    listed = client.list(statuses=["running", "pending", "terminating"], limit=None)[::-1]
    jobs = [job for job in listed if any(one.status == "running" for one in job.replicas)]
    jobs = jobs if ids is None else [job for job in jobs if job.id in ids]
    with ThreadPoolExecutor(16) as pool:
        return [*pool.map(ask, jobs)]
