"""`nodes`."""

import click

from oarlock._cli import output
from oarlock._cli.parameters import examples, json_option
from oarlock._client.client import Client
from oarlock._model.errors import NotFoundError, quote, suggest
from oarlock._model.queue import NodeQuota, QuotaSummary


@click.command(epilog=examples("nodes", "nodes --runtime prod --json", "nodes gpu-7"))
@click.argument("name", required=False)
@click.option("--runtime", help="The runtime whose nodes to show (default: the default runtime).")
@click.option("--all", "every", is_flag=True, help="Include cordoned and unready nodes.")
@json_option
@click.pass_obj
def nodes(
    client: Client, name: str | None, runtime: str | None, every: bool, as_json: bool
) -> None:
    """Show each node's total, idle and pending resources, or one node in full."""
    quota = client.nodes(runtime)
    by_name = {node.name: node for node in (*quota.nodes, *quota.unusable)}
    shown = [*by_name.values()] if every else [*quota.nodes]
    if name is not None and name not in by_name:
        hint = suggest(name, by_name, "nodes") if len(by_name) <= 20 else "see `oarlock nodes`"
        raise NotFoundError(f"no node is named {quote(name)}; {hint}")
    if as_json:
        output.print_json(shown if name is None else by_name[name])
    elif name is None:
        _print_list(quota, shown)
    else:
        _print_node(by_name[name])


def _print_list(quota: QuotaSummary, shown: list[NodeQuota]) -> None:
    rows: list[tuple[object, ...]] = [
        (node.name, node.total, node.idle, node.pending, node.problem) for node in shown
    ]
    if len(rows) > 1:
        rows.append(("(all)", quota.total, quota.idle, "", ""))
    output.print_table(("NODE", "TOTAL", "IDLE", "PENDING", "PROBLEM"), rows)
    if held := [(node.name, n, job) for node in shown for job, n in node.held_for.items()]:
        print()
        output.print_table(("NODE", "HELD", "FOR THE RESTART OF"), held)


def _print_node(node: NodeQuota) -> None:
    rows = [(key, getattr(node, key)) for key in ("name", "total", "idle", "pending", "problem")]
    rows += [("held", f"{n} for the restart of {job}") for job, n in node.held_for.items()]
    rows += [("taint", taint) for taint in node.taints]
    rows += [("label", f"{key}={value}") for key, value in sorted(node.labels.items())]
    output.print_table((), rows)
