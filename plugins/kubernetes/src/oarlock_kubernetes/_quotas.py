"""Tells a quota that is full for now from one that could never hold a gang. Pure."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from oarlock import Manifest, OarlockError, Resources
from oarlock_kubernetes._nodes import pod_request

_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)")


def quota_refusal(error: OarlockError) -> str | None:
    """What a job that waits for the quota says. None for any other error."""
    detail = str(error).partition("forbidden: ")[2]
    if "exceeded quota" in str(error):
        return f"the namespace's quota is full: {detail}"
    if "status unknown for quota" in str(error):
        return f"the namespace's quota has not been counted yet: {detail}"
    return None


def too_large(error: OarlockError, copies: int) -> str | None:
    """Why so many copies of the refused object would not fit even an unused quota."""
    if (found := _EXCEEDED.search(str(error))) is None:
        return None
    requested, hard = (dict(re.findall(r"([^,=]+)=([^,]+)", found[n])) for n in (2, 3))
    return _excess(found[1], {key: _milli(n) * copies for key, n in requested.items()}, hard)


def too_large_for(
    quotas: Iterable[Manifest], pods: Sequence[tuple[Manifest, int]], objects: Iterable[Manifest]
) -> str | None:
    """The same from the quotas themselves. `pods` has each role's spec and its number."""
    counts = Counter(f"{one['kind'].lower()}s" for one in objects)
    for quota in quotas:
        spec, needed = quota.get("spec", {}), Counter[str]()
        scopes = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes", ())]
        scopes += spec.get("scopeSelector", {}).get("matchExpressions", ())
        for plural, count in () if scopes else counts.items():
            needed.update(dict.fromkeys((plural, f"count/{plural}"), 1000 * count))
        for pod, count in pods:
            if all(_in_scope(pod, scope) for scope in scopes):
                needed.update({key: amount * count for key, amount in _usage(pod).items()})
        if why := _excess(quota["metadata"]["name"], needed, spec.get("hard", {})):
            return why
    return None


def as_one_pod(pods: Sequence[tuple[Manifest, int]]) -> Manifest:
    """A spec that asks for what the gang does, so that a dry run has the quota judge it whole."""
    first = pods[0][0]
    alike = [(spec, count) for spec, count in pods if _scopes(spec) == _scopes(first)]
    containers = [
        {
            key: container[key]
            for key in ("image", "resources", "securityContext")
            if key in container
        }
        for spec, count in alike
        for container in spec["containers"] * count
    ]
    named = [{**container, "name": f"c{n}"} for n, container in enumerate(containers)]
    return {**first, "initContainers": [], "containers": named}


def _scopes(spec: Manifest) -> tuple[bool, str | None]:
    return "activeDeadlineSeconds" in spec, spec.get("priorityClassName")


def _usage(spec: Manifest) -> dict[str, int]:
    def only_limits(container: Manifest) -> Manifest:
        return {
            **container,
            "resources": {"limits": container.get("resources", {}).get("limits", {})},
        }

    groups = {
        key: [*map(only_limits, spec.get(key, ()))] for key in ("containers", "initContainers")
    }
    usage = {"pods": 1000, "count/pods": 1000}
    for name, amount in pod_request(spec, "").milli.items():
        usage[name] = usage[f"requests.{name}"] = amount
    limits = pod_request(groups, "").milli
    # A quota on the limit of a device counts nothing.
    return usage | {f"limits.{name}": n for name, n in limits.items() if "/" not in name}


def _in_scope(spec: Manifest, scope: Manifest) -> bool:
    """A scope that is not known here is taken not to match, which refuses nothing."""
    (terminating, priority), name = _scopes(spec), scope["scopeName"]
    if name == "PriorityClass":
        listed = priority in scope.get("values", ())
        results = {"In": listed, "NotIn": not listed, "Exists": bool(priority)}
        return results.get(scope["operator"], not priority)
    asks = any(map(_usage(spec).get, ("cpu", "memory", "limits.cpu", "limits.memory")))
    # Its lack of resources is no proof of BestEffort, as the namespace may add defaults.
    known = {"Terminating": terminating, "NotTerminating": not terminating, "NotBestEffort": asks}
    return known.get(name, False)


def _excess(quota: str, needed: Mapping[str, int], hard: Mapping[str, str]) -> str | None:
    over = [key for key in sorted(hard) if needed.get(key, 0) > _milli(hard[key])]
    if not over:
        return None
    asked = ", ".join(f"{key}={_quantity(key, needed[key])}" for key in over)
    allowed = ", ".join(f"{key}={hard[key]}" for key in over)
    return f"it needs {asked}, and the quota {quota} allows {allowed} in all"


def _milli(quantity: str) -> int:
    return Resources(memory=quantity).milli["memory"]


def _quantity(key: str, milli: int) -> int | str:
    name = "memory" if re.search("memory|storage|hugepages", key) else "cpu"
    return Resources.from_milli({name: milli}).quantities()[name]
