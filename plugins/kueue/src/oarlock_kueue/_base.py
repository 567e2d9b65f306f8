"""What both gang schedulers need of a cluster.

Every command loads this plugin, so the Kubernetes plugin's names are looked up only on use.
"""

from abc import ABC
from collections.abc import Mapping, Sequence

import oarlock_kubernetes
from oarlock import FrameworkVersion, GangScheduler, InputError, Job


class ClusterGang(GangScheduler, ABC):
    @property
    def _cluster(self) -> "oarlock_kubernetes.KubernetesRuntime":
        if not isinstance(self.runtime, oarlock_kubernetes.KubernetesRuntime):
            raise self._unusable(f"it needs a kubernetes runtime, not a {self.runtime.name} one")
        return self.runtime

    def _unusable(self, why: str) -> InputError:
        return InputError(f"gang scheduler {self.name} cannot be used: {why}")

    def _require(self, project: str, needed: Mapping[FrameworkVersion, Sequence[str]]) -> None:
        """That the cluster has `project`'s kinds, and permits these verbs on them."""
        cluster = self._cluster
        try:
            denied = [verb for kind in needed for verb in cluster.denied(kind, needed[kind])]
        except InputError as error:
            fix = f'install {project}, or set gang_scheduler = "none"'
            raise self._unusable(f"{error}; {fix}") from None
        if denied:
            fix = "apply the Kubernetes plugin's rbac.yaml"
            raise self._unusable(f"these credentials may not {', '.join(denied)}; {fix}")


def group_name(job: Job) -> str:
    """Each attempt has its own group, so the pods of an earlier one never count towards it."""
    return f"{job.id}-{job.attempt}"
