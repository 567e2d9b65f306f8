"""What placement needs to know of Kubernetes nodes and pods. Amounts are in thousandths."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from oarlock import Manifest, NodeQuota, Resources
from oarlock_kubernetes import pod_request, read_resources

Usage: TypeAlias = Mapping[str, int]
ONE = 1000
UNLIMITED = 1 << 40  # replicas

# Counted like resources, under names that no resource can have.
PODS = "pods"
GUESTS = "guests"  # pods that do not come with the node
CLAIMS = "claims"  # pods that have the node to themselves
PORT = "host port "

HOLD_ANNOTATION = "placement.oarlock/hold"
EXCLUSIVE_ANNOTATION = "placement.oarlock/exclusive"
_KUBELET_PODS = 110


class Taint(NamedTuple):
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Node(NamedTuple):
    name: str
    total: Usage
    labels: Mapping[str, str]
    taints: tuple[Taint, ...] = ()
    problem: str = ""


class Occupant(NamedTuple):
    """A pod on a node. `hold` names the hold that it takes over, if placement put it there."""

    node: str
    usage: Usage
    hold: str = ""


def read_node(manifest: Manifest, gpu_resource: str) -> Node:
    metadata, spec, status = (manifest.get(key) or {} for key in ("metadata", "spec", "status"))
    allocatable = status.get("allocatable") or status.get("capacity") or {}
    total = {k: v for k, v in read_resources(allocatable, gpu_resource).milli.items() if v}
    total[PODS] = Resources(cpu=allocatable.get(PODS, _KUBELET_PODS)).milli["cpu"]
    ready = any(
        (condition["type"], condition["status"]) == ("Ready", "True")
        for condition in status.get("conditions") or ()
    )
    taints = (
        Taint(str(taint["key"]), str(taint.get("value") or ""), str(taint["effect"]))
        for taint in spec.get("taints") or ()
    )
    return Node(
        name=str(metadata["name"]),
        total=total,
        labels={key: str(value) for key, value in (metadata.get("labels") or {}).items()},
        taints=tuple(taints),
        problem="cordoned" if spec.get("unschedulable") else "" if ready else "not ready",
    )


def quota_node(quota: NodeQuota) -> tuple[Node, Occupant]:
    """A node of another kind of runtime, and all that runs on it."""
    total = {**quota.total.milli, PODS: UNLIMITED * ONE}
    node = Node(quota.name, total, quota.labels, (), quota.problem)
    used = {name: amount for name, amount in (quota.total - quota.idle).milli.items() if amount}
    return node, Occupant(quota.name, {**used, GUESTS: ONE if used else 0})


def read_occupant(manifest: Manifest, gpu_resource: str) -> Occupant | None:
    """None for a pod that is on no node, or has ended."""
    metadata, spec = manifest["metadata"], manifest["spec"]
    phase = (manifest.get("status") or {}).get("phase")
    if not spec.get("nodeName") or phase in ("Succeeded", "Failed"):
        return None
    annotations, usage = metadata.get("annotations") or {}, usage_of(spec, gpu_resource)
    owners = {owner["kind"] for owner in metadata.get("ownerReferences") or ()}
    if owners & {"DaemonSet", "Node"} or "kubernetes.io/config.mirror" in annotations:
        del usage[GUESTS]
    if EXCLUSIVE_ANNOTATION in annotations:
        usage[CLAIMS] = ONE
    return Occupant(str(spec["nodeName"]), usage, str(annotations.get(HOLD_ANNOTATION, "")))


def usage_of(spec: Manifest, gpu_resource: str) -> dict[str, int]:
    request = {k: v for k, v in pod_request(spec, gpu_resource).milli.items() if v}
    return {**request, PODS: ONE, GUESTS: ONE, **dict.fromkeys(_host_ports(spec), ONE)}


def resources_in(usage: Usage) -> Resources:
    return Resources.from_milli({name: n for name, n in usage.items() if is_resource(name)})


def is_resource(name: str) -> bool:
    return name not in (PODS, GUESTS, CLAIMS) and not name.startswith(PORT)


def _host_ports(spec: Manifest) -> Iterator[str]:
    sidecars = [c for c in spec.get("initContainers") or () if c.get("restartPolicy") == "Always"]
    for container in (*sidecars, *spec["containers"]):
        for port in container.get("ports") or ():
            if number := port.get("containerPort" if spec.get("hostNetwork") else "hostPort"):
                yield f"{PORT}{number}/{port.get('protocol', 'TCP')}"
