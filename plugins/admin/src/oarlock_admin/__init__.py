"""Usage reports and backups."""

from typing import TYPE_CHECKING

from oarlock import Verb, hookimpl
from oarlock_admin._usage import UsageVerb

if TYPE_CHECKING:
    import click

__all__: list[str] = []

OARLOCK_API = 1


@hookimpl
def oarlock_verbs() -> list[type[Verb]]:
    return [UsageVerb]


@hookimpl
def oarlock_commands() -> "list[click.Command]":
    from oarlock_admin._commands import backup, usage

    return [usage, backup]
