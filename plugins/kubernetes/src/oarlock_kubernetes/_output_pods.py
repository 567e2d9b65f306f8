"""What a pod needs for its outputs and its input. Pure.

With no volume claim, the output folder is an emptyDir, which goes when the pod ends. So a sidecar
outlasts the main container until the host has copied the files. The main container's exit code,
times and log stay its own. Nothing that ends the whole pod may be used before then: a timeout is a
liveness probe, which ends one container, and the host stops the supervisor through `exec`.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from oarlock import InputError, Job, Manifest
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _output_scripts as scripts
from oarlock_kubernetes import _scripts
from oarlock_kubernetes._options import PodOptions
from oarlock_kubernetes._patches import merge

# How long the supervisor may take to copy outputs, once the grace period is over.
COPY_SECONDS = 60
_KEPT_DIR = "/oarlock/kept"
_CLOSED_PORT = 1
_IF_NOT_WRITABLE = f"""\
[ -w {names.OUTPUT_DIR} ] || echo "oarlock: user $(id -u) cannot write to the job's folder on \
the output_claim; open the claim's top folder to that user, or set fsGroup in a pod_patch" >&2
"""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What an attempt's pods do about files. It is settled before the first is created.

    Attributes:
        can_exec: Whether the host may run commands in the pods.
        restore: Whether the host sends the output folder.
        input_folder: A folder that the host sends as the input.
        input_claim: Or the claim and the folder on it that are mounted as the input.
        notice: What the job is told about outputs that an earlier attempt lost.
    """

    can_exec: bool = True
    restore: bool = False
    input_folder: str | None = None
    input_claim: Sequence[str] | None = None
    notice: str = ""

    @property
    def sends(self) -> bool:
        return self.restore or self.input_folder is not None


def runs_in_snapshot(job: Job, layers: Sequence[PodOptions]) -> bool:
    """Whether its working directory is a volume, which the other containers can mount too."""
    folder = names.CODE_DIR
    for layer in layers:
        for container in (layer.pod_patch.get("spec") or {}).get("containers") or ():
            if container["name"] == names.MAIN:
                folder = container.get("workingDir", folder)
    return job.snapshot is not None and folder == names.CODE_DIR


class OutputPod:
    """Amends the pods of one role, once they have had their patches."""

    def __init__(
        self, job: Job, role: str, layers: Sequence[PodOptions], plan: Plan, *, claim: bool
    ) -> None:
        self._job, self._role, self._plan, self._claim = job, role, plan, claim
        self._shared = runs_in_snapshot(job, layers)
        self._init_image = next((one.init_image for one in layers[::-1] if one.init_image), None)
        self._collects = bool(job.output_dir and plan.can_exec and not claim)
        self._keeps = "claim" if claim else "" if self._shared else "copy"
        self._supervisor = cache(self._write_supervisor)

    def amend(self, manifest: Manifest, *, supervised: bool) -> None:
        job, spec, plan = self._job, manifest["spec"], self._plan
        for key in spec.keys() & {"containers", "initContainers"}:  # a patch may be shared
            spec[key] = [dict(container) for container in spec[key]]
        main = _named(spec["containers"], names.MAIN)
        self._check(supervised=supervised)
        spec.setdefault("terminationGracePeriodSeconds", 30)  # if a patch has removed it
        add_scratch(spec, main, "oarlock-state", names.STATE_DIR)
        if supervised:
            if self._keeps == "copy" and job.spec.outputs:
                add_scratch(spec, main, "oarlock-kept", _KEPT_DIR)
            notes = main.get("terminationMessagePath", "/dev/termination-log")
            main["command"] = [*main["command"]]
            main["command"][2] = self._supervisor(
                str(notes), str(spec["terminationGracePeriodSeconds"] or "")
            )
        annotations = manifest["metadata"]["annotations"]
        if supervised and plan.can_exec and (self._collects or job.spec.outputs):
            annotations[names.SUPERVISED] = str(spec["terminationGracePeriodSeconds"])
        if plan.sends:
            annotations[names.RECEIVES] = "true"
            self._receive(spec, main)
        if self._collects:
            annotations["kubectl.kubernetes.io/default-container"] = names.MAIN
            self._add_sidecar(spec, main, supervised=supervised)
            if "activeDeadlineSeconds" in spec and "livenessProbe" not in main:
                annotations[names.TIMEOUT] = str(spec["activeDeadlineSeconds"])
                _time_out_main(spec, main, supervised=supervised)
        elif job.spec.outputs:
            spec["terminationGracePeriodSeconds"] += COPY_SECONDS

    def _check(self, *, supervised: bool) -> None:
        if self._job.spec.outputs and not supervised and (self._claim or not self._shared):
            where = "to the output_claim" if self._claim else "out of the image's own folder"
            raise InputError(
                f"cannot be copied {where}, as {self._role} runs with no shell around it "
                "(its image's own entrypoint, or init_image); write to $OARLOCK_OUTPUT_DIR",
                field="outputs",
            )

    def _settings(self, **settings: object) -> str:
        # Parents first, as a folder that has been copied is not added to.
        outputs = sorted(enumerate(self._job.spec.outputs), key=lambda one: one[1].count("/"))
        calls = [f'"$@" {number} {shlex.quote(name)}; ' for number, name in outputs]
        lines = [f"oarlock_{key}={shlex.quote(str(x or ''))}\n" for key, x in settings.items()]
        return f"{''.join(lines)}oarlock_each() {{ {''.join(calls)}:; }}\n"

    def _write_supervisor(self, notes: str, grace: str) -> str:
        job = self._job
        again = job.attempt > 1 or job.output_of
        settings = self._settings(
            keeps=self._keeps,
            restores=bool(again if self._claim else self._plan.restore and not self._shared),
            notice=self._plan.notice,
            notes=notes,
            grace=grace,
            first="{}-{}".format(*job.members()[0]),
        )
        patterns = (re.sub(r"([][*?\\])", r"\\\1", f"./{name}") for name in job.spec.outputs)
        skipped = "".join(f" -path {shlex.quote(pattern)} -prune -o" for pattern in patterns)
        strays = f"oarlock_find_strays() {{ oarlock_strays{skipped}; }}\n"
        check = _IF_NOT_WRITABLE if self._claim and job.output_dir else ""
        return literal(_scripts.supervisor(check + settings + strays + scripts.SUPERVISOR_HOOKS))

    def _receive(self, spec: Manifest, main: Manifest) -> None:
        init = _named(spec["initContainers"], names.INIT)
        folders = [names.STATE_DIR]
        folders += [names.OUTPUT_DIR] if self._plan.restore else []
        folders += [names.INPUT_DIR] if self._plan.input_folder else []
        init["volumeMounts"] = [*init.get("volumeMounts", ()), *_mounts(main, folders)]
        settings = self._settings(restores=self._plan.restore and self._shared)
        init["command"] = [*init["command"]]
        init["command"][2] += literal(settings + scripts.RECEIVE)

    def _add_sidecar(self, spec: Manifest, main: Manifest, *, supervised: bool) -> None:
        folder = names.CODE_DIR if self._shared else _KEPT_DIR
        mounts = _mounts(main, [names.STATE_DIR, names.OUTPUT_DIR, folder])
        settings = self._settings(supervised=supervised, restored=self._plan.restore)
        sidecar: Manifest = {
            "name": names.SIDECAR,
            "image": main["image"] if supervised else self._init_image or main["image"],
            "command": ["/bin/sh", "-c", literal(settings + scripts.SIDECAR), "oarlock"],
            "workingDir": folder if _mounts(main, [folder]) else names.STATE_DIR,
            "resources": _sidecar_resources(main),
            "volumeMounts": mounts,
            **{key: main[key] for key in ("imagePullPolicy", "securityContext") if key in main},
        }
        patch: Manifest = next((c for c in spec["containers"] if c["name"] == names.SIDECAR), {})
        others = [container for container in spec["containers"] if container is not patch]
        spec["containers"] = [*others, merge(sidecar, patch) if patch else sidecar]


