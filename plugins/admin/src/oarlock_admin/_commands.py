"""`usage` and `backup`. Every command that loads plugins imports this."""

import sys
import time

import click

from oarlock import Client, print_json


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  oarlock {line}" for line in lines)


def _say(message: str) -> None:
    print(f"oarlock: {message}", file=sys.stderr, flush=True)


def _warn(message: str) -> None:
    _say(f"warning: {message}")


@click.command(epilog=_examples("usage --since 7d", "usage --since 2026-03 --until 2026-04 --csv"))
@click.option(
    "--since",
    metavar="TIME",
    help="The start: a date, or how long ago. Default: 30 days before the end.",
)
@click.option(
    "--until",
    metavar="TIME",
    help="The end: a date, which means its start, or how long ago. Default: now.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.pass_obj
def usage(
    client: Client, since: str | None, until: str | None, as_json: bool, as_csv: bool
) -> None:
    """Show GPU-hours and CPU-hours by user and queue.

    It counts what jobs requested, times how long they ran, and deleted jobs too. A job that
    requests no CPU counts one for each process.
    """
    from oarlock_admin import _periods, _reports

    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv")
    start, end = _periods.period(since, until, time.time())
    report = client.call("usage", since=start, until=end)
    for warning in report["warnings"]:
        _warn(warning)
    if as_json:
        print_json(report["totals"])
    elif as_csv:
        _reports.print_csv(report["totals"])
    else:
        nothing = "" if report["totals"] else "no job ran "
        _say(f"{nothing}from {_periods.shown(start)} until {_periods.shown(end)}")
        _reports.print_text(report["totals"])


@click.command(epilog=_examples("backup /backups/oarlock.tar", "backup --no-outputs small.tar.gz"))
@click.argument("file", type=click.Path(readable=False))
@click.option(
    "--no-outputs", is_flag=True, help="Leave out the outputs that no unfinished job needs."
)
@click.pass_obj
def backup(client: Client, file: str, no_outputs: bool) -> None:
    """Write a consistent copy of the home as a tar file, while jobs run.

    A FILE that ends in .gz or .tgz is compressed. To restore it, unpack it into an empty folder,
    and set OARLOCK_HOME to that. Jobs that were running are suspended there.
    """
    from oarlock import Administration
    from oarlock_admin._backup import write_backup

    home = Administration(client, warn=_warn)
    size = write_backup(home, file, outputs=not no_outputs, warn=_warn)
    _say(f"wrote {file} ({size / (1 << 20):,.1f} MiB), a copy of {home.home}")
