"""Volcano's extender protocol, at both ends, and policies for Oarlock."""

from oarlock import Policy, hookimpl

OARLOCK_API = 1


@hookimpl
def oarlock_policies() -> list[type[Policy]]:
    return []
