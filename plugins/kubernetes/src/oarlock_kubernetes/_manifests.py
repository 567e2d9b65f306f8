"""The objects of one attempt. Pure."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from oarlock import Job, Manifest, Pod, Resources
from oarlock_kubernetes import _inside_pods, _lost_nodes, _scripts
from oarlock_kubernetes import _names as names
from oarlock_kubernetes._files import PodFiles
from oarlock_kubernetes._options import (
    KubernetesOptions,
    PodOptions,
    Toleration,
    Volume,
    job_options,
    pod_options,
)
from oarlock_kubernetes._output_pods import OutputPod, Plan, literal
from oarlock_kubernetes._patches import merge

USER_KEYS = "oarlock/user-keys"
# In a larger gang, a pod waits for each role's first and last name only.
_MAX_NAMES = 32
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


def quantities(options: KubernetesOptions, resources: Resources) -> dict[str, str]:
    """By their names in Kubernetes."""
    return {
        options.gpu_resource if name == "gpu" else name: str(amount)
        for name, amount in resources.quantities().items()
        if amount
    }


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
        self._user_keys = user_keys(job)
        members = job.members()
        if len(members) > _MAX_NAMES:
            members = [(role, i) for role, size in job.sizes.items() for i in sorted({0, size - 1})]
        self._peers = [names.address(job, *member) for member in members]

    def owner(self) -> Manifest:
        return self._object("ConfigMap", names.attempt_name(self._job), "owner")

    def service(self) -> Manifest:
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": self.labels}
        return {**self._object("Service", names.attempt_name(self._job), "service"), "spec": spec}

    def chunk(self, number: int, encoded: str) -> Manifest:
        manifest = self._object("ConfigMap", self._chunk_name(number), "code")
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
            layers, claim = self._layers[pod.role], bool(self._claim)
            OutputPod(job, pod, layers, self._plan, claim=claim).amend(
                manifest, supervised=supervised
            )
        _inside_pods.amend(self._options, job, pod, manifest, supervised=supervised)
        _lost_nodes.tolerate(manifest["spec"], self._options.node_lost_timeout)
        return manifest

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
            "serviceAccountName": _nearest(layers, "service_account"),
            "imagePullSecrets": [{"name": n} for layer in layers for n in layer.pull_secrets],
            "nodeSelector": {k: v for layer in layers for k, v in layer.node_selector.items()},
            "tolerations": [_toleration(t) for layer in layers for t in layer.tolerations],
            **self._containers(pod, self._main(pod, layers, files), chunks),
        }
        own = user_metadata(pod.labels, pod.annotations)
        manifest: Manifest = {
            "metadata": {
                "labels": names.MESH_LABELS | own["labels"],
                "annotations": names.MESH_ANNOTATIONS | own["annotations"],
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

    def template(self, pod: Pod, chunks: int, container: str) -> Manifest:
        """For an operator, which names the pods. Its names may resolve only once they run."""
        self._peers = []
        manifest = self.pod(replace(pod, sitecustomize=""), chunks)
        metadata, spec = manifest["metadata"], manifest["spec"]
        del metadata["labels"]["oarlock/index"], spec["hostname"], spec["subdomain"]
        _main_of(spec)["name"] = container
        return {"metadata": {key: metadata[key] for key in ("labels", "annotations")}, "spec": spec}

    def helper(self) -> Manifest:
        """The spec of a pod with a shell, and with the settings of the job's first role."""
        role = next(iter(self._job.sizes))
        own = self._job.spec.roles[role].image or self._job.spec.image
        image = _nearest(self._layers[role], "init_image") or own
        pod = Pod(role=role, index=0, command=(), env={}, image=image)
        spec = self._patched(pod, 0)["spec"]
        return {**spec, "containers": [_main_of(spec)]}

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
        _share_memory(spec)
        _settle_containers(spec, pod)
        return {**identity, "metadata": merge(manifest.get("metadata"), metadata), "spec": spec}

    def _object(self, kind: str, name: str, part: str) -> Manifest:
        metadata: Manifest = {"name": name, "labels": {**self.labels, names.PART_LABEL: part}}
        if self._namespace:
            metadata["namespace"] = self._namespace
        if self._owners and part != "owner":
            metadata["ownerReferences"] = self._owners
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata}

    def _chunk_name(self, number: int) -> str:
        return f"{names.attempt_name(self._job)}-code-{number}"

    def _containers(self, pod: Pod, main: Manifest, chunks: int) -> Manifest:
        layers = self._layers[pod.role]
        volumes: list[Manifest] = []
        own = {volume.path: volume for layer in layers for volume in layer.volumes}
        own |= {volume.path: volume for volume in self._folders()}
        sources: list[Manifest] = []
        for volume in own.values():
            source = _source(volume)
            # A pod that lists one claim as two volumes may never start.
            if source not in sources or "emptyDir" in source:
                sources.append(source)
                volumes.append({"name": f"oarlock-{len(volumes)}", **source})
            name = volumes[-1 if "emptyDir" in source else sources.index(source)]["name"]
            mount = {"name": name, "mountPath": volume.path, "readOnly": volume.read_only}
            main["volumeMounts"].append(
                mount | ({"subPath": volume.sub_path} if volume.sub_path else {})
            )
        init = self._init(pod, main, _nearest(layers, "init_image"))
        if chunks:
            projected = [{"configMap": {"name": self._chunk_name(n)}} for n in range(chunks)]
            volumes.append({"name": "oarlock-code", "emptyDir": {}})
            volumes.append({"name": "oarlock-chunks", "projected": {"sources": projected}})
            code = {"name": "oarlock-code", "mountPath": names.CODE_DIR}
            main["workingDir"] = names.CODE_DIR
            main["volumeMounts"].append(code)
            init["volumeMounts"] = [
                code,
                {"name": "oarlock-chunks", "mountPath": "/oarlock/chunks"},
            ]
        needed = chunks or len(self._peers) > 1 or pod.wait_for or self._plan.sends
        return {
            "initContainers": [init] if needed else [],
            "containers": [main],
            "volumes": volumes,
        }

    def _folders(self) -> Iterator[Volume]:
        """The output and the input. With no claim, each is scratch space."""
        job, volume = self._job, Volume.model_construct
        if job.output_dir:
            folder = self._claim and (job.output_of or job.id)
            yield volume(path=names.OUTPUT_DIR, claim=self._claim, sub_path=folder)
        if mounted := self._plan.input_claim:
            yield volume(
                path=names.INPUT_DIR, claim=mounted[0], sub_path=mounted[1], read_only=True
            )
        elif job.dependencies:
            yield volume(path=names.INPUT_DIR)

    def _main(self, pod: Pod, layers: Sequence[PodOptions], files: PodFiles) -> Manifest:
        requests = quantities(self._options, pod.resources)
        # A CPU limit only throttles. Memory and devices are limited to what was asked for.
        limits = {name: amount for name, amount in requests.items() if name != "cpu"}
        for layer in layers:
            limits |= quantities(self._options, layer.limits)
            limits = {name: amount for name, amount in limits.items() if layer.limits.get(name, 1)}
        defaults = dict(pod.default_env)
        if pod.resources.cpu:
            share = pod.resources.cpu / self._job.spec.roles[pod.role].processes
            defaults["OMP_NUM_THREADS"] = str(max(1, int(share)))
        secrets = files.secret_variables() | {
            name: {"name": key.secret, "key": key.key}
            for layer in layers
            for name, key in layer.secret_env.items()
        }
        env: list[Manifest] = [
            {"name": name, "value": pod.written_env.get(name, literal(value))}
            for name, value in (defaults | dict(pod.env)).items()
            if name not in secrets
        ]
        env += [{"name": name, "valueFrom": {"secretKeyRef": key}} for name, key in secrets.items()]
        container: Manifest = {
            "name": names.MAIN,
            "image": pod.image or self._options.image,
            "env": env,
            "resources": {"requests": requests, "limits": limits},
            "volumeMounts": [],
        }
        if whole := [name for layer in layers for name in layer.env_from_secrets]:
            container["envFrom"] = [{"secretRef": {"name": name}} for name in whole]
        if pod.command:
            has_shell = pod.command[0] == "/bin/sh" or not _nearest(layers, "init_image")
            supervisor = ["/bin/sh", "-c", _scripts.SUPERVISOR, "oarlock"] if has_shell else []
            words = pod.written_command or map(literal, pod.command)
            container["command"] = [*map(literal, supervisor), *words]
        return container

    def _init(self, pod: Pod, main: Manifest, image: str | None) -> Manifest:
        own = [names.address(self._job, pod.role, pod.index)]
        hosts = dict.fromkeys([*self._peers, *own]) if len(self._peers) > 1 else ()
        ports = [f"{endpoint.host}:{endpoint.port}" for endpoint in pod.wait_for]
        bound = str(math.ceil(max(self._options.start_timeout, _scripts.PEERS_SECONDS)))
        return {
            "name": names.INIT,
            "image": image or main["image"],
            "command": ["/bin/sh", "-c", literal(_scripts.INIT), "oarlock", bound, *hosts, *ports],
            # A quota may require these of every container; equal ones add nothing to the pod's.
            "resources": {
                key: {name: table[name] for name in ("cpu", "memory") if name in table}
                for key, table in main["resources"].items()
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }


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


def _main_of(spec: Manifest) -> Any:
    return next(container for container in spec["containers"] if container["name"] == names.MAIN)


def _is_supervised(spec: Manifest) -> bool:
    return bool(_main_of(spec).get("command", [])[2:3] == [literal(_scripts.SUPERVISOR)])


def _settle_containers(spec: Manifest, pod: Pod) -> None:
    """Follow through on what a patch has changed in the main container."""
    main = _main_of(spec)
    env = [
        {key: value for key, value in entry.items() if key != "value" or "valueFrom" not in entry}
        for entry in main.get("env", ())
    ]
    if pod.written_env:  # the kubelet expands $(NAME) from earlier variables only
        written = {name: place for place, name in enumerate(pod.written_env)}
        env.sort(
            key=lambda entry: written.get(entry.get("name", ""), -1) if "value" in entry else -1
        )
    main["env"] = env
    for init in spec.get("initContainers", ()):
        if init.get("name") == names.INIT and init.get("image") == main.get("image"):
            for key in main.keys() & {"imagePullPolicy", "securityContext"}:
                init.setdefault(key, main[key])


def _share_memory(spec: Manifest) -> None:
    """The default 64 MB of /dev/shm kills data loaders."""
    main = _main_of(spec)
    mounts = main.get("volumeMounts", [])
    if not spec.get("hostIPC") and all(m["mountPath"].rstrip("/") != "/dev/shm" for m in mounts):
        main["volumeMounts"] = [*mounts, {"name": "oarlock-shm", "mountPath": "/dev/shm"}]
        shm = {"name": "oarlock-shm", "emptyDir": {"medium": "Memory"}}
        spec["volumes"] = [*spec.get("volumes", ()), shm]


def _nearest(layers: Sequence[PodOptions], key: str) -> Any:
    return next((value for layer in reversed(layers) if (value := getattr(layer, key))), None)


def _toleration(toleration: Toleration) -> Manifest:
    keys = toleration.model_dump(exclude_none=True)
    if "seconds" in keys:
        keys["tolerationSeconds"] = keys.pop("seconds")
    return {"operator": "Equal" if "value" in keys else "Exists", **keys}


def _source(volume: Volume) -> Manifest:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim}}
    if volume.secret:
        return {"secret": {"secretName": volume.secret}}
    if volume.config_map:
        return {"configMap": {"name": volume.config_map}}
    if volume.host_path:
        return {"hostPath": {"path": volume.host_path}}
    return volume.source or {"emptyDir": {}}
