"""A pod's containers and volumes, before its patches. Pure."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from oarlock import Job, Manifest, Pod, Resources
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _scripts
from oarlock_kubernetes._files import PodFiles
from oarlock_kubernetes._options import KubernetesOptions, PodOptions, Volume
from oarlock_kubernetes._output_pods import Plan, literal

# In a larger gang, a pod waits for each role's first and last name only.
_MAX_NAMES = 32


def quantities(options: KubernetesOptions, resources: Resources) -> dict[str, str]:
    """By their names in Kubernetes."""
    return {
        options.gpu_resource if name == "gpu" else name: str(amount)
        for name, amount in resources.quantities().items()
        if amount
    }


def nearest(layers: Sequence[PodOptions], key: str) -> Any:
    return next((value for layer in reversed(layers) if (value := getattr(layer, key))), None)


def chunk_name(job: Job, number: int) -> str:
    return f"{names.attempt_name(job)}-code-{number}"


def init_resources(main: Manifest) -> Manifest:
    """A quota may require these of every container; equal ones add nothing to the pod's."""
    return {
        key: {
            name: amount
            for name, amount in main["resources"][key].items()
            if name in ("cpu", "memory")
        }
        for key in ("requests", "limits")
    }


class Containers:
    """`peers` are the names that each pod waits for."""

    def __init__(self, options: KubernetesOptions, job: Job, plan: Plan, claim: str | None) -> None:
        self._options, self._job, self._plan, self._claim = options, job, plan, claim
        self._mounted = [*self._folders()]
        members = job.members()
        if len(members) > _MAX_NAMES:
            members = [(role, i) for role, size in job.sizes.items() for i in sorted({0, size - 1})]
        self.peers = [names.address(job, *member) for member in members]

    def of(self, files: PodFiles, layers: Sequence[PodOptions], chunks: int) -> Manifest:
        """The keys of a pod's spec for its containers and volumes."""
        pod = files.pod
        main = self._main(pod, layers, files)
        volumes: list[Manifest] = []
        own = {volume.path: volume for layer in layers for volume in layer.volumes}
        own |= {volume.path: volume for volume in self._mounted}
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
        init = self._init(pod, main, nearest(layers, "init_image"))
        if chunks:
            projected = [{"configMap": {"name": chunk_name(self._job, n)}} for n in range(chunks)]
            volumes.append({"name": "oarlock-code", "emptyDir": {}})
            volumes.append({"name": "oarlock-chunks", "projected": {"sources": projected}})
            code = {"name": "oarlock-code", "mountPath": names.CODE_DIR}
            main["workingDir"] = names.CODE_DIR
            main["volumeMounts"].append(code)
            init["volumeMounts"] = [
                code,
                {"name": "oarlock-chunks", "mountPath": "/oarlock/chunks"},
            ]
        needed = chunks or len(self.peers) > 1 or pod.wait_for or self._plan.sends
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
            has_shell = pod.command[0] == "/bin/sh" or not nearest(layers, "init_image")
            supervisor = ["/bin/sh", "-c", _scripts.SUPERVISOR, "oarlock"] if has_shell else []
            words = pod.written_command or map(literal, pod.command)
            container["command"] = [*map(literal, supervisor), *words]
        return container

    def _init(self, pod: Pod, main: Manifest, image: str | None) -> Manifest:
        own = [names.address(self._job, pod.role, pod.index)]
        hosts = dict.fromkeys([*self.peers, *own]) if len(self.peers) > 1 else ()
        ports = [f"{endpoint.host}:{endpoint.port}" for endpoint in pod.wait_for]
        bound = str(math.ceil(max(self._options.start_timeout, _scripts.PEERS_SECONDS)))
        return {
            "name": names.INIT,
            "image": image or main["image"],
            "command": ["/bin/sh", "-c", literal(_scripts.INIT), "oarlock", bound, *hosts, *ports],
            "resources": init_resources(main),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }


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
