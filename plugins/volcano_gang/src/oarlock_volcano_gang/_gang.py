"""One PodGroup per job, for as long as it has an attempt."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

import oarlock_kubernetes
from oarlock import (
    Check,
    Gang,
    GangScheduler,
    InputError,
    Job,
    Manifest,
    Options,
    Pod,
    Text,
    UnavailableError,
)
from oarlock_volcano_gang._objects import (
    COMMAND,
    POD_GROUP,
    QUEUE,
    cluster,
    given,
    label,
    reference,
    set_spec,
)
from oarlock_volcano_gang._settings import check_capacity_plugin

_NEEDED = (
    (POD_GROUP, ("create", "get", "list", "watch", "patch", "delete")),
    (QUEUE, ("get", "list", "watch")),
    (COMMAND, ()),
)


class VolcanoOptions(Options):
    """For Kubernetes runtimes whose `gang_scheduler` is `volcano`."""

    scheduler_name: Text = Field(
        default="volcano", description="The name that Volcano's scheduler was started with."
    )
    config_map: Text = Field(
        default="volcano-system/volcano-scheduler-configmap",
        pattern=r"^[a-z0-9-]+/[a-z0-9][a-z0-9.-]*$",
        description="NAMESPACE/NAME of the ConfigMap with the scheduler's configuration.",
    )


class VolcanoGang(GangScheduler):
    name = "volcano"
    queue_plugin = "volcano"
    options_model = VolcanoOptions
    options: VolcanoOptions

    def scheduler_name(self) -> str:
        return self.options.scheduler_name

    def check(self) -> None:
        runtime = cluster(self.runtime)
        try:
            denied = [verb for kind, verbs in _NEEDED for verb in runtime.denied(kind, verbs)]
        except InputError as error:
            fix = 'install Volcano, or set gang_scheduler = "none"'
            raise InputError(f"gang scheduler volcano cannot be used: {error}; {fix}") from None
        if denied:
            cause = f"may not {', '.join(denied)}; apply the plugin's rbac.yaml"
            raise InputError(f"gang scheduler volcano cannot be used: these credentials {cause}")

    def diagnose(self) -> Sequence[Check]:
        return [check_capacity_plugin(self.runtime, self.options.config_map)]

    def create_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        try:
            group = self.runtime.create(POD_GROUP, self._manifest(job, pods))
        except oarlock_kubernetes.ApiError as error:
            # Volcano's webhook refuses a queue that is closed, or so new that it is not yet open.
            if re.search(r"(?i)\bqueue\b|exceeded quota", str(error)):
                raise UnavailableError(f"Volcano: {error}") from None
            raise
        set_spec(self.runtime, POD_GROUP, group, self._spec(job, pods))
        return _gang(group)

    def preview_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        return Gang(name=job.id, details={"manifest": self._manifest(job, pods)})

    def bind_pod_to_gang(self, job: Job, pod: Pod, gang: Gang) -> Pod:
        annotations = {
            **pod.annotations,
            "scheduling.k8s.io/group-name": gang.name,
            "volcano.sh/task-spec": label(pod.role),
            "volcano.sh/task-index": str(pod.index),
        }
        pod = replace(pod, annotations=annotations, scheduler_name=self.scheduler_name())
        return pod.append_owner_reference(gang.details["owner"]) if "owner" in gang.details else pod

    def get_gang(self, job: Job) -> Gang | None:
        group = cluster(self.runtime).watched("job", POD_GROUP, job.id)
        if group is None and job.launched:  # its pods would never be scheduled
            return Gang(name=job.id, state="withdrawn", reason="its PodGroup was deleted")
        return _gang(group) if group else None

    def delete_gang(self, job: Job) -> None:
        with contextlib.suppress(InputError):  # the CRD has gone, and the group with it
            self.runtime.delete(POD_GROUP, job.id)

    def _spec(self, job: Job, pods: Sequence[Pod]) -> Manifest:
        runtime = cluster(self.runtime)
        return {
            "minMember": len(pods),
            "minTaskMember": dict(Counter(label(pod.role) for pod in pods)),
            "minResources": runtime.quantities(runtime.requests(job, pods)) or None,
            "queue": label(job.spec.queue or "default"),
            "priorityClassName": runtime.priority_class(job),
        }

    def _manifest(self, job: Job, pods: Sequence[Pod]) -> Manifest:
        metadata = {"name": job.id, **cluster(self.runtime).metadata(job)}
        # For `oarlock extender`. A label could not hold every name, and no job can set this.
        metadata["annotations"] = {"oarlock/user": job.user}
        head = {"apiVersion": POD_GROUP.api_version, "kind": POD_GROUP.framework}
        return {**head, "metadata": metadata, "spec": given(self._spec(job, pods))}


def _gang(group: Manifest) -> Gang:
    return Gang(
        name=group["metadata"]["name"], reason=_reason(group), details={"owner": reference(group)}
    )


def _reason(group: Manifest) -> str:
    status = group.get("status", {})
    phase = status.get("phase")
    if phase in ("Running", "Completed"):  # an old Unschedulable condition stays True
        return ""
    said = [
        f"{condition.get('reason')}: {condition.get('message')}"
        for condition in status.get("conditions", ())
        if condition.get("type") == "Unschedulable" and condition.get("status") == "True"
    ]
    if not phase:
        said = ["has not seen the gang yet; if that lasts, its scheduler is not running"]
    elif phase == "Pending":
        said.insert(0, f"has not admitted the gang to queue {group['spec'].get('queue')}")
    return f"Volcano: {'; '.join(said)}" if said else ""
