"""`serve` and `token`. Every command imports this, so the work is imported on use."""

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import oarlock

if TYPE_CHECKING:
    from oarlock_server._client import RemoteTokens
    from oarlock_server._tokens import Token, Tokens

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command(
    epilog="\b\nExamples:\n  oarlock serve --port 8470\n  oarlock serve --config host.toml"
)
@click.option("--host", metavar="ADDRESS", help="Where to listen (default: 127.0.0.1).")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port (default: 8470); 0 picks a free one.",
)
@click.pass_obj
def serve(client: "oarlock.Client", host: str | None, port: int | None) -> None:
    """Host this home for a team, with an API and a web page.

    $OARLOCK_TOKEN, if set, is an administrator's token. Otherwise the first start makes one,
    and shows it once. Jobs keep running when the server stops.
    """
    from oarlock_server._serving import run_server

    run_server(client, host, port)


@click.group(epilog="\b\nExamples:\n  oarlock token create ana --queue research --grant local")
def token() -> None:
    """Create, list and revoke a server's tokens."""


def _tokens(client: "oarlock.Client") -> "Tokens | RemoteTokens":
    if isinstance(client, oarlock.RemoteClient):
        from oarlock_server._client import HttpClient

        assert isinstance(client, HttpClient)
        return client.tokens
    from oarlock_server._tokens import Tokens

    hosting = oarlock.Hosting(client)
    return Tokens(hosting.home, plugins=hosting.plugin_classes)


@token.command(
    epilog="\b\nExamples:\n  oarlock token create ana --queue research --grant secrets\n"
    "  oarlock token create bo --account bo --expires 30d\n"
    "  oarlock token create prometheus --role viewer"
)
@click.argument("user")
@click.option(
    "--role",
    type=click.Choice(["admin", "user", "viewer"]),
    default="user",
    help="A viewer reads, a user also runs jobs, and an admin may do everything.",
)
@click.option(
    "--queue",
    "queues",
    multiple=True,
    metavar="NAME",
    help="A queue that they may use, and read if it is private; * is all that are not private "
    "(a user's default: default).",
)
@click.option(
    "--grant",
    "grants",
    multiple=True,
    metavar="GRANT",
    help="local, pod-template, pod-patch, host-paths, secrets, service-accounts, runtime.TYPE, "
    "options.NAME, or a plugin's own.",
)
@click.option("--account", metavar="NAME", help="Allow local jobs, run as this Unix account.")
@click.option(
    "--expires", metavar="DURATION", help="How long it works, as in 30d (default: always)."
)
@click.pass_obj
def create(client: "oarlock.Client", /, **keys: Any) -> None:
    """Print a new token. It cannot be shown again."""
    if not isinstance(client, oarlock.RemoteClient):
        keys["check_account"] = oarlock.Hosting(client).check_account
    made, secret = _tokens(client).create(**keys)
    said = f"oarlock: token {made.id} created for {made.user} ({made.role})"
    print(said + (f", until {_expiry(made)}" if made.expires_at else ""), file=sys.stderr)
    print(secret)


@token.command("list", epilog="\b\nExamples:\n  oarlock token list --json")
@_json
@click.pass_obj
def list_tokens(client: "oarlock.Client", as_json: bool) -> None:
    """Show who has a token, and what it allows."""
    found = _tokens(client).all()
    if as_json:
        oarlock.print_json(found)
        return
    rows = [
        (
            *(t.id, t.user, t.role, t.account, _day(t.created_at), _expiry(t)),
            *(", ".join(t.queues), ", ".join(t.grants)),
        )
        for t in found
    ]
    heads = ("ID", "USER", "ROLE", "ACCOUNT", "CREATED", "EXPIRES", "QUEUES", "GRANTS")
    oarlock.print_table(heads, rows)


@token.command(epilog="\b\nExamples:\n  oarlock token revoke ana")
@click.argument("names", metavar="ID|USER...", nargs=-1, required=True)
@click.pass_obj
def revoke(client: "oarlock.Client", names: Sequence[str]) -> None:
    """Revoke a token, or all of a user's, at once. Their jobs go on."""
    for name in names:
        for gone in _tokens(client).revoke(name):
            print(f"oarlock: token {gone.id} of {gone.user} revoked", file=sys.stderr)


def _day(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(timestamp))


def _expiry(token: "Token") -> str:
    if token.expires_at is None:
        return "never"
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(token.expires_at))
    return f"{when} (expired)" if token.expired else when
