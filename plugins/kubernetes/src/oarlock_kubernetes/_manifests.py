"""The objects of one attempt. Pure."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from oarlock import Job, Manifest, Pod
from oarlock_kubernetes import _claim_folder as claim_folder
from oarlock_kubernetes import _inside_pods, _lost_nodes, _scripts
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _settling as settling
from oarlock_kubernetes._containers import Containers, chunk_name, init_resources, nearest
from oarlock_kubernetes._containers import quantities as quantities
from oarlock_kubernetes._files import PodFiles
from oarlock_kubernetes._options import (
    KubernetesOptions,
    Toleration,
    job_options,
    pod_options,
)
from oarlock_kubernetes._output_pods import OutputPod, Plan, literal
from oarlock_kubernetes._patches import merge

USER_KEYS = "oarlock/user-keys"
# An autoscaler that moves one pod to empty a node restarts its whole gang.
DO_NOT_DISRUPT = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
# The kubelet rounds times down to seconds. Were its deadline before the host's, a timeout
# would be taken for a failure, and retried.
_DEADLINE_MARGIN = 2


def attempt_labels(home_id: str, job: Job) -> dict[str, str]:
    return {
        names.HOME_LABEL: home_id,
        names.JOB_LABEL: job.id,
        names.ATTEMPT_LABEL: str(job.attempt),
    }


def priority_class(options: KubernetesOptions, job: Job) -> str | None:
    reached = [
        (least, name)
        for name, least in options.priority_classes.items()
        if least <= job.spec.priority
    ]
    return max(reached)[1] if reached else None


def user_metadata(labels: Mapping[str, str], annotations: Mapping[str, str]) -> Manifest:
    """Made valid, and without the keys that Oarlock relies on."""
    tables = {
        "labels": {names.label_key(k): names.label_value(v) for k, v in labels.items()},
        "annotations": {names.label_key(k): v for k, v in annotations.items()},
    }
    return {
        name: {key: value for key, value in table.items() if not key.startswith("oarlock/")}
        for name, table in tables.items()
    }


def user_keys(job: Job) -> str:
    """Recorded on each pod, so that an update knows which keys to remove."""
    own = user_metadata(job.spec.labels, job.spec.annotations)
    return json.dumps({name: sorted(table) for name, table in own.items() if table})


class Manifests:
    """`owner` is the reference that every other object carries; a dry run has none."""

    def __init__(
        self,
        options: KubernetesOptions,
        home_id: str,
        namespace: str | None,
        job: Job,
        owner: Mapping[str, Any] | None = None,
        plan: Plan | None = None,
    ) -> None:
        self._plan = plan or Plan()
        self._options = options
        self._namespace = namespace
        self._job = job
        self._owners = [dict(owner)] if owner else []
        self.labels = attempt_labels(home_id, job)
        self._claim = job_options(job.spec).output_claim or options.output_claim
        self._host_folder = job_options(job.spec).host_files
        self._layers = {role: pod_options(options, job.spec, role) for role in job.sizes}
        self._outputs = {
            role: OutputPod(job, role, layers, self._plan, claim=bool(self._claim))
            for role, layers in self._layers.items()
        }
        self._user_keys = user_keys(job)
        self._containers = Containers(options, job, self._plan, self._claim)

    def owner(self) -> Manifest:
        return self._object("ConfigMap", names.attempt_name(self._job), "owner")

    def service(self) -> Manifest:
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": self.labels}
        return {**self._object("Service", names.attempt_name(self._job), "service"), "spec": spec}

    def chunk(self, number: int, encoded: str) -> Manifest:
        manifest = self._object("ConfigMap", chunk_name(self._job, number), "code")
        return {**manifest, "immutable": True, "binaryData": {f"{number:04}": encoded}}

    def files(self, pods: Sequence[Pod]) -> list[Manifest]:
        """A ConfigMap for each different set of files."""
        found = (PodFiles(self._job, pod) for pod in pods if pod.files)
        tables = {files.config_map_name: files.public for files in found if files.public}
        return [
            {**self._object("ConfigMap", name, "files"), "immutable": True, "data": data}
            for name, data in tables.items()
        ]

    def secret(self, pods: Sequence[Pod], value: str) -> Manifest:
        """The Secret of pods that mention the attempt's secret, which is `value`."""
        placeholder = self._job.placeholder("secret")
        data = {
            key: text.replace(placeholder, value)
            for pod in pods
            for key, text in PodFiles(self._job, pod).secret_data().items()
        }
        manifest = self._object("Secret", names.attempt_name(self._job), "secret")
        return {**manifest, "immutable": True, "stringData": data}

    def pod(self, pod: Pod, chunks: int) -> Manifest:
        job, manifest = self._job, self._patched(pod, chunks)
        supervised = _is_supervised(manifest["spec"])
        if job.output_dir or self._plan.sends:
            self._outputs[pod.role].amend(manifest, supervised=supervised)
        _inside_pods.amend(self._options, job, pod, manifest, supervised=supervised)
        _lost_nodes.tolerate(manifest["spec"], self._options.node_lost_timeout)
        if job.output_dir and self._claim:
            self._open_folder(manifest["spec"], pod.role, supervised=supervised)
        settling.share_code(manifest["spec"])
        settling.hide_gpus(manifest, self._options.gpu_resource)
        return manifest

    def _open_folder(self, spec: Manifest, role: str, *, supervised: bool) -> None:
        """Unless the pod has done without a shell so far, and its image may have none."""
        main, image = settling.main_of(spec), nearest(self._layers[role], "init_image")
        has_init = any(init["name"] == names.INIT for init in spec.get("initContainers", ()))
        if supervised or image or has_init:
            like = {"image": image or main["image"], "resources": init_resources(main)}
            if not image and "imagePullPolicy" in main:
                like["imagePullPolicy"] = main["imagePullPolicy"]
            claim_folder.add(spec, like)

    def _patched(self, pod: Pod, chunks: int) -> Manifest:
        job, layers = self._job, self._layers[pod.role]
        files = PodFiles(job, pod)
        pod = files.pod
        grace_period = job.spec.grace_period if pod.grace_period is None else pod.grace_period
        spec: Manifest = {
            "restartPolicy": "Never",
            "hostname": names.hostname(pod.role, pod.index),
            "subdomain": names.attempt_name(job),
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": max(1, math.ceil(grace_period)),
            "activeDeadlineSeconds": None
            if job.time_left is None
            else math.ceil(job.time_left) + _DEADLINE_MARGIN,
            "schedulerName": pod.scheduler_name,
            "priorityClassName": priority_class(self._options, job),
            "serviceAccountName": nearest(layers, "service_account"),
            "imagePullSecrets": [{"name": n} for layer in layers for n in layer.pull_secrets],
            "nodeSelector": {k: v for layer in layers for k, v in layer.node_selector.items()},
            "tolerations": [_toleration(t) for layer in layers for t in layer.tolerations],
            **self._containers.of(files, layers, chunks),
        }
        own = user_metadata(pod.labels, pod.annotations)
        manifest: Manifest = {
            "metadata": {
                "labels": names.MESH_LABELS | own["labels"],
                "annotations": names.MESH_ANNOTATIONS | DO_NOT_DISRUPT | own["annotations"],
            },
            "spec": {key: value for key, value in spec.items() if value not in (None, [], {})},
        }
        if self._host_folder:
            manifest = merge(manifest, self._host_files)
        if pod.files:
            manifest = merge(manifest, files.patch())
        if pod.sitecustomize and _is_supervised(spec):  # nothing else would put it on the path
            manifest = merge(manifest, _sitecustomize(pod))
        for layer in layers:
            manifest = merge(manifest, layer.pod_patch) if layer.pod_patch else manifest
        return self._finish(manifest, pod, spec)

    @cached_property
    def _host_files(self) -> Manifest:
        """A patch. The lists travel as annotations, so they need no object and no shell."""
        job, annotations, items = self._job, {}, []
        for number, (role, size) in enumerate(job.sizes.items()):
            key = f"oarlock/hosts-{number}"
            annotations[key] = "\n".join(names.address(job, role, index) for index in range(size))
            items += [
                {
                    "path": f"{name}.host",
                    "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"},
                }
                for name in dict.fromkeys([role, role.replace("-", "_")])
            ]
        mount = {"name": "oarlock-hosts", "mountPath": self._host_folder}
        spec = {
            "volumes": [{"name": mount["name"], "downwardAPI": {"items": items}}],
            "containers": [{"name": names.MAIN, "volumeMounts": [mount]}],
        }
        return {"metadata": {"annotations": annotations}, "spec": spec}

    def operated_pod(self, pod: Pod, chunks: int) -> Manifest:
        """As an operator would make it. Its peers' names may resolve only once they run."""
        self._containers.peers = []
        return self.pod(replace(pod, sitecustomize=""), chunks)

    def helper(self) -> Manifest:
        """The spec of a pod with a shell, and with the settings of the job's first role."""
        role = next(iter(self._job.sizes))
        own = self._job.spec.roles[role].image or self._job.spec.image
        image = nearest(self._layers[role], "init_image") or own
        pod = Pod(role=role, index=0, command=(), env={}, image=image)
        spec = self._patched(pod, 0)["spec"]
        return {**spec, "containers": [settling.main_of(spec)]}

    def _finish(self, manifest: Manifest, pod: Pod, original: Manifest) -> Manifest:
        """Put back what a patch may not change, because the host finds and judges pods by it."""
        identity = self._object("Pod", names.pod_name(self._job, pod.role, pod.index), "replica")
        metadata, spec = identity["metadata"], manifest["spec"]
        metadata["labels"] |= {
            "oarlock/role": names.label_value(pod.role),
            "oarlock/index": str(pod.index),
        }
        metadata["annotations"] = {"oarlock/user": self._job.user, USER_KEYS: self._user_keys}
        if owners := [
            *self._owners,
            *(dict(o) for o in pod.owner_references if o not in self._owners),
        ]:
            metadata["ownerReferences"] = owners
        spec |= {key: original[key] for key in ("restartPolicy", "hostname", "subdomain")}
        if pod.scheduler_name:
            spec["schedulerName"] = pod.scheduler_name
        if pod.node:
            term = {
                "matchFields": [{"key": "metadata.name", "operator": "In", "values": [pod.node]}]
            }
            required = {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}
            }
            spec = merge(spec, {"affinity": {"nodeAffinity": required}})
        settling.settle(spec, pod)
        return {**identity, "metadata": merge(manifest.get("metadata"), metadata), "spec": spec}

    def _object(self, kind: str, name: str, part: str) -> Manifest:
        metadata: Manifest = {"name": name, "labels": {**self.labels, names.PART_LABEL: part}}
        if self._namespace:
            metadata["namespace"] = self._namespace
        if self._owners and part != "owner":
            metadata["ownerReferences"] = self._owners
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata}


