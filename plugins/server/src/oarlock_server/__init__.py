"""Oarlock's HTTP API, web page and remote client."""

from oarlock import Policy, hookimpl

OARLOCK_API = 1


@hookimpl
def oarlock_policies() -> list[type[Policy]]:
    return []
