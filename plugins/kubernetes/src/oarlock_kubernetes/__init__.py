"""The Kubernetes runtime for Oarlock. The `kubernetes` client loads on the first request."""

from oarlock import RuntimeClient, hookimpl
from oarlock_kubernetes._api import ApiError
from oarlock_kubernetes._names import JOB_LABEL, dns_label
from oarlock_kubernetes._nodes import pod_request, read_resources
from oarlock_kubernetes._operated import OperatedPods
from oarlock_kubernetes._runtime import KubernetesRuntime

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
