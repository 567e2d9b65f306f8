"""Oarlock's HTTP API, web page and remote client. The web stack loads only when it is used."""

import click

from oarlock import Remote, hookimpl
from oarlock_server._commands import serve, token
from oarlock_server._options import ServerOptions

__all__: list[str] = []

OARLOCK_API = 1


class Http(Remote):
    name = "server"
    options_model = ServerOptions

    @classmethod
    def client_class(cls) -> type:
        from oarlock_server._client import HttpClient

        return HttpClient


@hookimpl
def oarlock_remotes() -> list[type[Remote]]:
    return [Http]


@hookimpl
def oarlock_commands() -> list[click.Command]:
    return [serve, token]
