"""Sweeps, their results, copying outputs, reruns, and Python functions as jobs."""

from typing import TYPE_CHECKING

from oarlock import Sweeper, Verb, hookimpl
from oarlock_experiments._metrics import Metrics
from oarlock_experiments._sweeper import GridSweeper

if TYPE_CHECKING:
    import click

__all__: list[str] = []

OARLOCK_API = 1


@hookimpl
def oarlock_sweepers() -> list[type[Sweeper]]:
    return [GridSweeper]


@hookimpl
def oarlock_verbs() -> list[type[Verb]]:
    return [Metrics]


@hookimpl
def oarlock_commands() -> "list[click.Command]":
    from oarlock_experiments._commands import cp, rerun, results

    return [results, cp, rerun]
