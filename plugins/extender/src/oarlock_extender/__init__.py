"""Volcano's extender protocol, at both ends, and policies for Oarlock."""

from typing import TYPE_CHECKING

from oarlock import Policy, hookimpl
from oarlock_extender._client import Extender
from oarlock_extender._gpu_cap import GpuCap
from oarlock_extender._gpu_nodes import GpuBinpack, ProtectGpuNodes

if TYPE_CHECKING:
    import click

__all__: list[str] = []

OARLOCK_API = 1


@hookimpl
def oarlock_policies() -> list[type[Policy]]:
    return [GpuBinpack, ProtectGpuNodes, GpuCap, Extender]


@hookimpl
def oarlock_commands() -> "list[click.Command]":
    from oarlock_extender._cli import extender

    return [extender]