def template(pod: Manifest, container: str) -> Manifest:
    """Of an `operated_pod`, for the operator, which names the pods."""
    metadata, spec = pod["metadata"], pod["spec"]
    del metadata["labels"]["oarlock/index"], spec["hostname"], spec["subdomain"]
    settling.main_of(spec)["name"] = container
    return {"metadata": {key: metadata[key] for key in ("labels", "annotations")}, "spec": spec}


def _sitecustomize(pod: Pod) -> Manifest:
    """A patch. The supervisor puts its folder on PYTHONPATH, ahead of the image's own."""
    key = "oarlock/sitecustomize"
    item = {"path": "sitecustomize.py", "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}
    mount = {"name": "oarlock-python", "mountPath": "/oarlock/python"}
    spec = {
        "volumes": [{"name": mount["name"], "downwardAPI": {"items": [item]}}],
        "containers": [{"name": names.MAIN, "volumeMounts": [mount]}],
    }
    return {"metadata": {"annotations": {key: pod.sitecustomize}}, "spec": spec}


def _is_supervised(spec: Manifest) -> bool:
    return bool(settling.main_of(spec).get("command", [])[2:3] == [literal(_scripts.SUPERVISOR)])


def _toleration(toleration: Toleration) -> Manifest:
    keys = toleration.model_dump(exclude_none=True)
    if "seconds" in keys:
        keys["tolerationSeconds"] = keys.pop("seconds")
    return {"operator": "Equal" if "value" in keys else "Exists", **keys}
