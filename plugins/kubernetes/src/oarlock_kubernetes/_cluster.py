"""The half of the runtime that reaches a cluster's objects, and lends them to other plugins."""

from __future__ import annotations

import builtins
import contextlib
import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel

from oarlock import (
    FrameworkVersion,
    InputError,
    Job,
    ListenerType,
    Manifest,
    NotFoundError,
    Pod,
    Resources,
    RuntimeClient,
    RuntimeContext,
    UnavailableError,
)
from oarlock_kubernetes import _lazy as lazy
from oarlock_kubernetes import _names as names
from oarlock_kubernetes._options import (
    KubernetesOptions,
)

_T = TypeVar("_T")


class ClusterClient(RuntimeClient):
    """Beyond the contract, it offers gang and queue plugins `watched`, `watch_cluster`, `labels`,
    `metadata`, `priority_class`, `pod_spec`, `admitted_spec`, `dry_run_pod`, `requests`,
    `quantities` and `denied`.
    """

    options: KubernetesOptions

    def __init__(self, context: RuntimeContext, options: BaseModel | None = None) -> None:
        super().__init__(context, options)
        self._logs = lazy.followers.LogCopier()
        self._owners: dict[str, Manifest] = {}
        self._watches = lazy.watches.Watches(self._informer, self.notify)
        self._watches.add(names.POD, "task", self.labels())
        self._watches.add(names.CONFIG_MAP, "job", self.labels() | {names.PART_LABEL: "owner"})

    def _only(self, name: str, made: _T) -> _T:
        """For a cached property with state. Two threads may make it at once; both get the first."""
        kept: _T = vars(self).setdefault(name, made)
        return kept

    @cached_property
    def _target(self) -> lazy.kubeconfig.Target:
        return self._resolve()

    def _resolve(self) -> lazy.kubeconfig.Target:
        target = lazy.kubeconfig.resolve(self.options, self.context.config_dir)
        return replace(target, shells=self.context.plugin_folder / "kubernetes-logins")

    @cached_property
    def _api(self) -> lazy.api.Api:
        try:
            return self._only("_api", lazy.api.Api(self._target, self.options.request_timeout))
        except InputError as error:  # a job that is already stored must wait for the file
            raise UnavailableError(str(error)) from None

    def pinned_options(self) -> dict[str, Any]:
        # Read afresh: a long-lived client's user may have switched context since.
        target, timeout = self._resolve(), self.options.request_timeout
        api = self._api if target == self._target else lazy.api.Api(target, timeout)
        return {**target.as_options(api.keep_shell()), "output_claim": self.options.output_claim}

    def _manifests(
        self, job: Job, namespace: str | None, plan: lazy.output_pods.Plan | None = None
    ) -> lazy.manifests.Manifests:
        home, owner = self.context.home_id, self.owner_reference(job)
        return lazy.manifests.Manifests(self.options, home, namespace, job, owner, plan)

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
        """The PriorityClass for the job's pods, or None if there is none."""
        return lazy.manifests.priority_class(self.options, job)

    def pod_spec(self, job: Job, pod: Pod) -> Manifest:
        """Offline: the spec that the scheduler will see, patches and sidecars included."""
        return dict(self._manifests(job, None).pod(pod, 0)["spec"])

    def dry_run_pod(self, job: Job, pod: Pod) -> Manifest | None:
        """The pod as the cluster would store it, or None if it is refused; creation says why.

        `UnavailableError` while the quota is full.
        """
        try:
            return self._admission(job).dry_run(self._api, self._manifests(job, None).pod(pod, 0))
        except lazy.api.ApiError as error:
            if why := lazy.launch.quota_refusal(error):
                raise UnavailableError(why) from None
            return None

    def admitted_spec(self, job: Job, pod: Pod) -> Manifest:
        """As `pod_spec`, with what the cluster's admission adds in `dry_run_pod`."""
        admitted = self.dry_run_pod(job, pod)
        return dict(admitted["spec"]) if admitted else self.pod_spec(job, pod)

    def _admission(self, job: Job) -> lazy.admission.Admission:
        return lazy.admission.Admission(self.options, job.spec)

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
        """The resources, written as a Kubernetes manifest gives them."""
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


def _stamped(kind: FrameworkVersion, manifest: Manifest) -> Manifest:
    return {**manifest, "apiVersion": kind.api_version, "kind": kind.framework}
