"""The Kubernetes side of the runtime contract."""

from __future__ import annotations

import builtins
import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel

from oarlock import (
    Address,
    Check,
    FrameworkVersion,
    InputError,
    Job,
    JobSpec,
    JobType,
    ListenerType,
    LogFile,
    LogPage,
    LogRequest,
    Manifest,
    NotFoundError,
    OarlockError,
    Pod,
    QuotaSummary,
    ReplicaState,
    Resources,
    RuntimeClient,
    RuntimeContext,
    Submitter,
    UnavailableError,
)
from oarlock_kubernetes import _grants
from oarlock_kubernetes import _lazy as lazy
from oarlock_kubernetes import _names as names
from oarlock_kubernetes._options import (
    JobOptions,
    KubernetesOptions,
    PodOptions,
    job_options,
    pod_options,
)

# Each pod has its own address, so ports need only differ within one.
_FIRST_PORT = 23456
_PERMISSION_SECONDS = 30.0


class KubernetesRuntime(RuntimeClient):
    """An attempt is bare pods and a headless Service, owned by one ConfigMap.

    Beyond the contract, it offers gang and queue plugins `watched`, `watch_cluster`, `labels`,
    `metadata`, `priority_class`, `pod_spec`, `admitted_spec`, `requests`, `quantities` and
    `denied`.
    For a job plugin that hands off to an operator, it has `pod_templates`, `user_metadata` and
    `operated_pods`.
    """

    name = "kubernetes"
    options_model = KubernetesOptions
    job_options_model = JobOptions
    role_options_model = PodOptions
    options: KubernetesOptions
    gang_schedulers = ("placement", "none")
    ships_code = True
    capabilities = ("files", "secret", "timeout", "grace_period", "outputs", "isolation")
    grant = ""
    grants = _grants.GRANTS
    option_grants = _grants.OPTIONS

    def __init__(self, context: RuntimeContext, options: BaseModel | None = None) -> None:
        super().__init__(context, options)
        self._lock = threading.Lock()
        self._logs = lazy.followers.LogCopier()
        self._exec_until = 0.0
        self._owners: dict[str, Manifest] = {}
        self._log_apis: dict[str, lazy.operated.ContainerApi] = {}
        self._watches = lazy.watches.Watches(self._informer, self.notify)
        self._watches.add(names.POD, "task", self.labels())
        self._watches.add(names.CONFIG_MAP, "job", self.labels() | {names.PART_LABEL: "owner"})

    @classmethod
    def check_grants(cls, table: Mapping[str, Any], submitter: Submitter) -> None:
        if submitter.runtime_type != "local":  # they are ignored there, and one file runs on both
            super().check_grants(table, submitter)
            _grants.check_values(table, submitter)

    @cached_property
    def _target(self) -> lazy.kubeconfig.Target:
        return lazy.kubeconfig.resolve(self.options, self.context.config_dir)

    @cached_property
    def _api(self) -> lazy.api.Api:
        try:
            return lazy.api.Api(self._target, self.options.request_timeout)
        except InputError as error:  # a job that is already stored must wait for the file
            raise UnavailableError(str(error)) from None

    @cached_property
    def _launcher(self) -> lazy.launch.Launcher:
        return lazy.launch.Launcher(
            self._api, self.options.code_budget, self._expect, self.attempt_secret
        )

    @cached_property
    def _replicas(self) -> lazy.replicas.Replicas:
        timeout, watching = self.options.start_timeout, partial(self._watches.running, names.POD)
        return lazy.replicas.Replicas(
            self._api, self.context, timeout, self._logs, self._transfers, watching
        )

    @cached_property
    def _transfers(self) -> lazy.transfers.Transfers:
        made = lazy.transfers.Transfers(self._api, self.options, partial(self.notify, "task"))
        only: lazy.transfers.Transfers = vars(self).setdefault("_transfers", made)  # threads race
        return only

    @cached_property
    def _planner(self) -> lazy.outputs.Planner:
        target = self._api.target
        return lazy.outputs.Planner(self._can_exec, f"{target.server}/{target.namespace}")

    @cached_property
    def _readers(self) -> lazy.readers.Readers:
        return lazy.readers.Readers(self._api, self.labels(), self.options.start_timeout)

    # Identity

    def cluster(self) -> str:
        return f"namespace {self._target.namespace} of {self._target.server}"

    def cluster_id(self) -> str:
        return f"{self._target.server}/{self._target.namespace}"

    def cluster_name(self) -> str:
        return self._target.context or "in-cluster"

    def pinned_options(self) -> dict[str, Any]:
        # Read afresh: a long-lived client's user may have switched context since.
        target = lazy.kubeconfig.resolve(self.options, self.context.config_dir)
        claim = {"output_claim": self.options.output_claim}
        return {**vars(target), "in_cluster": target.kubeconfig is None, **claim}

    def job_framework_version(self, job_type: JobType, framework: str) -> FrameworkVersion:
        handed_off = names.OPERATOR_KINDS.get((self.options.operator or "", framework))
        return handed_off or FrameworkVersion(framework)

    def get_job_type_framework(self, kind: FrameworkVersion) -> tuple[JobType, str]:
        frameworks = {known: framework for (_, framework), known in names.OPERATOR_KINDS.items()}
        return "distributed", frameworks.get(kind, kind.framework)

    def diagnose(self) -> Sequence[Check]:
        return [
            *lazy.checks.diagnose(self._api),
            *lazy.checks.diagnose_operator(self._api, self.options),
        ]

    def close(self) -> None:
        if "_readers" in vars(self):
            self._readers.close()
        if "_api" in vars(self):
            self._api.close()
        for api in self._log_apis.values():
            api.close()

    # Capacity

    def capacity(self) -> Resources | None:
        return self.options.capacity

    def list_node_quota(self) -> QuotaSummary:
        nodes, _ = self._api.list(names.NODE, {})
        placed = {"fieldSelector": "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"}
        pods, _ = self._api.list(names.POD, placed, everywhere=True)
        return lazy.nodes.node_quota(nodes, pods, self.options.gpu_resource)

    # Objects

    def get(self, kind: FrameworkVersion, name: str) -> Manifest | None:
        found = self._api.request("GET", self._api.path(kind, name), missing_ok=True)
        return None if found is None else dict(found)

    def list(
        self, kind: FrameworkVersion, labels: Mapping[str, str] | None = None
    ) -> builtins.list[Manifest]:
        return self._api.list(kind, {"labelSelector": names.selector(labels or {})})[0]

    def create(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        return self._api.create(kind, _stamped(kind, manifest))

    def update(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        manifest, name = _stamped(kind, manifest), manifest["metadata"]["name"]
        if "resourceVersion" not in manifest["metadata"]:  # custom resources insist on one
            version = self._change("GET", kind, name, None)["metadata"]["resourceVersion"]
            manifest["metadata"] = {**manifest["metadata"], "resourceVersion": version}
        return self._change("PUT", kind, name, manifest)

    def patch(self, kind: FrameworkVersion, name: str, changes: Manifest) -> Manifest:
        return self._change("PATCH", kind, name, changes)

    def delete(self, kind: FrameworkVersion, name: str) -> None:
        body = {"propagationPolicy": "Background"}
        self._api.request("DELETE", self._api.path(kind, name), body, missing_ok=True)

    def _change(self, method: str, kind: FrameworkVersion, name: str, body: object) -> Manifest:
        try:
            changed = self._api.request(method, self._api.path(kind, name), body, missing_ok=True)
        except lazy.api.ApiError as error:
            raise UnavailableError(str(error)) if error.status == 409 else error from None
        if changed is None:
            raise NotFoundError(f"no {kind.framework} is named {name!r}")
        return dict(changed)

    def owner_reference(self, job: Job) -> Mapping[str, Any] | None:
        return self._owners.get(names.attempt_name(job))

    # For gang and queue plugins

    def labels(self, job: Job | None = None) -> dict[str, str]:
        """What marks an object as this home's, and as that attempt's."""
        home = self.context.home_id
        return lazy.manifests.attempt_labels(home, job) if job else {names.HOME_LABEL: home}

    def metadata(self, job: Job) -> Manifest:
        """Labels, namespace and owner for an object that goes with the attempt."""
        owner = self.owner_reference(job)
        found = {"namespace": self._known_namespace(), "ownerReferences": owner and [dict(owner)]}
        return {"labels": self.labels(job), **{key: value for key, value in found.items() if value}}

    def _known_namespace(self) -> str | None:
        with contextlib.suppress(InputError):  # a dry run needs no kubeconfig
            return self._target.namespace
        return self.options.namespace

    def priority_class(self, job: Job) -> str | None:
        return lazy.manifests.priority_class(self.options, job)

    def pod_spec(self, job: Job, pod: Pod) -> Manifest:
        """Offline: the spec that the scheduler will see, patches and sidecars included."""
        return dict(self._manifests(job, None).pod(pod, 0)["spec"])

    def admitted_spec(self, job: Job, pod: Pod) -> Manifest:
        """As `pod_spec`, with what the cluster's admission adds. It is a dry run.

        `UnavailableError` while the quota is full. Creation reports any other refusal.
        """
        manifest = self._manifests(job, None).pod(pod, 0)
        try:
            path, query = self._api.path(names.POD), {"dryRun": "All"}
            return dict(self._api.request("POST", path, manifest, query)["spec"])
        except lazy.api.ApiError as error:
            if why := lazy.launch.quota_refusal(error):
                raise UnavailableError(why) from None
            return dict(manifest["spec"])

    def requests(self, job: Job, pods: Sequence[Pod]) -> Resources:
        """What the scheduler will count for these pods."""
        gpu = self.options.gpu_resource
        samples = {pod.role: pod for pod in pods}
        each = {
            role: lazy.nodes.pod_request(self.pod_spec(job, pod), gpu)
            for role, pod in samples.items()
        }
        return sum((each[pod.role] for pod in pods), Resources())

    def quantities(self, resources: Resources) -> dict[str, str]:
        """As a manifest gives them."""
        return lazy.manifests.quantities(self.options, resources)

    def denied(
        self, kind: FrameworkVersion, verbs: Sequence[str], *, everywhere: bool = False
    ) -> Sequence[str]:
        """The verbs that are not permitted. `InputError` if the cluster has no such kind."""
        return lazy.checks.denied(self._api, kind, verbs, everywhere=everywhere)

    def watched(
        self, listener_type: ListenerType, kind: FrameworkVersion, name: str, job_id: str = ""
    ) -> Manifest | None:
        """As `get`, but from a watch of the kind, which also notifies such listeners from now on.

        A `job` object must carry `labels(job)` and be named after the job, or given `job_id`.
        """
        self._watches.add(kind, listener_type, {} if listener_type == "queue" else self.labels())
        watching = self._watches.running(kind)
        found = watching[0].objects(job_id or name).get(name) if watching else None
        return copy.deepcopy(found) or self.get(kind, name)

    def watch_cluster(
        self,
        kind: FrameworkVersion,
        fields: str,
        digest: Callable[[Manifest], Manifest],
        changed: Callable[[str], None],
        stop: threading.Event,
    ) -> Callable[[str], Manifest | None]:
        """Watch what matches `fields` in all namespaces, and give `changed` each uid that changes.

        Returns a lookup from uid to `digest`. It raises `UnavailableError` while out of date.
        """
        timeout = self.options.watch_timeout
        informer = lazy.informer.Informer(
            self._api, kind, {"fieldSelector": fields}, timeout, changed, digest=digest
        )
        informer.start(stop)
        return lambda uid: next(iter(informer.objects(uid).values()), None)

    # For job plugins that hand off to an operator

    def pod_templates(
        self, job: Job, pods: Sequence[Pod], container: str, *, dry_run: bool
    ) -> dict[str, Manifest]:
        """By role, from one pod of each. Unless dry, all that the templates refer to now exists.

        Every replica of a role gets that pod's files. `release` removes all that this has made.
        """
        chunks = int(job.snapshot is not None)
        if not dry_run:
            self.allot(job, dict.fromkeys(job.sizes, ()))
            self._launcher.create_files(job, self._manifests(job, None), pods)
            chunks = self._launcher.upload(job, self._manifests(job, None))
            self._planner.record_claim(job, self._claim(job.spec))
        # The operator ends its pods itself, so none can be held or sent files.
        plan = lazy.output_pods.Plan(can_exec=False)
        manifests = self._manifests(replace(job, dependencies=()), None, plan)
        return {pod.role: manifests.template(pod, chunks, container) for pod in pods}

    def user_metadata(self, job: Job) -> Manifest:
        """The job's own labels and annotations, made valid."""
        return lazy.manifests.user_metadata(job.spec.labels, job.spec.annotations)

    def operated_pods(
        self, container: str, pod_name: Callable[[Job, str, int], str]
    ) -> lazy.operated.OperatedPods:
        """The pods that are made from those templates."""
        with self._lock:
            if container not in self._log_apis:
                api = lazy.operated.ContainerApi(self._api.target, self.options.request_timeout)
                api.container, self._log_apis[container] = container, api
        return lazy.operated.OperatedPods(
            self._log_apis[container],
            self._logs,
            self.context.log_max_size,
            self.labels,
            lambda: self._watches.running(names.POD),
            pod_name,
        )

    # Listeners

    def start_listener(self, listener_type: ListenerType, stop: threading.Event) -> None:
        self._watches.start(listener_type, stop)

    def _informer(
        self, kind: FrameworkVersion, labels: Mapping[str, str], changed: Callable[[str], None]
    ) -> lazy.informer.Informer:
        query, timeout = {"labelSelector": names.selector(labels)}, self.options.watch_timeout
        return lazy.informer.Informer(
            self._api, kind, query, timeout, changed, self._logs.reconnect
        )

    def _expect(self, pod: Manifest) -> None:
        if watching := self._watches.running(names.POD):
            watching[0].expect(pod)

    # Replicas

    def validate(self, spec: JobSpec) -> Sequence[str]:
        lazy.checks.check_job(self.options, spec)
        if not self._is_handed_off(spec):
            return ()
        warnings = []
        if spec.after or spec.after_any:
            warnings.append("the operator's pods do not get OARLOCK_INPUT_DIR")
        if not self._claim(spec):
            if spec.outputs:
                message = "cannot come home from the operator's pods; set an output_claim"
                raise InputError(message, field="outputs")
            if spec.max_restarts or spec.elastic_role:
                unset = "OARLOCK_OUTPUT_DIR is not set for checkpoints in the operator's pods"
                warnings.append(f"there is no output_claim, so {unset}")
        return warnings

    def snapshot_limit(self) -> int:
        return self.options.snapshot_limit

    def _manifests(
        self, job: Job, namespace: str | None, plan: lazy.output_pods.Plan | None = None
    ) -> lazy.manifests.Manifests:
        home, owner = self.context.home_id, self.owner_reference(job)
        return lazy.manifests.Manifests(self.options, home, namespace, job, owner, plan)

    def allot(
        self, job: Job, ports: Mapping[str, Sequence[str]], *, dry_run: bool = False
    ) -> Mapping[str, Address]:
        if not dry_run:
            self._launcher.wait_turn(job)
        if not dry_run and self.owner_reference(job) is None:
            metadata = self._launcher.create_owner(job, self._manifests(job, None))["metadata"]
            owner = {"apiVersion": "v1", "kind": "ConfigMap", "controller": True}
            self._owners[metadata["name"]] = owner | {key: metadata[key] for key in ("name", "uid")}
        numbers = {
            role: {port: n for n, port in enumerate(ports[role], _FIRST_PORT)} for role in job.sizes
        }
        return {
            f"{role}-{index}": Address(names.address(job, role, index), numbers[role])
            for role, index in job.members()
        }

    def render_pods(self, job: Job, pods: Sequence[Pod]) -> Sequence[Manifest]:
        mounted = None
        with contextlib.suppress(InputError):  # a dry run needs no kubeconfig
            mounted = lazy.outputs.input_claim(job, self.cluster_id()) if job.dependencies else None
        plan = lazy.output_pods.Plan(input_claim=mounted)
        manifests = self._manifests(job, self._known_namespace(), plan)
        objects = [manifests.owner(), manifests.service(), *manifests.files(pods)]
        if lazy.launch.needs_secret(job, pods):
            objects.append(manifests.secret(pods, job.placeholder("secret")))
        return [*objects, *(manifests.pod(pod, int(job.snapshot is not None)) for pod in pods)]

    def create_pods(self, job: Job, pods: Sequence[Pod]) -> None:
        plan = self._planner.settle(job, self._claim(job.spec))
        self._launcher.launch(job, self._manifests(job, None, plan), pods)

    def list_pods(self, job: Job) -> Sequence[ReplicaState]:
        return self._replicas.observe(job)

    def update_pods(self, job: Job) -> None:
        self._replicas.relabel(job)

    def stop_pods(self, job: Job, *, force: bool = False) -> None:
        self._replicas.stop(job, force=force)

    def release(self, job: Job) -> None:
        """Each kind is deleted by name or label, so nothing waits for the garbage collector."""
        self._replicas.forget(job)
        self._launcher.delete_pods(self.labels(job))
        self.delete(names.SERVICE, names.attempt_name(job))
        self._launcher.delete_secret(job)
        lazy.readers.delete_ended(self._api, self.labels())
        query = {"labelSelector": names.selector(self.labels(job))}
        self._api.request("DELETE", self._api.path(names.CONFIG_MAP), query=query)
        self._launcher.forget(job)
        self._planner.forget(job)
        if job.folder.is_dir():  # so that its outputs can be read without the cluster
            lazy.records.write(lazy.records.attempt_folder(job) / "released", True)
        self._owners.pop(names.attempt_name(job), None)

    def read_log(self, job: Job, request: LogRequest) -> LogPage:
        log = lazy.replicas.log_copy(self.context, job, request.replica)
        with contextlib.suppress(OarlockError):  # what is saved is still worth reading
            if self._logs.is_stale(log, trust_follower=True):
                self._logs.refresh(self._api, log)
        return LogFile(log.folder).read(request)

    def last_output_at(self, job: Job) -> float | None:
        logs = [
            lazy.replicas.log_copy(self.context, job, f"{role}-{index}")
            for role, index in job.members()
        ]

        def written(log: lazy.logs.LogCopy) -> float:
            return LogFile(log.folder).last_written() or 0.0

        # A dead connection is silent too, so ask the cluster before the job is called stalled.
        newest = max(map(written, logs))
        for log in logs:
            due = time.time() + 1 >= newest + (job.spec.stall_timeout or 0)
            if due and self._logs.is_stale(log, trust_follower=False):
                self._logs.refresh(self._api, log)
                newest = max(newest, written(log))
        return newest or None

    # Outputs and inputs

    def _claim(self, spec: JobSpec) -> str | None:
        return job_options(spec).output_claim or self.options.output_claim

    def _is_handed_off(self, spec: JobSpec) -> bool:
        return (self.options.operator, spec.framework) in names.OPERATOR_KINDS

    def _can_exec(self) -> bool:
        if time.monotonic() >= self._exec_until:
            try:
                if lazy.checks.exec_denied(self._api):
                    return False
            except lazy.api.ApiError:  # they may not even ask
                return False
            self._exec_until = time.monotonic() + _PERMISSION_SECONDS
        return True

    def output_dir(self, job: Job) -> str | None:
        kept = self._claim(job.spec) or not self._is_handed_off(job.spec)
        return names.OUTPUT_DIR if kept else None

    def output_location(self, job: Job) -> str | None:
        if job.output_dir and (claim := self._claim(job.spec)):
            return f"folder {job.output_of or job.id} on volume claim {claim}"
        return job.output_dir and str(job.output_folder)

    def input_dir(self, job: Job) -> str | None:
        return names.INPUT_DIR

    def launch_warnings(self, job: Job) -> Sequence[str]:
        plan = lazy.records.plan(job)
        return [plan.notice] if plan and plan.notice else []

    def keep_outputs(self, job: Job) -> Sequence[str]:
        self._transfers.finish(job)

        def in_snapshot(role: str) -> bool:
            return lazy.output_pods.runs_in_snapshot(job, pod_options(self.options, job.spec, role))

        return lazy.outputs.Keeper(job, self._claim(job.spec), in_snapshot).keep()

    def read_files(self, job: Job, path: str) -> Iterator[bytes]:
        claim = self._claim(job.spec)
        reader = partial(self._reader, job, claim) if claim else None
        return lazy.reading.Reading(job, path, lambda: self._api, self.labels(job), reader).chunks()

    def _reader(
        self, job: Job, claim: str
    ) -> contextlib.AbstractContextManager[tuple[lazy.exec.Container, str]]:
        if not self._can_exec():
            where = self.output_location(job)
            raise OarlockError(f"cannot read {where}, as {lazy.exec.NOT_PERMITTED}")
        return self._readers.reading(job, claim, self._manifests(job, None).helper())


def _stamped(kind: FrameworkVersion, manifest: Manifest) -> Manifest:
    return {**manifest, "apiVersion": kind.api_version, "kind": kind.framework}
