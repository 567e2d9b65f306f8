"""Creates and watches the resources of Kubeflow's operator. It needs the Kubernetes plugin."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from oarlock import (
    AttemptStatus,
    Failure,
    InputError,
    Job,
    JobInterface,
    JobSpec,
    LogPage,
    LogRequest,
    Manifest,
    NotFoundError,
    OarlockError,
    ReplicaState,
    ReplicatedJob,
    RetryBudget,
    UnavailableError,
)
from oarlock_kubernetes import ApiError, KubernetesRuntime, OperatedPods, dns_label
from oarlock_manifests._installed import find_framework
from oarlock_manifests._kueue import QUEUE_LABEL, with_labels_restored, without_labels
from oarlock_manifests._resource import (
    REPLICA_TYPES,
    fixed_nodes,
    hosts,
    pod_name,
    resource_name,
    sample_pods,
)

_KEYS = "oarlock/keys"
_INDEX = {
    "name": "OARLOCK_INDEX",
    "valueFrom": {
        "fieldRef": {"fieldPath": "metadata.labels['training.kubeflow.org/replica-index']"}
    },
}


class Operator(JobInterface):
    """Each attempt is one resource. The operator runs it once; Oarlock queues and restarts it."""

    runtime: KubernetesRuntime

    def __init__(self, hand_off: JobInterface) -> None:
        super().__init__(hand_off.runtime, hand_off.gang)
        self._name, self._kind = hand_off.framework, hand_off.framework_version

    def prepare(self, spec: JobSpec) -> JobSpec:
        spec = with_labels_restored(spec)
        types, kind = REPLICA_TYPES[self._name], self._kind.framework
        taken: set[str] = set()
        for name, role in spec.roles.items():
            if name not in types or types[name] in taken:
                message = f"a {kind} has no place for this role; its roles are {', '.join(types)}"
                raise InputError(message, field=f"roles.{name}")
            taken.add(types[name])
            unusable = {
                "replicas": name == "master" and role.bounds[1] > 1,
                "processes": role.processes != (1 if self._name == "paddle" else _processes(spec)),
                "service": role.service and name != "pserver",
                "ports": role.ports,
                "start_after": role.start_after,
            }
            for key in filter(unusable.get, unusable):
                message = f"a {kind} cannot express this value; use a runtime without `operator`"
                raise InputError(message, field=f"roles.{name}.{key}")
        if taken == {"Master"} and "pserver" in spec.roles:
            raise InputError("nothing would train; add [roles.trainer]", field="roles")
        if spec.options.get("paddle", {}).get("fault_tolerant"):
            message = f"a {kind} fails with any trainer; use a runtime without `operator`"
            raise InputError(message, field="options.paddle.fault_tolerant")
        total = sum(role.replicas for role in spec.roles.values())
        for name, role in spec.roles.items():
            if self._name == "pytorch" and (nodes := fixed_nodes(role)) not in (None, total):
                message = f"--nnodes {nodes} is not the job's number of replicas, {total}"
                raise InputError(f"{message}; remove the flag", field=f"roles.{name}.command")
        if any(map(fixed_nodes, spec.roles.values())):  # it could not be resized
            fixed = {"min_replicas": None, "max_replicas": None}
            roles = {name: role.model_copy(update=fixed) for name, role in spec.roles.items()}
            return spec.model_copy(update={"roles": roles})
        return spec

    def render(self, job: Job) -> Sequence[Manifest]:
        return [self._resource(job, dry_run=True)]

    def submit(self, job: Job) -> None:
        self.runtime.allot(job, dict.fromkeys(job.sizes, ()))  # first, for `has_allocated`
        # With no pods, that only checks the LocalQueue.
        if (
            self.gang.name == "kueue"
            and (gang := self.gang.create_gang(job, ())).state == "waiting"
        ):
            raise UnavailableError(gang.reason)
        try:
            self.runtime.create(self._kind, self._resource(job, dry_run=False))
        except ApiError as error:
            if "exceeded quota" in str(error):
                raise UnavailableError(str(error)) from None
            raise OarlockError(f"the cluster refused it: {error}") from None

    def get_status(self, job: Job) -> AttemptStatus:
        if not self._may_exist(job):
            return AttemptStatus(phase="pending", live=False)
        resource, seen = self._find(job), self._pods.observe(job)
        live = resource is not None or any(replica.live for replica in seen)
        status = AttemptStatus(phase="pending", live=live, replicas=tuple(seen))
        kind = self._kind.framework
        if resource is None:
            if not job.launched:
                return status
            budget = RetryBudget("max_disruptions", job.spec.max_disruptions)
            failure = Failure(message=f"its {kind} was deleted", budget=budget)
            return replace(status, phase="failed", failure=failure)
        reported = resource.get("status") or {}
        said = {
            condition["type"]: condition.get("message") or condition.get("reason", "")
            for condition in reported.get("conditions") or ()
            if condition["status"] == "True"
        }
        if "Succeeded" in said or _trainers_are_done(job, reported):
            return replace(status, phase="succeeded", replicas=_all(job, seen, "succeeded"))
        if "Failed" in said:
            failure = self._failure(job, f"its {kind} failed: {said['Failed']}", seen)
            return replace(status, phase="failed", failure=failure, replicas=_all(job, seen))
        if said.keys() & {"Running", "Restarting"} and "Suspended" not in said:
            return replace(
                status,
                phase="running",
                replicas=_all(job, seen, "running"),
                reason=said.get("Restarting", ""),
                last_output_at=self._pods.last_output_at(job) if job.spec.stall_timeout else None,
            )
        stuck = next((replica for replica in seen if replica.status == "failed"), None)
        if stuck and stuck.exit_code is None:  # the operator would wait for a bad image for ever
            return replace(status, phase="failed", failure=self._failure(job, "", seen))
        own = next((f"{replica.name}: {replica.reason}" for replica in seen if replica.reason), "")
        reason = said.get("Suspended") or own or said.get("Created")
        waiting = f"waiting for the operator to take up its {kind}"
        return replace(status, reason=reason or waiting, replicas=_all(job, seen))

    def update(self, job: Job) -> None:
        self.runtime.update_pods(_for_pods(job))
        if resource := self._find(job):
            old, new = resource["metadata"], self._metadata(job)
            ours = old.get("annotations", {}).get(_KEYS, "").split()
            changes = {
                key: dict.fromkeys(old.get(key, {}).keys() & ours) | new[key]
                for key in ("labels", "annotations")
            }
            with contextlib.suppress(NotFoundError):
                self.runtime.patch(self._kind, old["name"], {"metadata": changes})

    def stop(self, job: Job, *, force: bool = False) -> None:
        if not self._may_exist(job):
            return
        self._pods.observe(job)  # first, so that every log is saved or has its follower
        if self._find(job):
            self.runtime.delete(self._kind, resource_name(job))
        self._pods.delete(job, force=force)

    def delete(self, job: Job) -> None:
        if self._may_exist(job):
            self.runtime.release(job)

    def get_log(self, job: Job, request: LogRequest) -> LogPage:
        try:
            return self._pods.read_log(job, request)
        except UnavailableError:  # with no kubeconfig, what is saved is still worth reading
            return self.runtime.read_log(job, request)

    def _may_exist(self, job: Job) -> bool:
        return job.launched or self.runtime.has_allocated(job)

    def _framework(self) -> ReplicatedJob:
        if framework := find_framework(self._name):
            return framework
        fix = f"in Oarlock's source folder, run pip install ./plugins/{self._name}"
        raise InputError(
            f"a {self._kind.framework} needs the {self._name} plugin; {fix}", field="framework"
        )

    @property
    def _pods(self) -> OperatedPods:
        return self.runtime.operated_pods(self._name, pod_name)

    def _find(self, job: Job) -> Manifest | None:
        """From the watch that also wakes this job's listeners."""
        kind, name = self._kind, resource_name(job)
        try:
            if job.launched:
                return self.runtime.watched("job", kind, name, job.id)
            return self.runtime.get(kind, name) and self.runtime.watched("job", kind, name, job.id)
        except InputError:  # there is no such CRD
            return None
        except ApiError as error:
            if error.status == 403 and not job.launched:  # so it was never created
                return None
            raise

    def _resource(self, job: Job, *, dry_run: bool) -> Manifest:
        types, kind = REPLICA_TYPES[self._name], self._kind
        pods = sample_pods(_for_pods(job), self._framework())
        templates = self.runtime.pod_templates(_for_pods(job), pods, self._name, dry_run=dry_run)
        specs = {}
        for role, template in templates.items():
            main = next(c for c in template["spec"]["containers"] if c["name"] == self._name)
            main["env"].insert(0, _INDEX)
            _use_operators_names(job, template, self._name)
            replicas = {"replicas": job.sizes[role], "restartPolicy": "Never"}
            specs[types[role]] = replicas | {"template": template}
        scheduling = {
            "minAvailable": sum(job.sizes.values()),
            "queue": dns_label(job.spec.queue or "default") if self.gang.queue_plugin else None,
            "priorityClass": self.runtime.priority_class(job),
        }
        policy = {"schedulingPolicy": {key: value for key, value in scheduling.items() if value}}
        spec: Manifest = {f"{self._name}ReplicaSpecs": specs, "runPolicy": policy}
        if self._name == "pytorch":
            gpus = max(role.resources.gpu for role in job.spec.roles.values())
            processes = _processes(job.spec)
            alone = job.spec.options.get("pytorch", {}).get("launcher") == "none"
            per_gpu = processes == 1 and gpus > 1 and not alone
            spec["nprocPerNode"] = "auto" if per_gpu else str(processes)
        return {
            "apiVersion": kind.api_version,
            "kind": kind.framework,
            "metadata": self._metadata(job),
            "spec": spec,
        }

    def _metadata(self, job: Job) -> Manifest:
        own, metadata = self.runtime.user_metadata(job), self.runtime.metadata(job)
        if self.gang.name == "kueue":
            own["labels"][QUEUE_LABEL] = self.gang.preview_gang(job, ()).details["queue"]
        # Recorded so that an update knows which keys to remove.
        keys = {_KEYS: " ".join([*own["labels"], *own["annotations"]])}
        return {
            **metadata,
            "name": resource_name(job),
            "labels": own["labels"] | metadata["labels"],
            "annotations": own["annotations"] | keys,
        }

    def _failure(self, job: Job, message: str, seen: Sequence[ReplicaState]) -> Failure:
        failed = [replica for replica in seen if replica.status == "failed"]
        if not failed:
            return Failure(message=message)
        first = min(failed, key=lambda replica: (not replica.disrupted, replica.finished_at or 0))
        request = LogRequest(replica=first.name, position="end", lines=1, max_bytes=500)
        last = self.get_log(job, request).data.decode(errors="replace").strip()
        how = first.reason or f"exited with code {first.exit_code}"
        disruptions = RetryBudget("max_disruptions", job.spec.max_disruptions)
        return Failure(
            message=": ".join(filter(None, [f"{first.name} {how}", last])),
            fatal=first.exit_code in job.spec.fatal_exit_codes,
            budget=disruptions if first.disrupted else None,
        )


