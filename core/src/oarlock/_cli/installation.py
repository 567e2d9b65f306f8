"""`plugins`, `schema`, `doctor` and `completion`."""

import sys
from typing import Literal

import click

from oarlock._cli import output
from oarlock._cli.parameters import examples, json_option
from oarlock._client.client import Client


@click.command(epilog=examples("plugins", "plugins --json"))
@json_option
@click.pass_obj
def plugins(client: Client, as_json: bool) -> None:
    """Show the installed plugins, and why any did not load."""
    found = client.plugins()
    if as_json:
        output.print_json(found)
        return
    rows = [
        (
            p.name,
            f"{p.distribution} {p.version}",
            "disabled" if p.error else "ok",
            p.error or ", ".join(p.provides),
        )
        for p in found
    ]
    output.print_table(("NAME", "DISTRIBUTION", "STATE", "DETAIL"), rows)


@click.command(epilog=examples("schema job > job.schema.json", "schema config"))
@click.argument("of", metavar="job|config", type=click.Choice(["job", "config"]))
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
@click.pass_obj
def schema(client: Client, of: Literal["job", "config"]) -> None:
    """Print a JSON Schema for editors, installed plugins included."""
    output.print_json(client.schema(of))


@click.command(epilog=examples("doctor"))
@json_option
@click.pass_obj
def doctor(client: Client, as_json: bool) -> None:
    """Check the installation, the home and each runtime."""
    checks = client.doctor()
    if as_json:
        output.print_json(checks)
    else:
        rows = [(check.name, "ok" if check.ok else "problem", check.detail) for check in checks]
        output.print_table(("CHECK", "RESULT", "DETAIL"), rows)
    sys.exit(0 if all(check.ok for check in checks) else 1)


@click.command(epilog=examples("completion bash >> ~/.bashrc", "completion fish | source"))
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and jobs."""
    from click.shell_completion import shell_complete

    shell_complete(
        context.find_root().command, {}, "oarlock", "_OARLOCK_COMPLETE", f"{shell}_source"
    )