def literal(text: str) -> str:
    """The kubelet expands $(NAME) and reduces $$ in commands and values."""
    return _escaped(text) if "$" in text else text


@lru_cache(maxsize=32)  # every pod of a gang has the same long scripts
def _escaped(text: str) -> str:
    return re.sub(r"\$(?=[$(])", "$$", text)


def _sidecar_resources(main: Manifest) -> Manifest:
    """A quota may require these of every container. Zeros add nothing to what the pod asks for."""
    requests, limits = (main["resources"][key] for key in ("requests", "limits"))
    if all(name in limits and requests.get(name) == limits[name] for name in ("cpu", "memory")):
        # Or the pod would lose its Guaranteed class, and its pinned CPUs.
        return {key: {"cpu": "100m", "memory": "64Mi"} for key in ("requests", "limits")}
    return {key: {"cpu": "0", "memory": "0"} for key in ("requests", "limits")}


def _time_out_main(spec: Manifest, main: Manifest, *, supervised: bool) -> None:
    """The kubelet ends a container whose probe fails, and this one cannot pass."""
    seconds = spec.pop("activeDeadlineSeconds")
    grace = spec["terminationGracePeriodSeconds"] + (COPY_SECONDS if supervised else 0)
    main["livenessProbe"] = {
        "tcpSocket": {"port": _CLOSED_PORT},
        "initialDelaySeconds": seconds,
        "periodSeconds": 1,
        "failureThreshold": 1,
        "terminationGracePeriodSeconds": grace,
    }
    for init in spec.get("initContainers", ()):
        if init["name"] == names.INIT:
            init["env"] = [*init.get("env", ()), {"name": "OARLOCK_TIMEOUT", "value": str(seconds)}]


def _named(containers: Sequence[Manifest], name: str) -> Any:
    return next(container for container in containers if container["name"] == name)


def add_scratch(spec: Manifest, container: Manifest, name: str, path: str) -> None:
    spec["volumes"] = [*spec.get("volumes", ()), {"name": name, "emptyDir": {}}]
    mount = {"name": name, "mountPath": path}
    container["volumeMounts"] = [*container.get("volumeMounts", ()), mount]


def _mounts(main: Manifest, folders: Sequence[str]) -> list[Manifest]:
    return [dict(mount) for mount in main["volumeMounts"] if mount["mountPath"] in folders]