def _for_pods(job: Job) -> Job:
    return replace(job, spec=without_labels(job.spec))


def _processes(spec: JobSpec) -> int:
    return max(role.processes for role in spec.roles.values())


def _use_operators_names(job: Job, template: Manifest, container: str) -> None:
    """In the host files, and wherever the downward API refers to the main container."""
    annotations = template["metadata"]["annotations"]
    for number, role in enumerate(job.sizes):
        if (key := f"oarlock/hosts-{number}") in annotations:
            annotations[key] = "\n".join(hosts(job, role))
    template["spec"] = _renamed(template["spec"], container)


def _renamed(value: object, container: str) -> object:
    if isinstance(value, list):
        return [_renamed(item, container) for item in value]
    if not isinstance(value, dict):
        return value
    own = {"containerName": container} if value.get("containerName") == "main" else {}
    return {key: _renamed(item, container) for key, item in value.items()} | own


def _trainers_are_done(job: Job, reported: Manifest) -> bool:
    """The operator would wait for the pservers, which never exit."""
    workers = (reported.get("replicaStatuses") or {}).get("Worker") or {}
    trainers = sum(job.sizes.values()) - job.sizes.get("pserver", 0)
    return "pserver" in job.sizes and workers.get("succeeded", 0) >= trainers


def _all(
    job: Job,
    seen: Sequence[ReplicaState],
    unseen: Literal["pending", "running", "succeeded"] = "pending",
) -> tuple[ReplicaState, ...]:
    """A replica with no pod in sight takes its state from the resource."""
    known = {(replica.role, replica.index): replica for replica in seen}
    return tuple(
        known.get((role, index)) or ReplicaState(role=role, index=index, status=unseen)
        for role, index in job.members()
    )
