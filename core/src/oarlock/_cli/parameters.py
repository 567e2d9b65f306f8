"""Arguments and options that several commands share."""

import contextlib
import logging
import os
from collections.abc import Sequence

import click

from oarlock._client.client import Client
from oarlock._host.home import Home
from oarlock._model.duration import parse_duration
from oarlock._model.errors import InputError, OarlockError
from oarlock._model.job import JobStatus

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def complete_job(_context: click.Context, _parameter: object, start: str) -> list[str]:
    from oarlock._host.store.store import Store

    if os.environ.get("OARLOCK_SERVER"):
        os.environ["OARLOCK_RETRY_SECONDS"] = "0"  # a shell must not hang on its Tab key
        with contextlib.suppress(OarlockError), Client(warn=lambda _: None) as client:
            words = [word for job in client.list(limit=200) for word in (job.id, job.name)]
            return [word for word in dict.fromkeys(words) if word.startswith(start)]
        return []
    path = Home().database
    if not path.exists():
        return []
    with contextlib.suppress(OarlockError), contextlib.closing(Store(path)) as store:
        words = [word for job in store.page(limit=200) for word in (job.id, job.spec.name)]
        return [word for word in dict.fromkeys(words) if word.startswith(start)]
    return []


job_argument = click.argument("job", shell_complete=complete_job)
optional_job_argument = click.argument("job", required=False, shell_complete=complete_job)
jobs_argument = click.argument(
    "jobs", metavar="JOB...", nargs=-1, required=True, shell_complete=complete_job
)


def pairs(_context: object, _parameter: object, values: Sequence[str]) -> dict[str, str]:
    """A callback for a repeated KEY=VALUE option."""
    for value in values:
        if not value.partition("=")[0] or "=" not in value:
            raise click.BadParameter(f"{value!r} is not KEY=VALUE")
    return {key: value for key, _, value in (pair.partition("=") for pair in values)}


def _wanted_labels(
    _context: object, _parameter: object, values: Sequence[str]
) -> dict[str, str | None]:
    parts = [value.partition("=") for value in values]
    for key, equals, value in parts:
        if not key:
            raise click.BadParameter(f"{equals + value!r} is not KEY or KEY=VALUE")
    exact = {key: value for key, equals, value in parts if equals}
    return {key: exact.get(key) for key, _, _ in parts}


def duration(_context: object, parameter: click.Parameter, value: str | None) -> float | None:
    """A callback for an option that is a length of time."""
    try:
        return None if value is None else parse_duration(value)
    except InputError as error:
        raise InputError(error.message, field=parameter.opts[0]) from None


status_option = click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice([status.value for status in JobStatus], case_sensitive=False),
    metavar="STATUS",
    help="Only jobs with this status.",
)
label_option = click.option(
    "-l",
    "--label",
    "labels",
    multiple=True,
    metavar="KEY[=VALUE]",
    callback=_wanted_labels,
    help="Only jobs with this label.",
)


def config_option() -> click.Option:
    """Accepted before or after the command's name."""

    def remember(context: click.Context, _parameter: object, path: str | None) -> None:
        client = context.find_object(Client)
        if path and client:
            client._connection.config = path

    return click.Option(
        ["--config"],
        metavar="FILE",
        type=click.Path(),
        expose_value=False,
        is_eager=True,
        callback=remember,
        help="The TOML configuration (default: $OARLOCK_CONFIG, else the home's).",
    )


def verbose_option() -> click.Option:
    """Accepted before or after the command's name. A plugin's loggers begin with `oarlock` too."""

    def show_log(_context: object, _parameter: object, wanted: bool) -> None:
        if wanted:
            handler = logging.StreamHandler()
            handler.addFilter(lambda r: r.name.startswith("oarlock") or r.levelno >= logging.INFO)
            form = "%(asctime)s %(levelname)s %(name)s: %(message)s"
            logging.basicConfig(format=form, handlers=[handler], level=logging.DEBUG)

    return click.Option(
        ["-v", "--verbose"],
        is_flag=True,
        expose_value=False,
        is_eager=True,
        callback=show_log,
        help="Log what this command does, on standard error.",
    )


def examples(*lines: str) -> str:
    """The end of a command's help."""
    return "\b\nExamples:\n" + "\n".join(f"  oarlock {line}" for line in lines)
