"""`queue` and its subcommands."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from oarlock._cli import output
from oarlock._cli.parameters import examples, json_option, pairs
from oarlock._client.client import Client
from oarlock._model.queue import QueueInfo, ceilings, share


def _amounts(context: object, parameter: object, values: Sequence[str]) -> dict[str, str | None]:
    given = [pair.strip() for value in values for pair in value.split(",")]
    amounts = pairs(context, parameter, given)
    if len(amounts) < len(given):
        raise click.BadParameter("a resource is given twice; keep one")
    return {name: amount or None for name, amount in amounts.items()}


_name = click.argument("name")
_runtime = click.option("--runtime", help="The queue's runtime (default: the default one).")


def _settings(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--private/--no-private",
            default=None,
            help="Whether a server shows its jobs' details only to tokens that name it.",
        ),
        click.option(
            "--max-priority",
            metavar="PRIORITY",
            help="The highest priority that a server's users may ask for; `none` removes it.",
        ),
        click.option(
            "--max-per-user",
            multiple=True,
            metavar="RESOURCE=AMOUNT",
            callback=_amounts,
            help="Like --max, but for the jobs of each user.",
        ),
        click.option(
            "--preemption/--no-preemption",
            default=None,
            help="Whether its jobs may evict other jobs.",
        ),
        click.option("--weight", metavar="N", help="Its fair share, relative to other queues."),
        click.option(
            "--min",
            multiple=True,
            metavar="RESOURCE=AMOUNT",
            callback=_amounts,
            help="What the queue is guaranteed; others may borrow it while it is idle.",
        ),
        click.option(
            "--max",
            multiple=True,
            metavar="RESOURCE=AMOUNT",
            callback=_amounts,
            help="The most that its jobs may hold together; jobs=N limits how many run at once.",
        ),
    ):
        function = option(function)
    return function


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in settings.items() if value not in (None, {})}
    if given.get("max_priority", "0").strip().lower() in ("", "none"):
        given["max_priority"] = None
    return given


def _rules(queue: QueueInfo) -> str:
    rules = ["private"] * queue.private + [f"each user: {share(queue)}"] * bool(share(queue))
    rules += [f"priority up to {queue.max_priority}"] * (queue.max_priority is not None)
    return "; ".join(rules)


@click.group(epilog=examples("queue list", "queue create research --max gpu=4 --min gpu=2"))
def queue() -> None:
    """Show and manage queues."""


@queue.command("list", epilog=examples("queue list --json"))
@json_option
@click.pass_obj
def list_queues(client: Client, as_json: bool) -> None:
    """Show each queue's use against its min and max."""
    queues = client.queues.list()
    if as_json:
        output.print_json(queues)
        return
    heads = ["NAME", "RUNTIME", "STATE", "RUNNING", "WAITING", "USED", "MIN", "MAX"]
    heads += ["RULES"] * any(map(_rules, queues))
    rows = [
        (q.name, q.runtime, q.state, q.running, q.waiting, q.used, q.min, ceilings(q), _rules(q))
        for q in queues
    ]
    output.print_table(heads, [row[: len(heads)] for row in rows])


@queue.command(
    epilog=examples(
        "queue create research --max gpu=4,memory=64Gi --min gpu=2 --preemption",
        "queue create clinic --private --max-per-user gpu=2,jobs=4 --max-priority 10",
    )
)
@_name
@_runtime
@_settings
@click.pass_obj
def create(client: Client, /, name: str, **settings: Any) -> None:
    """Create a queue."""
    created = client.queues.create(name, **_given(settings))
    output.say(f"queue {name} created on runtime {created.runtime}")


@queue.command(
    epilog=examples("queue update research --max gpu=8", "queue update research --min gpu=")
)
@_name
@_runtime
@_settings
@click.pass_obj
def update(client: Client, /, name: str, runtime: str | None, **settings: Any) -> None:
    """Change a queue. RESOURCE= removes that limit."""
    if not _given(settings):
        raise click.UsageError("give a setting to change, such as --max, --min or --private")
    client.queues.update(name, runtime=runtime, **_given(settings))
    output.say(f"queue {name} updated")


@queue.command("open", epilog=examples("queue open research"))
@_name
@_runtime
@click.pass_obj
def open_queue(client: Client, name: str, runtime: str | None) -> None:
    """Let a queue take jobs again."""
    output.say(f"queue {name} is {client.queues.open(name, runtime=runtime).state}")


@queue.command(epilog=examples("queue close research"))
@_name
@_runtime
@click.pass_obj
def close(client: Client, name: str, runtime: str | None) -> None:
    """Refuse new jobs, and let the queue's own drain."""
    output.say(f"queue {name} is {client.queues.close(name, runtime=runtime).state}")


@queue.command(epilog=examples("queue delete research"))
@_name
@click.pass_obj
def delete(client: Client, name: str) -> None:
    """Delete a queue that has no live job."""
    client.queues.delete(name)
    output.say(f"queue {name} deleted")
