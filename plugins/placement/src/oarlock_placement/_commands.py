"""`place` and `history`."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import click

import oarlock
from oarlock import InputError
from oarlock_placement._options import Strategy

_SHOWN_NODES = 20
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command(
    epilog="\b\nExamples:\n  oarlock place job.toml --runtime prod\n"
    "  kubectl get nodes,pods -A -o json | oarlock place a.toml b.toml --nodes -"
)
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path())
@click.option(
    "--nodes", metavar="FILE", help="Saved `kubectl get nodes,pods -A -o json` (or yaml)."
)
@click.option("--runtime", help="The runtime whose nodes to use (default: the job's).")
@click.option(
    "--strategy",
    type=click.Choice(get_args(Strategy)),
    help="Use this strategy in place of each job's own.",
)
@click.option("--all", "every", is_flag=True, help=f"Show every node, not the best {_SHOWN_NODES}.")
@_json
@click.pass_obj
def place(
    client: "oarlock.Client",
    /,
    files: Sequence[str],
    nodes: str | None,
    runtime: str | None,
    strategy: str | None,
    every: bool,
    as_json: bool,
) -> None:
    """Forecast where jobs would go, each after those before it. Nothing is held.

    The exit status is 0 whether or not they fit.
    """
    from oarlock_placement._listing import read_listing

    if nodes == "-" and "-" in files:
        raise InputError("a job and --nodes cannot both be standard input; save one to a file")
    listing = None if nodes is None else read_listing(nodes)
    overrides = {"runtime": runtime} if runtime else {}
    try:
        results = client.forecast(files, listing=listing, strategy=strategy, **overrides)
    except InputError as error:
        if nodes and error.field.startswith("listing"):
            error.source, error.field = nodes, error.field.removeprefix("listing").lstrip(".")
        raise
    if as_json:
        oarlock.print_json(results)
        return
    for number, result in enumerate(results):
        verdict = "fits" if result["fits"] else "does not fit"
        print(f"{chr(10) * bool(number)}{result['name']}: {verdict} ({result['strategy']})")
        in_table = tuple(
            f"{n['node']} has capacity" for r in result["roles"] for n in r["nodes"][:_SHOWN_NODES]
        )
        for reason in result["reasons"]:
            if not reason.startswith(in_table):
                print(f"  {reason}")
        _print_roles(result, None if every else _SHOWN_NODES, verdicts=False)


@click.command(epilog="\b\nExamples:\n  oarlock history --limit 10\n  oarlock history mnist")
@click.argument("decision", metavar="[ID]", required=False)
@click.option("--limit", default=50, show_default=True, help="How many to show.")
@click.option("--before", metavar="ID", help="The next page: those older than this one.")
@click.option("--all", "forecasts", is_flag=True, help="Include forecasts.")
@_json
@click.pass_obj
def history(
    client: "oarlock.Client",
    /,
    decision: str | None,
    limit: int,
    before: str | None,
    forecasts: bool,
    as_json: bool,
) -> None:
    """List placement decisions, newest first, or show one with each predicate's verdicts.

    ID is a decision's, or a job's id or name for its latest.
    """
    found = client.history(decision, before=before, limit=limit, with_forecasts=forecasts)
    if as_json:
        oarlock.print_json(found if decision is None else found[0])
    elif decision is None:
        oarlock.print_table(_HEADINGS, [_row(entry) for entry in found])
    else:
        headings = (heading.lower() for heading in _HEADINGS)
        oarlock.print_table((), [*zip(headings, _row(found[0]), strict=True)])
        _print_roles(found[0], None, verdicts=True)


_HEADINGS = ("ID", "TIME", "JOB", "RUNTIME", "STRATEGY", "REPLICAS", "STATUS", "RESULT")


def _row(entry: Mapping[str, Any]) -> tuple[object, ...]:
    nodes = entry["nodes"]
    where = ", ".join(nodes) if len(nodes) <= 4 else f"{len(nodes)} nodes"
    return (
        entry["id"],
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"])),
        entry["job"] or f"{entry['name']} (forecast)",
        *(entry[key] for key in ("runtime", "strategy", "replicas", "status")),
        entry["reason"] or where,
    )


def _print_roles(result: Mapping[str, Any], max_nodes: int | None, *, verdicts: bool) -> None:
    indexes = defaultdict(list)
    for placed in result["placements"]:
        indexes[placed["role"], placed["node"]].append(str(placed["index"]))
    for role in result["roles"]:
        free = "" if role["pinned"] else "; kube-scheduler will choose its nodes"
        print(f"\n{role['role']}: {role['replicas']} wanted, capacity for {_capacity(role)}{free}")
        shown = [
            node
            for n, node in enumerate(role["nodes"])
            if node["placed"] or n < (max_nodes or n + 1)
        ]
        names = [*dict.fromkeys(name for node in shown for name in node["predicates"])] * verdicts
        rows = [
            (
                node["node"],
                ",".join(indexes[role["role"], node["node"]]),
                _capacity(node),
                *(_verdict(node["predicates"].get(name)) for name in names),
                "; ".join(node["reasons"]),
            )
            for node in shown
        ]
        oarlock.print_table(
            ("NODE", "REPLICAS", "CAPACITY", *map(str.upper, names), "LIMITED BY"), rows
        )
        if hidden := role["candidates"] - len(shown):
            print(f"and {hidden} more")


def _capacity(of: Mapping[str, Any]) -> str:
    return "any number" if of["room"] is None else str(of["room"])


def _verdict(limit: int | None) -> str:
    return "ok" if limit is None else str(limit)
