"""Fits pods to what their namespace demands.

Most users may read neither their Namespace nor the policies that apply to it. So a pod is sent as
it is, and each refusal that names something that Oarlock can give changes the next try.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from oarlock import FrameworkVersion, InputError, JobSpec, Manifest
from oarlock_kubernetes import _claim_folder as claim_folder
from oarlock_kubernetes import _limit_ranges as limit_ranges
from oarlock_kubernetes import _pod_security as pod_security
from oarlock_kubernetes import _quotas as quotas
from oarlock_kubernetes._api import Api, ApiError
from oarlock_kubernetes._manifests import DO_NOT_DISRUPT
from oarlock_kubernetes._options import KubernetesOptions, job_options

_KUEUE = "kueue.x-k8s.io/"


@dataclass(frozen=True, kw_only=True)
class _Demands:
    restricted: bool = False
    no_root: bool = False
    evictable: bool = False
    rules: Mapping[str, limit_ranges.Rule] = field(default_factory=dict)


_NONE = _Demands()


class Admission:
    """For the pods of one job. What one pod has met, the later ones of its role start with."""

    def __init__(self, options: KubernetesOptions, spec: JobSpec) -> None:
        self._options = options
        self._own_claim = bool(job_options(spec).output_claim)
        self._demands: dict[str | None, _Demands] = {}

    def send(self, pod: Manifest, post: Callable[[Manifest], Manifest]) -> Manifest:
        """The reply of `post` to the first version that is accepted, or else its last error."""
        demands = self._demands.get(role_of(pod), _NONE)
        while True:
            try:
                return post(self._fit(pod, demands))
            except ApiError as error:
                refused = error.status in (400, 403, 422) and not quotas.quota_refusal(error)
                if not refused or (further := self._learn(pod, demands, str(error))) is None:
                    raise
                demands = self._demands[role_of(pod)] = further

    def dry_run(self, api: Api, pod: Manifest) -> Manifest:
        """The pod as the server would store it."""
        return self.send(pod, lambda fitted: dry_run(api, fitted))

    def fitted(self, pod: Manifest) -> Manifest:
        """With all that has been learnt so far."""
        return self._fit(pod, self._demands.get(role_of(pod), _NONE))

    def _fit(self, pod: Manifest, demands: _Demands) -> Manifest:
        spec, metadata = pod["spec"], pod["metadata"]
        forbidden = spec.get("securityContext", {}).get("runAsNonRoot") or self._bars_root(spec)
        if demands.no_root or forbidden:
            spec = claim_folder.without_root(spec, self._image_for_claim(spec))
        if demands.restricted:
            spec = pod_security.restricted(spec)
        if demands.rules:
            spec = limit_ranges.within(spec, demands.rules)
        if demands.evictable:
            given = metadata.get("annotations", {}).items()
            kept = {key: value for key, value in given if DO_NOT_DISRUPT.get(key) != value}
            metadata = {**metadata, "annotations": kept}
        return {**pod, "metadata": metadata, "spec": spec}

    def _bars_root(self, spec: Manifest) -> bool:
        """The runtime's own securityContext holds for all code in an image that the job chose."""
        patch = self._options.pods.pod_patch.get("spec") or {}
        parts = (patch, *(patch.get("containers") or ()))
        image = (claim_folder.container_of(spec) or {}).get("image")
        trusted = image in (self._options.image, self._options.pods.init_image) and image
        return not trusted and any(part.get("securityContext") for part in parts)

    def _image_for_claim(self, spec: Manifest) -> str | None:
        """A server's users may be barred from mounting the runtime's claim in their own images."""
        image: str | None = (claim_folder.container_of(spec) or {}).get("image")
        trusted = self._own_claim or image == self._options.image
        return image if trusted else self._options.pods.init_image

    def _learn(self, pod: Manifest, demands: _Demands, refusal: str) -> _Demands | None:
        """None if nothing would change the pod. Nothing is ever unlearnt, so the tries end."""
        refused = self._fit(pod, demands)
        if pod_security.is_demanded(refusal):
            gentle = replace(demands, no_root=True)
            # A policy other than Pod Security may have minded only Oarlock's own container.
            enough = "PodSecurity" not in refusal and self._fit(pod, gentle) != refused
            demands = replace(gentle, restricted=demands.restricted or not enough)
        if any(key in refusal for key in DO_NOT_DISRUPT):
            demands = replace(demands, evictable=True)
        try:
            for name, changes in limit_ranges.remedies(refusal):
                before = self._fit(pod, demands)
                for change in changes:
                    rule = limit_ranges.tightened(demands.rules.get(name), change)
                    demands = replace(demands, rules={**demands.rules, name: rule})
                    if self._fit(pod, demands) != before:
                        break
        except InputError:  # a patch has an amount that is no quantity
            return None
        if self._fit(pod, demands) == refused:
            demands = replace(demands, no_root=True)
        return None if self._fit(pod, demands) == refused else demands


def role_of(pod: Manifest) -> str | None:
    role: str | None = pod["metadata"].get("labels", {}).get("oarlock/role")
    return role


def dry_run(api: Api, manifest: Manifest) -> Manifest:
    kind = FrameworkVersion(manifest["kind"], manifest["apiVersion"])
    body = {**manifest, "metadata": {**manifest["metadata"], "namespace": api.target.namespace}}
    return dict(api.request("POST", api.path(kind), body, {"dryRun": "All"}))


def split_by_kueue(admitted: Manifest) -> str | None:
    """Why a gang of such pods cannot run, if Kueue's webhook has taken this one by itself."""
    metadata = admitted["metadata"]
    labels, managed = metadata.get("labels", {}), f"{_KUEUE}managed"
    taken = labels.get(managed) == "true" or managed in metadata.get("finalizers", ())
    if not taken or f"{_KUEUE}pod-group-name" in labels | metadata.get("annotations", {}):
        return None
    queue = labels.get(f"{_KUEUE}queue-name")
    return (
        f"Kueue admits each pod alone{f' to the LocalQueue {queue}' if queue else ''}, so part of "
        'a gang could hold resources and wait for ever; set gang_scheduler = "kueue" on the runtime'
    )
