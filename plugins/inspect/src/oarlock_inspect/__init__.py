"""Looks inside running jobs, and says where a stalled one is."""

from typing import TYPE_CHECKING

from oarlock import Inspector, Verb, hookimpl
from oarlock_inspect._inspector import ProcessInspector
from oarlock_inspect._verbs import VERBS

if TYPE_CHECKING:
    import click

__all__: list[str] = []

OARLOCK_API = 1


@hookimpl
def oarlock_inspectors() -> list[type[Inspector]]:
    return [ProcessInspector]


@hookimpl
def oarlock_verbs() -> list[type[Verb]]:
    return [*VERBS]


@hookimpl
def oarlock_commands() -> "list[click.Command]":
    from oarlock_inspect._commands import attach, exec_command, stack, top

    return [exec_command, attach, stack, top]
