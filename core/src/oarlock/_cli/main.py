"""Puts the commands together, and turns errors into messages and exit statuses."""

import atexit
import contextlib
import importlib
import io
import logging
import os
import sys
from collections.abc import Mapping

import click

from oarlock._cli import output
from oarlock._cli.parameters import config_option, examples, verbose_option
from oarlock._client.client import Client
from oarlock._model.errors import InputError, OarlockError
from oarlock._plugins.names import how_to_install

# By their module, which is imported only for them. In the order of the help.
_COMMANDS = {
    "submitting": "run submit validate",
    "listing": "list",
    "reading": "status events logs wait",
    "changing": "stop delete update scale suspend resume",
    "queues": "queue",
    "nodes": "nodes",
    "installation": "plugins schema doctor completion",
    "scaffold": "plugin",
}
_MODULES = {name: module for module, names in _COMMANDS.items() for name in names.split()}


def _with_shared_options(command: click.Command) -> click.Command:
    taken = {flag for parameter in command.params for flag in parameter.opts}
    command.params += [o for o in (config_option(), verbose_option()) if taken.isdisjoint(o.opts)]
    for child in command.commands.values() if isinstance(command, click.Group) else ():
        _with_shared_options(child)
    return command


def _built_in(name: str) -> click.Command | None:
    if name not in _MODULES:
        return None
    found = vars(importlib.import_module(f"oarlock._cli.{_MODULES[name]}")).values()
    return next(one for one in found if isinstance(one, click.Command) and one.name == name)


class _Root(click.Group):
    """Loads plugins only for a command that is not built in, or for the list of commands."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*_MODULES, *sorted(self._added(ctx))]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = (
            _built_in(cmd_name) or self._added(ctx).get(cmd_name) or self._meant(ctx, cmd_name)
        )
        return command and _with_shared_options(command)

    def _added(self, ctx: click.Context) -> Mapping[str, click.Command]:
        if "oarlock.commands" not in ctx.meta:
            registry = ctx.ensure_object(Client)._connection.load_plugins()
            ctx.meta["oarlock.commands"] = registry.commands
        return dict(ctx.meta["oarlock.commands"])

    def _meant(self, ctx: click.Context, name: str) -> click.Command | None:
        """For another tool's word, a misspelling, or the command of a plugin that is absent."""
        from difflib import get_close_matches

        from oarlock._cli import spellings

        if name in spellings.COMMANDS or ctx.resilient_parsing or name.startswith("-"):
            return _built_in(spellings.COMMANDS.get(name, ""))
        hint = spellings.COMMAND_HINTS.get(name)
        if install := how_to_install("command", name):
            hint = f"its plugin is not installed, or is disabled; {install}"
        if not hint and (close := get_close_matches(name, self.list_commands(ctx), n=1)):
            ctx.fail(f"No such command {name!r}. Did you mean {close[0]!r}?")
        if hint:
            ctx.fail(f"No such command {name!r}: {hint}.")
        return None


@click.group(
    cls=_Root,
    params=[config_option(), verbose_option()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples("run --processes 4 train.py", "submit job.toml", "logs -f"),
)
@click.version_option(package_name="oarlock", prog_name="oarlock")
def cli() -> None:
    """Run distributed training jobs, with queues, gangs and restarts.

    State lives in $OARLOCK_HOME. Exit status: 0 done, 1 the job or operation failed, 2 bad
    input, 124 `wait` timed out, 130 interrupted. With $OARLOCK_SERVER and $OARLOCK_TOKEN set,
    commands act on that server.
    """


def _run(client: Client) -> int:
    try:
        status = cli.main(prog_name="oarlock", obj=client, standalone_mode=False)
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except click.ClickException as error:
        if isinstance(error, click.NoSuchOption) and error.ctx:
            from oarlock._cli import spellings

            key = (error.ctx.command.name or "", error.option_name)
            if hint := spellings.OTHER_FLAG_HINTS.get(key):
                error = click.UsageError(f"no such option {error.option_name}: {hint}", error.ctx)
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 130
    except (OarlockError, OSError) as error:
        logging.getLogger(__name__).debug("the command failed", exc_info=True)
        with contextlib.suppress(OSError):
            output.say(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    return status if isinstance(status, int) else 0


def main() -> None:
    # Results are UTF-8 in any locale: they include job files and logs.
    for stream, encoding in ((sys.stdout, "utf-8"), (sys.stderr, None)):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        client = Client(warn=output.warn)
    except InputError as error:
        output.say(f"error: {error}")
        sys.exit(2)
    client._connection.may_fork = True
    status = _run(client)
    client.close()
    atexit._run_exitfuncs()  # libraries remove their temporary files there
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            status = status or 1
    os._exit(status)  # tearing the interpreter down would add a tenth to every command
