"""Kubernetes nodes and pods, as `kubectl get -o json` gives them."""


def node(name, *, labels=None, taints=(), ready=True, cordoned=False, gpu=0, **amounts):
    allocatable = {"cpu": "64", "memory": "256Gi", "pods": "110", "nvidia.com/gpu": gpu, **amounts}
    allocatable = {key: str(amount) for key, amount in allocatable.items()}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {"taints": [*taints], "unschedulable": cordoned},
        "status": {
            "allocatable": allocatable,
            "capacity": allocatable,
            "conditions": [{"type": "Ready", "status": str(ready)}],
        },
    }


def pod(on, *, gpu=0, cpu=0, phase="Running", owner=None, annotations=None, ports=()):
    requests = {"cpu": str(cpu), "nvidia.com/gpu": str(gpu)}
    container = {"name": "c", "resources": {"requests": requests}, "ports": [*ports]}
    owners = [{"kind": owner}] if owner else []
    return {
        "kind": "Pod",
        "metadata": {"name": "p", "ownerReferences": owners, "annotations": annotations or {}},
        "spec": {"nodeName": on, "containers": [container]},
        "status": {"phase": phase},
    }


def taint(key, effect="NoSchedule", value=""):
    return {"key": key, "value": value, "effect": effect}
