"""When a pod counts as lost with its node. Pure."""

import math

from oarlock import Manifest

_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


def tolerate(spec: Manifest, seconds: float) -> None:
    """Have the cluster evict the pod from a node that has been silent for that long.

    The first toleration that matches counts, so these go before one that tolerates everything.
    """
    own = spec.get("tolerations", ())
    named = {toleration.get("key") for toleration in own}
    common = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": math.ceil(seconds)}
    spec["tolerations"] = [*({"key": key, **common} for key in _TAINTS if key not in named), *own]
