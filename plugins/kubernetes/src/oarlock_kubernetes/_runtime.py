"""The Kubernetes side of the runtime contract."""

from __future__ import annotations

import contextlib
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
    FileEntry,
    FrameworkVersion,
    InputError,
    Job,
    JobSpec,
    JobType,
    LogFile,
    LogPage,
    LogRequest,
    Manifest,
    OarlockError,
    Pod,
    PodProcess,
    QuotaSummary,
    ReplicaState,
    Resources,
    RuntimeContext,
    Submitter,
)
from oarlock_kubernetes import _grants
from oarlock_kubernetes import _lazy as lazy
from oarlock_kubernetes import _names as names
from oarlock_kubernetes._cluster import ClusterClient
from oarlock_kubernetes._options import (
    JobOptions,
    KubernetesOptions,
    PodOptions,
    job_options,
    pod_options,
)

# A cluster that is slower than this to answer does not hold up a submission.
_SUBMISSION_SECONDS = 5.0
_PERMISSION_SECONDS = 30.0


class KubernetesRuntime(ClusterClient):
    """An attempt is bare pods and a headless Service, owned by one ConfigMap.

    Beyond the contract, it has all that `ClusterClient` offers gang and queue plugins. For a job
    plugin that hands off to an operator, it has `pod_templates`, `user_metadata` and
    `operated_pods`.
    """

    name = "kubernetes"
    options_model = KubernetesOptions
    job_options_model = JobOptions
    role_options_model = PodOptions
    gang_schedulers = ("placement", "none")
    ships_code = True
    capabilities = (
        *("files", "secret", "timeout", "grace_period", "outputs", "isolation"),
        *("exec", "attach", "usage", "warn_signal"),
    )
    grant = ""
    grants = _grants.GRANTS
    option_grants = _grants.OPTIONS

    def __init__(self, context: RuntimeContext, options: BaseModel | None = None) -> None:
        super().__init__(context, options)
        self._lock = threading.Lock()
        self._exec_until = 0.0
        self._checkers: dict[lazy.kubeconfig.Target, lazy.dry_runs.Checker] = {}
        self._host_ports: dict[str, range | None] = {}
        self._log_apis: dict[str, lazy.operated.ContainerApi] = {}

    @classmethod
    def check_grants(cls, table: Mapping[str, Any], submitter: Submitter) -> None:
        if submitter.runtime_type != "local":  # they are ignored there, and one file runs on both
            super().check_grants(table, submitter)
            _grants.check_values(table, submitter)

    @cached_property
    def _launcher(self) -> lazy.launch.Launcher:
        made = lazy.launch.Launcher(
            self._api, self.options.code_budget, self._expect, self.attempt_secret
        )
        return self._only("_launcher", made)

    @cached_property
    def _replicas(self) -> lazy.replicas.Replicas:
        watching = partial(self._watches.running, names.POD)
        made = lazy.replicas.Replicas(
            self._api, self.context, self.options, self._logs, self._transfers, watching
        )
        return self._only("_replicas", made)

    @cached_property
    def _services(self) -> lazy.services.Services:
        return lazy.services.Services(
            self._api, self._watches, self.labels(), lambda j: self._manifests(j, None).service()
        )

    @cached_property
    def _transfers(self) -> lazy.transfers.Transfers:
        made = lazy.transfers.Transfers(self._api, self.options, partial(self.notify, "task"))
        return self._only("_transfers", made)

    @cached_property
    def _planner(self) -> lazy.outputs.Planner:
        target = self._api.target
        made = lazy.outputs.Planner(self._can_exec, f"{target.server}/{target.namespace}")
        return self._only("_planner", made)

    @cached_property
    def _readers(self) -> lazy.readers.Readers:
        return self._only("_readers", lazy.readers.Readers(self._api, self.labels(), self.options))

    @cached_property
    def _entrance(self) -> lazy.entering.Entrance:
        return lazy.entering.Entrance(self._api, self.options, self.context)

    # Identity

    def cluster(self) -> str:
        return f"namespace {self._target.namespace} of {self._target.server}"

    def cluster_id(self) -> str:
        return f"{self._target.server}/{self._target.namespace}"

    def cluster_name(self) -> str:
        return self._target.context or "in-cluster"

    def job_framework_version(self, job_type: JobType, framework: str) -> FrameworkVersion:
        handed_off = names.OPERATOR_KINDS.get((self.options.operator or "", framework))
        return handed_off or FrameworkVersion(framework)

    def get_job_type_framework(self, kind: FrameworkVersion) -> tuple[JobType, str]:
        frameworks = {known: framework for (_, framework), known in names.OPERATOR_KINDS.items()}
        return "distributed", frameworks.get(kind, kind.framework)

    def diagnose(self) -> Sequence[Check]:
        self._api.keep_shell()  # for jobs whose login has lapsed
        return [
            *lazy.checks.diagnose(self._api),
            lazy.dry_runs.diagnose(self._api, self.options, self.context.home_id),
            *lazy.checks.diagnose_operator(self._api, self.options),
        ]

    def close(self) -> None:
        if "_readers" in vars(self):
            self._readers.close()
        for checker in self._checkers.values():
            checker.close()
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
        admission, templates = self._admission(job), {}
        for pod in pods:
            manifest = manifests.operated_pod(pod, chunks)
            if not dry_run:
                with contextlib.suppress(lazy.api.ApiError):  # the operator reports a refusal
                    admission.dry_run(self._api, manifest)
            templates[pod.role] = lazy.manifests.template(admission.fitted(manifest), container)
        return templates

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

    # Replicas

    def validate(self, spec: JobSpec) -> Sequence[str]:
        lazy.checks.check_job(self.options, spec)
        if not self._is_handed_off(spec):
            return ()
        if "oarlock/stdin" in spec.annotations:
            raise InputError("cannot give input to the operator's pods", field="-i")
        warnings = []
        if spec.warn_signal:
            warnings.append("the operator's pods get the warn_signal before every stop")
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

    def check_submission(self, job: Job, rendered: Sequence[Manifest]) -> Sequence[str]:
        target = self._resolve()  # a long-lived client's user may have switched context
        if target not in self._checkers:
            api = lazy.api.Api(target, min(self._api.timeout, _SUBMISSION_SECONDS))
            if target == self._target:
                api.login = self._api.login  # or its plugin might prompt again
            self._checkers[target] = lazy.dry_runs.Checker(api, self.options)
        return self._checkers[target].check(job, rendered, handed_off=self._is_handed_off(job.spec))

    def snapshot_limit(self) -> int:
        return self.options.snapshot_limit

    def allot(
        self, job: Job, ports: Mapping[str, Sequence[str]], *, dry_run: bool = False
    ) -> Mapping[str, Address]:
        wanted, name = lazy.ports.Ports(self.options, job, ports), names.attempt_name(job)
        if dry_run:
            return wanted.addresses(wanted.choose(()) if wanted.count else 0)
        self._launcher.wait_turn(job)
        if name not in self._owners or (wanted.count and not self._host_ports.get(name)):
            owner = self._launcher.create_owner(job, self._manifests(job, None), wanted)
            self._owners[name] = names.owner_reference(owner)
            self._host_ports[name] = lazy.ports.recorded(owner)
        return wanted.addresses((self._host_ports.get(name) or range(0)).start)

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
        if job.stdin:
            self._entrance.check_attach(job)
        plan = self._planner.settle(job, self._claim(job.spec))
        self._launcher.launch(job, self._manifests(job, None, plan), pods, self._admission(job))

    def list_pods(self, job: Job) -> Sequence[ReplicaState]:
        found = self._replicas.observe(job)
        if job.launched and any(replica.live for replica in found):
            self._services.repair(job)
        return found

    def has_allocated(self, job: Job) -> bool:
        return lazy.records.read(lazy.records.reached(job)) is not False or bool(
            lazy.records.created(job)
        )

    def update_pods(self, job: Job) -> None:
        self._replicas.relabel(job)

    def stop_pods(self, job: Job, *, force: bool = False) -> None:
        self._replicas.stop(job, force=force)

    def release(self, job: Job) -> None:
        """Each kind is deleted by name or label, so nothing waits for the garbage collector."""
        self._replicas.forget(job)
        self._launcher.remove_ended_pods(self.labels(job))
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
        self._host_ports.pop(names.attempt_name(job), None)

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
        return self._logs.last_output_at(lambda: self._api, logs, job.spec.stall_timeout)

    # Inside a running replica

    def exec_in_pod(
        self,
        job: Job,
        replica: str,
        command: Sequence[str],
        terminal: tuple[int, int] | None = None,
    ) -> PodProcess:
        return self._entrance.exec(job, replica, command, terminal)

    def attach_to_pod(self, job: Job, terminal: tuple[int, int] | None = None) -> PodProcess:
        return self._entrance.attach(job, terminal)

    def run_in_pods(
        self, job: Job, replicas: Sequence[str], script: str, timeout: float
    ) -> Mapping[str, str | OarlockError]:
        return super().run_in_pods(
            job, replicas, lazy.inside_scripts.OWN_PROCESSES + script, timeout
        )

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
        return self._reading(job, path).chunks()

    def list_files(self, job: Job, path: str, limit: int) -> Sequence[FileEntry]:
        return self._reading(job, path).entries(limit)

    def _reading(self, job: Job, path: str) -> lazy.reading.Reading:
        claim = self._claim(job.spec)
        reader = partial(self._reader, job, claim) if claim else None
        return lazy.reading.Reading(job, path, lambda: self._api, self.labels(job), reader)

    def _reader(
        self, job: Job, claim: str
    ) -> contextlib.AbstractContextManager[tuple[lazy.exec.Container, str]]:
        if not self._can_exec():
            where = self.output_location(job)
            raise OarlockError(f"cannot read {where}, as {lazy.exec.NOT_PERMITTED}")
        return self._readers.reading(job, claim, self._manifests(job, None).helper())
