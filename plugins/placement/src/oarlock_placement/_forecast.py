"""Would these jobs fit, one after another? It holds nothing, and is noted in the history."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from oarlock import GuardedPolicy, UnavailableError
from oarlock_placement._advisor import Advisor
from oarlock_placement._cache import CandidateCache
from oarlock_placement._candidates import Candidates
from oarlock_placement._engine import occupy, place
from oarlock_placement._explanation import Explanation
from oarlock_placement._history import placements
from oarlock_placement._ledger import Ledger
from oarlock_placement._line import NEVER, STORED_NODES, names_of
from oarlock_placement._options import PlacementOptions
from oarlock_placement._request import Request

_NODES_IN_REASONS = 20


def forecast(
    cache: CandidateCache,
    candidates: Candidates,
    requests: Sequence[Request],
    options: PlacementOptions,
    policies: Sequence[GuardedPolicy],
) -> Iterator[dict[str, Any]]:
    """`candidates` is used up."""
    with Advisor(policies, requests, options.weights.policies) as advisor:
        for request in requests:
            result = {"name": request.name, "fits": False, "strategy": request.strategy}
            try:
                advice = advisor.advise(candidates, request)
            except UnavailableError as error:
                yield result | {"placements": [], "reasons": [str(error)], "roles": []}
                continue
            placement = place(candidates, request, options, advice)
            explanation = Explanation(candidates, request, advice)
            roles, reasons, nodes = explanation.roles(placement, None), [], {}
            if placement:
                nodes = names_of(candidates, placement)
                occupy(candidates, request, placement)
            else:
                never = place(cache.view("bare"), request, options) is None
                reasons = [*explanation.shortfall(), *[NEVER] * never, *_by_node(roles)]
            found = placements(request, nodes)
            yield result | {
                "fits": bool(found),
                "placements": found,
                "reasons": reasons,
                "roles": roles,
            }


def _by_node(roles: Sequence[dict[str, Any]]) -> Iterator[str]:
    limited = [role for role in roles if role["room"] is not None]
    for role in [role for role in limited if role["room"] < role["replicas"]] or limited:
        for node in role["nodes"][:_NODES_IN_REASONS]:
            why = "; ".join(node["reasons"])
            yield f"{node['node']} has capacity for {node['room']} of {role['role']}: {why}"


def record(
    ledger: Ledger, runtime: str, request: Request, result: dict[str, Any], now: float
) -> str:
    nodes: dict[str, list[str]] = {}
    for placed in result["placements"]:
        nodes.setdefault(placed["role"], []).append(placed["node"])
    verdicts = [role | {"nodes": role["nodes"][:STORED_NODES]} for role in result["roles"]]
    return ledger.add(
        line="",
        runtime=runtime,
        job="",
        attempt=0,
        open=False,
        forecast=True,
        state="success" if result["fits"] else "failed",
        reason=next(iter(result["reasons"]), ""),
        priority=request.priority,
        request=request.dumps(),
        nodes=json.dumps(nodes),
        verdicts=json.dumps(verdicts),
        **dict.fromkeys(("submitted_at", "created_at", "asked_at", "decided_at"), now),
    )
