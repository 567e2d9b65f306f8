"""The requests and limits that a LimitRange or a quota demands, read from its refusals. Pure."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from oarlock import Manifest, Resources

_NAME = "(cpu|memory|ephemeral-storage)"
# For a container that has no amount, and must have one.
_REQUESTS = Resources({"cpu": "100m", "memory": "256Mi", "ephemeral-storage": "1Gi"}).milli
_LIMITS = Resources({"cpu": 1, "memory": "1Gi", "ephemeral-storage": "10Gi"}).milli
# For Oarlock's own small containers, which ask for 0 where they may.
_SMALL = Resources({"cpu": "100m", "memory": "64Mi", "ephemeral-storage": "64Mi"}).milli


@dataclass(frozen=True, kw_only=True)
class Rule:
    """For one resource. Amounts are in thousandths, and 0 is none.

    Attributes:
        needs_request: Every container must have a request.
        needs_limit: Every container must have a limit.
        own_limit: The default limit does not suit a container that has a request.
        has_ratio: No amount may be 0, and a limit may not be far above its request.
    """

    needs_request: bool = False
    needs_limit: bool = False
    own_limit: bool = False
    has_ratio: bool = False
    minimum: int = 0
    maximum: int = 0
    pod_minimum: int = 0


def remedies(refusal: str) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """For each complaint: its resource, and changes to that one's `Rule`, the mildest first."""
    limits: list[dict[str, Any]] = [{"own_limit": True}, {"needs_limit": True}]

    def found(pattern: str, text: str = refusal) -> list[Any]:
        return [*dict.fromkeys(re.findall(pattern, text))]

    for name in found(rf"must be less than or equal to {_NAME} limit"):
        yield name, limits[:1]
    unstated = refusal.partition("must specify ")[2] if "failed quota" in refusal else ""
    for kind, name in found(rf"(?:^|; |,)(limits\.|requests\.|){_NAME}(?= for|,|$)", unstated):
        yield name, [{"needs_limit" if kind == "limits." else "needs_request": True}]
    for name in found(rf"{_NAME} max limit to request ratio per "):
        yield name, [{"has_ratio": True}, *limits]
    bounds = rf"(minimum|maximum) {_NAME} usage per (Container|Pod) is (\d+(?:\.\d+)?\w*)"
    for bound, name, scope, text in found(bounds):
        amount = _milli(name, text)
        if scope == "Container":
            yield name, [{bound: amount}, *(limits if bound == "maximum" else ())]
        elif bound == "minimum":
            yield name, [{"pod_minimum": amount}, *limits]
        else:  # the sidecar may need its share
            yield name, [{"maximum": max(amount // 2, amount - _SMALL[name])}, *limits]


def tightened(rule: Rule | None, change: Mapping[str, Any]) -> Rule:
    """Several LimitRanges may have bounds, and the strictest counts."""
    rule = rule or Rule()
    strictest = {
        key: (min if key == "maximum" else max)(value, getattr(rule, key) or value)
        for key, value in change.items()
    }
    return replace(rule, **strictest)


def within(spec: Manifest, rules: Mapping[str, Rule]) -> Manifest:
    """A copy that keeps to the rules as far as it can. No amount that it has is lowered."""
    made, main = dict(spec), spec["containers"][0]
    for key in spec.keys() & {"containers", "initContainers"}:
        made[key] = [_within(one, rules, is_main=one is main) for one in spec[key]]
    return made


def _within(container: Manifest, rules: Mapping[str, Rule], *, is_main: bool) -> Manifest:
    resources = dict(container.get("resources", {}))
    for name, rule in rules.items():
        texts = [resources.get(key, {}).get(name) for key in ("requests", "limits")]
        request, limit = (None if text is None else _milli(name, text) for text in texts)
        amounts = _amounts(name, rule, request, limit, is_main=is_main)
        for key, old, new in zip(("requests", "limits"), (request, limit), amounts, strict=True):
            if new is not None and new != old:
                text = str(Resources.from_milli({name: new}).quantities()[name])
                resources[key] = {**resources.get(key, {}), name: text}
    return {**container, "resources": resources} if resources else container


def _amounts(
    name: str, rule: Rule, request: int | None, limit: int | None, *, is_main: bool
) -> tuple[int | None, int | None]:
    minimum = max(rule.minimum, rule.pod_minimum if is_main else 0)

    def bounded(amount: int) -> int:
        return max(minimum, min(amount, rule.maximum or amount))

    if request == limit == 0:
        if not (minimum or rule.has_ratio):
            return 0, 0
        limit = bounded(_SMALL[name])
        return (limit if rule.has_ratio else minimum), limit
    if request is None and limit is None:
        if rule.needs_limit:
            limit = bounded(_LIMITS[name])
            return (limit if rule.has_ratio else bounded(_REQUESTS[name])), limit
        if rule.needs_request:
            return bounded(_REQUESTS[name]), None
        return (minimum if is_main and rule.pod_minimum else None), None
    request, limit = (None if n is None else max(n, minimum) for n in (request, limit))
    return request, (request if limit is None and (rule.own_limit or rule.needs_limit) else limit)


def _milli(name: str, quantity: object) -> int:
    return Resources({name: quantity}).milli[name]
