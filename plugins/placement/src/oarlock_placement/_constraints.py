"""A pod's selectors, node affinity and tolerations, judged as kube-scheduler judges them."""

import re
from collections.abc import Mapping
from typing import Any

from oarlock import Manifest
from oarlock_placement._objects import Node, Taint

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
PREDICATES = ("ready", "selector", "affinity", "taints")


def constraints_of(spec: Manifest) -> Manifest:
    """The parts of a pod's spec that say which nodes it may use, or would like to."""
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    found = {
        "node": spec.get("nodeName"),
        "selector": spec.get("nodeSelector"),
        "required": affinity.get(_REQUIRED),
        "preferred": affinity.get(_PREFERRED),
        "tolerations": spec.get("tolerations"),
    }
    return {key: value for key, value in found.items() if value}


def depends_on_pods(spec: Manifest) -> bool:
    """Whether it has rules about other pods or claimed devices, which only kube-scheduler knows."""
    affinity = spec.get("affinity") or {}
    spreads = spec.get("topologySpreadConstraints") or ()
    return (
        any((affinity.get(key) or {}).get(_REQUIRED) for key in ("podAffinity", "podAntiAffinity"))
        or any(spread.get("whenUnsatisfiable") != "ScheduleAnyway" for spread in spreads)
        or bool(spec.get("resourceClaims"))
    )


def has_claims(spec: Manifest) -> bool:
    volumes = spec.get("volumes") or ()
    return any("persistentVolumeClaim" in volume or "ephemeral" in volume for volume in volumes)


def refusals(constraints: Manifest, node: Node) -> dict[str, str]:
    """By predicate: why the node will not do, whatever runs on it."""
    found = {"ready": node.problem} if node.problem else {}
    wanted = constraints.get("selector", {}).items()
    if missing := [f"{key}={value}" for key, value in wanted if node.labels.get(key) != value]:
        found["selector"] = f"lacks the label {' and '.join(sorted(missing))}"
    if constraints.get("node", node.name) != node.name:
        found["selector"] = f"is not {constraints['node']}"
    if "required" in constraints:
        terms = constraints["required"].get("nodeSelectorTerms") or ()
        if not any(_matches(term, node) for term in terms):
            found["affinity"] = "does not match the required node affinity"
    for taint in node.taints:
        if taint.effect != "PreferNoSchedule" and not _tolerates(constraints, taint):
            found["taints"] = f"has the untolerated taint {taint}"
    return found


def preference(constraints: Manifest, node: Node) -> float:
    requests = constraints.get("preferred", ())
    return float(
        sum(request["weight"] for request in requests if _matches(request["preference"], node))
    )


def soft_taints(constraints: Manifest, node: Node) -> int:
    soft = (taint for taint in node.taints if taint.effect == "PreferNoSchedule")
    return sum(not _tolerates(constraints, taint) for taint in soft)


def _tolerates(constraints: Manifest, taint: Taint) -> bool:
    return any(
        (toleration.get("effect") or taint.effect) == taint.effect
        and (toleration.get("key") or taint.key) == taint.key
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.value)
        for toleration in constraints.get("tolerations", ())
    )


def _matches(term: Manifest, node: Node) -> bool:
    """An empty term matches nothing."""
    results = [_holds(rule, node.labels) for rule in term.get("matchExpressions") or ()]
    results += [_holds(r, {"metadata.name": node.name}) for r in term.get("matchFields") or ()]
    return bool(results) and all(results)


def _holds(rule: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
    value, values = labels.get(rule["key"]), rule.get("values") or ()
    operator: str = rule["operator"]
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    if operator not in ("Gt", "Lt"):
        raise ValueError(f"unknown operator {operator!r}")
    numbers = [int(text) for text in (value or "", *values) if re.fullmatch(r"-?\d{1,19}", text)]
    if value is None or len(values) != 1 or len(numbers) != 2:
        return False
    return numbers[0] > numbers[1] if operator == "Gt" else numbers[0] < numbers[1]
