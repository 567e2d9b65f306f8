"""Two policies that keep whole GPU nodes free for the jobs that need them."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from pydantic import Field

from oarlock import NodeQuota, Options, Policy, Refusal, Resources, TaskView, Text


class BinpackOptions(Options):
    """Sends a replica that needs GPUs to the fullest node, so that whole nodes stay free."""

    # Volcano adds scores unscaled, and its own spreading ones differ by up to 200.
    weight: float = Field(
        default=1000,
        gt=0,
        le=1e9,
        description="The score of a node whose GPUs would all be in use.",
    )


class GpuBinpack(Policy):
    """Scores a node by the share of its GPUs that would be in use with the task on it."""

    name = "gpu-binpack"
    options_model = BinpackOptions
    options: BinpackOptions

    def prioritize(self, task: TaskView, nodes: Sequence[NodeQuota]) -> Mapping[str, float]:
        wanted = task.request.milli.get("gpu", 0)
        if not wanted:
            return {}
        return {node.name: self.options.weight * _fullness(node, wanted) for node in nodes}


def _fullness(node: NodeQuota, wanted: int) -> float:
    total = node.total.milli.get("gpu", 0)
    left = min(total, node.idle.milli.get("gpu", 0)) - wanted
    return 0.0 if left < 0 else 1 - left / total


class ProtectOptions(Options):
    """Keeps replicas that ask for no GPU off the nodes that have one."""

    resources: tuple[Text, ...] = Field(
        default=("gpu", "*/gpu", "nvidia.com/mig-*", "volcano.sh/*gpu-*"),
        description="Patterns for the names of the resources that count as GPUs.",
    )
    exempt_namespaces: tuple[Text, ...] = Field(
        default=(), description="Namespaces whose replicas may use any node."
    )
    exempt_roles: tuple[Text, ...] = Field(
        default=(), description="Roles whose replicas may use any node."
    )


class ProtectGpuNodes(Policy):
    """Keeps tasks that ask for no GPU from using up the CPU and memory beside GPUs."""

    name = "protect-gpu-nodes"
    options_model = ProtectOptions
    options: ProtectOptions

    def __init__(self, options: ProtectOptions | None = None) -> None:
        super().__init__(options)
        self._is_gpu: dict[str, bool] = {}

    def predicate(self, task: TaskView, node: NodeQuota) -> Refusal | None:
        if (
            self._has_gpu(task.request)
            or not self._has_gpu(node.total)
            or task.namespace in self.options.exempt_namespaces
            or task.role in self.options.exempt_roles
        ):
            return None
        return Refusal("GPU nodes are kept for tasks that ask for a GPU", final=True)

    def _has_gpu(self, resources: Resources) -> bool:
        for name, amount in resources.milli.items():
            if name not in self._is_gpu:
                self._is_gpu[name] = any(fnmatchcase(name, p) for p in self.options.resources)
            if amount and self._is_gpu[name]:
                return True
        return False
