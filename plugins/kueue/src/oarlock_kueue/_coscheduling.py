"""One PodGroup of scheduler-plugins for each attempt."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

import oarlock_kubernetes
from oarlock import (
    Duration,
    FrameworkVersion,
    Gang,
    InputError,
    Job,
    Manifest,
    Options,
    Pod,
    Text,
    UnavailableError,
)
from oarlock_kueue._base import ClusterGang, group_name

POD_GROUP = FrameworkVersion("PodGroup", "scheduling.x-k8s.io/v1alpha1")
_GROUP_LABEL = "scheduling.x-k8s.io/pod-group"


class CoschedulingOptions(Options):
    """For Kubernetes runtimes whose `gang_scheduler` is `coscheduling`."""

    scheduler_name: Text = Field(
        default="scheduler-plugins-scheduler",
        min_length=1,
        description="The scheduler that runs the Coscheduling plugin.",
    )
    schedule_timeout: Duration | None = Field(
        default=None,
        gt=0,
        description="How long pods that have been placed hold their nodes while they wait for the"
        " rest.",
    )


class CoschedulingGang(ClusterGang):
    name = "coscheduling"
    options_model = CoschedulingOptions
    options: CoschedulingOptions

    def scheduler_name(self) -> str:
        return self.options.scheduler_name

    def check(self) -> None:
        verbs = ("create", "get", "list", "watch", "update", "delete")
        self._require("scheduler-plugins", {POD_GROUP: verbs})

    def create_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        wanted = self._manifest(job, pods)
        try:
            group = self.runtime.create(POD_GROUP, wanted)
        except oarlock_kubernetes.ApiError as error:
            if "exceeded quota" in str(error):
                raise UnavailableError(str(error)) from None
            raise
        if group["spec"] != wanted["spec"]:
            group = self.runtime.update(POD_GROUP, {**group, "spec": wanted["spec"]})
        return self._gang(group)

    def preview_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        return Gang(name=group_name(job), details={"manifest": self._manifest(job, pods)})

    def bind_pod_to_gang(self, job: Job, pod: Pod, gang: Gang) -> Pod:
        labels = {**pod.labels, _GROUP_LABEL: gang.name}
        return replace(pod, labels=labels, scheduler_name=self.scheduler_name())

    def get_gang(self, job: Job) -> Gang | None:
        name = group_name(job)
        group = self._cluster.watched("job", POD_GROUP, name, job.id)
        if group is None and job.launched:  # nothing would keep its pods together
            return Gang(name=name, state="withdrawn", reason="its PodGroup was deleted")
        return self._gang(group) if group else None

    def delete_gang(self, job: Job) -> None:
        with contextlib.suppress(InputError):  # the CRD has gone, and the group with it
            self.runtime.delete(POD_GROUP, group_name(job))

    def _manifest(self, job: Job, pods: Sequence[Pod]) -> Manifest:
        cluster, timeout = self._cluster, self.options.schedule_timeout
        spec = {
            "minMember": len(pods),
            "minResources": cluster.quantities(cluster.requests(job, pods)),
            "scheduleTimeoutSeconds": timeout and math.ceil(timeout),
        }
        return {
            "apiVersion": POD_GROUP.api_version,
            "kind": POD_GROUP.framework,
            "metadata": {"name": group_name(job), **cluster.metadata(job)},
            "spec": {key: value for key, value in spec.items() if value},
        }

    def _gang(self, group: Manifest) -> Gang:
        """A PodGroup's status gives no reason; the scheduler puts that on the pods."""
        size, scheduler = group["spec"]["minMember"], self.scheduler_name()
        reason = f"coscheduling: {scheduler} places the whole gang of {size}, or none of it"
        return Gang(name=group["metadata"]["name"], reason=reason)
