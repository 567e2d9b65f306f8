"""Volcano's kinds, and what gangs and queues both do with them.

Every command loads this plugin, so the Kubernetes plugin's names are looked up only on use.
"""

from typing import Any

import oarlock_kubernetes
from oarlock import FrameworkVersion, InputError, Manifest, RuntimeClient

POD_GROUP = FrameworkVersion("PodGroup", "scheduling.volcano.sh/v1beta1")
QUEUE = FrameworkVersion("Queue", "scheduling.volcano.sh/v1beta1")
COMMAND = FrameworkVersion("Command", "bus.volcano.sh/v1alpha1")


def cluster(runtime: RuntimeClient) -> "oarlock_kubernetes.KubernetesRuntime":
    if not isinstance(runtime, oarlock_kubernetes.KubernetesRuntime):
        raise InputError(f"volcano needs a kubernetes runtime, and this one is {runtime.name}")
    return runtime


def label(name: str) -> str:
    return oarlock_kubernetes.dns_label(name)


def reference(manifest: Manifest) -> Manifest:
    keys = {key: manifest[key] for key in ("apiVersion", "kind")}
    return keys | {key: manifest["metadata"][key] for key in ("name", "uid")}


def replacing(old: Any, new: Any) -> Any:
    """The merge patch that turns table `old` into exactly `new`."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return dict.fromkeys(old) | {key: replacing(old.get(key), value) for key, value in new.items()}


def set_spec(
    runtime: RuntimeClient, kind: FrameworkVersion, found: Manifest, spec: Manifest
) -> None:
    """Make these keys of the object's spec so; None removes one. Others are left as they are."""
    current = found.get("spec", {})
    changes = {k: replacing(current.get(k), v) for k, v in spec.items() if current.get(k) != v}
    if changes:
        runtime.patch(kind, found["metadata"]["name"], {"spec": changes})


def given(spec: Manifest) -> Manifest:
    return {key: value for key, value in spec.items() if value is not None}
