"""The Kubernetes runtime for Oarlock."""

from typing import TYPE_CHECKING

from oarlock import RuntimeClient, hookimpl
from oarlock_kubernetes import _lazy
from oarlock_kubernetes._names import JOB_LABEL, dns_label
from oarlock_kubernetes._runtime import KubernetesRuntime

if TYPE_CHECKING:
    from oarlock_kubernetes._api import ApiError
    from oarlock_kubernetes._nodes import pod_request, read_resources
    from oarlock_kubernetes._operated import OperatedPods
else:
    _MODULES = {
        "ApiError": "api",
        "OperatedPods": "operated",
        "pod_request": "nodes",
        "read_resources": "nodes",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(getattr(_lazy, _MODULES[name]), name)


__all__ = [
    "JOB_LABEL",
    "ApiError",
    "KubernetesRuntime",
    "OperatedPods",
    "dns_label",
    "pod_request",
    "read_resources",
]

OARLOCK_API = 1


@hookimpl
def oarlock_runtimes() -> list[type[RuntimeClient]]:
    return [KubernetesRuntime]
