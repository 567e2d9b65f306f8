"""When a pod counts as lost with its node. Pure.

Many users may not read Nodes, so it is told from what the control plane does to the pod.
"""

import math

from oarlock import Manifest
from oarlock_kubernetes import _states as states

_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
# A kubelet that is alive has answered a deletion by then.
_ANSWER_SECONDS = 10.0


def tolerate(spec: Manifest, seconds: float) -> None:
    """Have the cluster evict the pod from a node that has been silent for that long.

    The first toleration that matches counts, so these go before one that tolerates everything.
    """
    own = spec.get("tolerations", ())
    named = {toleration.get("key") for toleration in own}
    common = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": math.ceil(seconds)}
    spec["tolerations"] = [*({"key": key, **common} for key in _TAINTS if key not in named), *own]


def is_overdue(pod: Manifest, now: float, timeout: float) -> bool:
    """Whether its node has been silent for `timeout`. `now` is by the API server's clock."""
    since = states.silent_since(pod)
    return since is not None and now - since >= timeout


def is_lost(pod: Manifest, now: float, timeout: float) -> bool:
    """Whether it has been told to end, and its node will not say that it has."""
    if states.is_gone(pod) or not states.node(pod):
        return False
    metadata, evicted = pod["metadata"], states.is_evicted_by_taint(pod)
    if evicted and states.silent_since(pod) is not None:
        return True
    if (due := states.timestamp(metadata.get("deletionTimestamp"))) is None:
        return False
    if evicted:  # one that was not ready shows no sign of its node's silence
        return now >= due + _ANSWER_SECONDS
    # Evictions pause while most nodes are silent, and a user may tolerate silence for ever.
    if states.has_exited(pod) or not states.has_started(pod):
        return now >= due + max(timeout, _ANSWER_SECONDS)
    asked = due - int(metadata.get("deletionGracePeriodSeconds", 0))
    return is_overdue(pod, now, timeout) and now >= asked + _ANSWER_SECONDS
