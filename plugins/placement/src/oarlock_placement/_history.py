"""Stored decisions, as `oarlock history` shows them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock import InputError, NotFoundError
from oarlock_placement._ledger import Ledger, Task
from oarlock_placement._request import Request

_MAX_PAGE = 1000


def placements(request: Request, nodes: Mapping[str, Sequence[str]]) -> list[dict[str, Any]]:
    return [
        {"role": shape.role, "index": index, "node": node}
        for shape in request.shapes
        for index, node in enumerate(nodes.get(shape.role, ()))
    ]


def page(
    ledger: Ledger, before: str | None, limit: int, *, forecasts: bool
) -> list[dict[str, Any]]:
    if not 1 <= limit <= _MAX_PAGE:
        raise InputError(f"must be from 1 to {_MAX_PAGE}", field="limit")
    start = None if before is None else _find(ledger, before)
    return [_summary(task) for task in ledger.page(start, limit, forecasts=forecasts)]


def detail(ledger: Ledger, decision: str) -> dict[str, Any]:
    task = _find(ledger, decision)
    return _summary(task) | {
        "placements": placements(Request.loads(task.request), json.loads(task.nodes)),
        "roles": ledger.verdicts(task.id),
    }


def _find(ledger: Ledger, name: str) -> Task:
    found = ledger.find(name.encode(errors="replace").decode())
    if not found:
        raise NotFoundError(
            f"no decision or placed job is named {name[:80]!r}; see `oarlock history`"
        )
    return found


def _summary(task: Task) -> dict[str, Any]:
    request = Request.loads(task.request)
    return {
        "id": task.id,
        "time": task.created_at,
        "decided_at": task.decided_at,
        "status": task.state,
        "reason": task.reason,
        "forecast": bool(task.forecast),
        "runtime": task.runtime,
        "job": None if task.forecast else task.job,
        "name": request.name,
        "attempt": task.attempt,
        "user": request.user,
        "priority": request.priority,
        "strategy": request.strategy,
        "replicas": request.replicas,
        "nodes": sorted({node for nodes in json.loads(task.nodes).values() for node in nodes}),
    }
