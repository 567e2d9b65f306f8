"""Nodes' total and idle resources, counted as the scheduler counts them. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

from oarlock import InputError, Manifest, NodeQuota, QuotaSummary, Resources


def read_resources(table: Mapping[str, object] | None, gpu_resource: str) -> Resources:
    """Read Kubernetes' quantities as `Resources`, without those that no job requests (`pods`)."""
    milli: dict[str, int] = {}
    for name, amount in (table or {}).items():
        if _requestable(name):
            [value] = Resources({name: amount}).milli.values()
            milli["gpu" if name == gpu_resource else name] = value
    return Resources.from_milli(milli)


@lru_cache(maxsize=256)
def _requestable(name: str) -> bool:
    try:
        Resources({name: 0})
    except InputError:
        return False
    return True


def pod_request(spec: Manifest, gpu_resource: str) -> Resources:
    """The most that the pod needs at any moment, plus its overhead."""

    def request(holder: Manifest) -> Resources:
        # The API server fills in a missing request from the limit; a manifest may not have yet.
        resources = holder.get("resources", {})
        return read_resources(
            resources.get("limits", {}) | resources.get("requests", {}), gpu_resource
        )

    sidecars = peak = Resources()
    for container in spec.get("initContainers", ()):
        running = sidecars + request(container)
        peak = _larger(peak, running)
        if container.get("restartPolicy") == "Always":
            sidecars = running
    total = _larger(peak, sum(map(request, spec["containers"]), sidecars))
    whole_pod = read_resources(spec.get("resources", {}).get("requests"), gpu_resource)
    total = Resources.from_milli({**total.milli, **whole_pod.milli})
    return total + read_resources(spec.get("overhead"), gpu_resource)


def node_quota(
    nodes: Iterable[Manifest], pods: Iterable[Manifest], gpu_resource: str
) -> QuotaSummary:
    used: defaultdict[str, Resources] = defaultdict(Resources)
    for pod in pods:
        used[pod["spec"].get("nodeName", "")] += pod_request(pod["spec"], gpu_resource)
    quotas = []
    for node in filter(_usable, nodes):
        name, labels = node["metadata"]["name"], node["metadata"].get("labels", {})
        total = read_resources(node["status"].get("allocatable"), gpu_resource)
        total = Resources.from_milli({key: amount for key, amount in total.milli.items() if amount})
        quotas.append(NodeQuota(name=name, total=total, idle=total - used[name], labels=labels))
    return QuotaSummary(tuple(quotas))


def _usable(node: Manifest) -> bool:
    conditions = node.get("status", {}).get("conditions", ())
    ready = any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)
    return ready and not node.get("spec", {}).get("unschedulable")


def _larger(first: Resources, second: Resources) -> Resources:
    return second + (first - second)
