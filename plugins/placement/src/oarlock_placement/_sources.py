"""Where candidates come from: a cluster's watches, a saved listing, or any other runtime."""

import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

from oarlock import FrameworkVersion, InputError, Manifest, RuntimeClient
from oarlock_kubernetes import KubernetesRuntime
from oarlock_placement._cache import CandidateCache
from oarlock_placement._objects import Node, Occupant, quota_node, read_node, read_occupant

NODE = FrameworkVersion("Node", "v1")
POD = FrameworkVersion("Pod", "v1")
_PLACED = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


class _Watch:
    """Its thread only notes what has changed; a pass takes the changes in."""

    def __init__(
        self,
        runtime: KubernetesRuntime,
        kind: FrameworkVersion,
        read: Callable[[Manifest, str], object],
        changed: Callable[[], None],
        stop: threading.Event,
    ) -> None:
        self._changed = changed
        self._dirty: set[str] = set()
        gpu, fields = runtime.options.gpu_resource, _PLACED if kind == POD else ""
        self._look_up = runtime.watch_cluster(
            kind, fields, lambda manifest: {"read": read(manifest, gpu)}, self._note, stop
        )

    def _note(self, uid: str) -> None:
        self._dirty.add(uid)
        self._changed()

    def drain(self, apply: Callable[[str, Any], None]) -> None:
        self._look_up("")  # waits for the first list, and raises if contact is lost
        for _ in range(len(self._dirty)):
            uid = self._dirty.pop()
            try:
                digest = self._look_up(uid)
            except BaseException:
                self._dirty.add(uid)
                raise
            apply(uid, digest and digest["read"])


def watch(
    runtime: KubernetesRuntime, changed: Callable[[], None], stop: threading.Event
) -> Callable[[], CandidateCache]:
    """Returns what brings the cache up to date, for one thread at a time."""
    cache = CandidateCache()
    nodes = _Watch(runtime, NODE, read_node, changed, stop)
    pods = _Watch(runtime, POD, read_occupant, changed, stop)

    def refresh() -> CandidateCache:
        nodes.drain(cache.set_node)
        pods.drain(cache.set_pod)
        return cache

    return refresh


def from_quota(runtime: RuntimeClient) -> CandidateCache:
    pairs = [quota_node(node) for node in runtime.list_node_quota().nodes]
    return CandidateCache((node for node, _ in pairs), (usage for _, usage in pairs))


def from_listing(items: Sequence[Manifest], gpu_resource: str) -> CandidateCache:
    nodes: dict[str, Node] = {}
    pods: list[Occupant | None] = []
    for number, item in enumerate(items):
        try:
            if item["kind"] == "Pod":
                pods.append(read_occupant(item, gpu_resource))
            elif item["kind"] == "Node":
                node = read_node(item, gpu_resource)
                if nodes.setdefault(node.name, node) != node:
                    raise InputError(f"node {node.name} is listed twice")
            elif _is_damaged(item["kind"]):
                raise InputError(f"has the kind {item['kind']!r}; expected Node or Pod")
        except InputError as error:
            raise InputError(str(error), field=f"listing.items.{number}") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            why = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed: {error}"
            raise InputError(why, field=f"listing.items.{number}") from None
    if not nodes:
        fix = "save the output of `kubectl get nodes,pods -A -o json`"
        raise InputError(f"has no nodes; {fix}", field="listing")
    return CandidateCache(nodes.values(), filter(None, pods))


def _is_damaged(kind: object) -> bool:
    """Other kinds are passed over, but a node or pod that is would change the answer unseen."""
    well_formed = isinstance(kind, str) and re.fullmatch("[A-Z][A-Za-z0-9]*", kind)
    return not well_formed or str(kind).lower() in ("node", "pod")
