"""Puts the commands together, and turns errors into messages and exit statuses."""

import atexit
import contextlib
import io
import os
import sys
from collections.abc import Mapping

import click

from oarlock._cli import (
    changing,
    installation,
    nodes,
    output,
    queues,
    reading,
    scaffold,
    spellings,
    submitting,
)
from oarlock._cli.parameters import config_option, examples
from oarlock._client.client import Client
from oarlock._model.errors import InputError, OarlockError


def _with_config(command: click.Command) -> click.Command:
    if not any("--config" in parameter.opts for parameter in command.params):
        command.params.append(config_option())
    for child in command.commands.values() if isinstance(command, click.Group) else ():
        _with_config(child)
    return command


class _Root(click.Group):
    """Loads plugins only for a command that is not built in, or for the list of commands."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*self.commands, *sorted(self._added(ctx))]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = self.commands.get(cmd_name) or self._added(ctx).get(cmd_name)
        command = command or self.commands.get(spellings.COMMANDS.get(cmd_name, ""))
        if command is None and cmd_name in spellings.COMMAND_HINTS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}: {spellings.COMMAND_HINTS[cmd_name]}.")
        return command and _with_config(command)

    def _added(self, ctx: click.Context) -> Mapping[str, click.Command]:
        if "oarlock.commands" not in ctx.meta:
            from oarlock._plugins.loader import Loader

            disabled = ctx.ensure_object(Client)._connection.disabled_plugins()
            ctx.meta["oarlock.commands"] = Loader().discover(disabled).commands
        return dict(ctx.meta["oarlock.commands"])


@click.group(
    cls=_Root,
    params=[config_option()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        *(submitting.run, submitting.submit, submitting.validate),
        *(reading.list_jobs, reading.status, reading.events, reading.logs, reading.wait),
        *(changing.stop, changing.delete, changing.update, changing.scale),
        *(changing.suspend, changing.resume, queues.queue, nodes.nodes),
        *(installation.plugins, installation.schema, installation.doctor, installation.completion),
        scaffold.plugin,
    ],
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
            key = (error.ctx.command.name or "", error.option_name)
            if hint := spellings.OTHER_FLAG_HINTS.get(key):
                error = click.UsageError(f"no such option {error.option_name}: {hint}", error.ctx)
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 130
    except (OarlockError, OSError) as error:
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
