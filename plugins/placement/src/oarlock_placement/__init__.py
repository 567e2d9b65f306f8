"""A placement engine for Oarlock, offered as the gang scheduler `placement`."""

from typing import TYPE_CHECKING

from oarlock import GangScheduler, hookimpl
from oarlock_placement._gang import PlacementGang

if TYPE_CHECKING:
    import click

__all__: list[str] = []

OARLOCK_API = 1


@hookimpl
def oarlock_gang_schedulers() -> list[type[GangScheduler]]:
    return [PlacementGang]


@hookimpl
def oarlock_commands() -> "list[click.Command]":
    from oarlock_placement._commands import history, place

    return [place, history]
