"""Sweeps, their results, copying outputs, reruns, and Python functions as jobs."""

import importlib
from typing import TYPE_CHECKING

from oarlock import Sweeper, Verb, hookimpl
from oarlock_experiments._browsing import Files
from oarlock_experiments._metrics import Metrics
from oarlock_experiments._points import Points
from oarlock_experiments._sweeper import GridSweeper

if TYPE_CHECKING:
    import click

    from oarlock_experiments._functions.executor import Executor
    from oarlock_experiments._functions.future import JobFuture
    from oarlock_experiments._functions.outcomes import JobError

__all__ = ["Executor", "JobError", "JobFuture"]

OARLOCK_API = 1

# These load on first use, because every command that loads plugins imports this module.
_MODULES = {"Executor": "executor", "JobError": "outcomes", "JobFuture": "future"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}._functions.{_MODULES[name]}"), name)


@hookimpl
def oarlock_sweepers() -> list[type[Sweeper]]:
    return [GridSweeper]


@hookimpl
def oarlock_verbs() -> list[type[Verb]]:
    return [Metrics, Files, Points]


@hookimpl
def oarlock_commands() -> "list[click.Command]":
    from oarlock_experiments._commands import cp, rerun, results

    return [results, cp, rerun]
