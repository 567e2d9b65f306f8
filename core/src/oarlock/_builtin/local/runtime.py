"""The local runtime's side of the contract."""

import builtins
import contextlib
import os
import select
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, model_validator

from oarlock._builtin.local import keeper, machine
from oarlock._builtin.local.allotments import Allotment, Allotments, preview
from oarlock._builtin.local.launcher import Launcher
from oarlock._builtin.local.objects import ObjectFolder
from oarlock._builtin.local.replica import MARKER, LocalReplica, replica_folder
from oarlock._contracts.plugin import ListenerType
from oarlock._contracts.python_startup import REPORT_FILE
from oarlock._contracts.runtime import Manifest, RuntimeClient, RuntimeContext
from oarlock._files.logs import LogFile
from oarlock._model.errors import InputError, WrongRuntimeError
from oarlock._model.job import FrameworkVersion, Job, ReplicaState
from oarlock._model.log import LogPage, LogRequest
from oarlock._model.options import Options, Size, Text
from oarlock._model.pod import Address, Pod
from oarlock._model.queue import NodeQuota, QuotaSummary
from oarlock._model.resources import Resources
from oarlock._model.spec import JobSpec
from oarlock._plugins.hookspecs import hookimpl

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SETTINGS = "OARLOCK_PROCESS_SETTINGS"


class LocalOptions(Options):
    capacity: Resources = Field(default_factory=Resources, description="Overrides detection.")
    gpus: tuple[Text, ...] | None = Field(default=None, description="The devices to hand out.")
    snapshot_limit: Size = Field(default=256 << 20, description="Compressed.")

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if self.gpus is not None and len(set(self.gpus)) < max(len(self.gpus), self.capacity.gpu):
            raise InputError("list each device once, and at least capacity.gpu", field="gpus")
        if self.capacity.gpu > 1024:
            raise InputError("the limit is 1024", field="capacity.gpu")
        return self


class LocalJobOptions(Options):
    ignores: tuple[Text, ...] = Field(default=(), description="Each is named in a warning.")
    optional_resources: tuple[Text, ...] = Field(
        default=(), description="Requests for these are dropped if the runtime has none."
    )
    working_dir: Text | None = Field(
        default=None, description="Replaces the job's if this machine has it, except in a snapshot."
    )


class LocalRuntime(RuntimeClient):
    name = "local"
    options_model = LocalOptions
    job_options_model = LocalJobOptions
    options: LocalOptions

    def __init__(self, context: RuntimeContext, options: BaseModel | None = None) -> None:
        super().__init__(context, options)
        self._allotments = Allotments(context.folder)
        self._launcher = Launcher()
        self._events = str(context.folder / "events")

    def cluster_name(self) -> str:
        return os.uname().nodename

    def close(self) -> None:
        self._allotments.close()
        self._launcher.close()

    # Capacity

    @cached_property
    def _devices(self) -> Sequence[str]:
        if self.options.gpus is not None:
            return self.options.gpus
        if "gpu" in self.options.capacity:
            return [str(index) for index in range(self.options.capacity.gpu)]
        return machine.detect_gpus()

    @cached_property
    def _total(self) -> Resources:
        detected = Resources(
            cpu=machine.detect_cpus(), memory=machine.detect_memory(), gpu=len(self._devices)
        )
        return Resources.from_milli({**detected.milli, **self.options.capacity.milli})

    def _usable(self, shell_env: Mapping[str, str]) -> Sequence[str]:
        """Detected GPUs are narrowed by the submitting shell; configured ones are not."""
        if self.options.gpus is not None or "gpu" in self.options.capacity:
            return self._devices
        return machine.visible_gpus(self._devices, shell_env.get(_VISIBLE))

    def capacity(self) -> Resources:
        return self._total

    def list_node_quota(self) -> QuotaSummary:
        idle = self._total - self._allotments.in_use()
        return QuotaSummary((NodeQuota(name=self.cluster_name(), total=self._total, idle=idle),))

    # Objects

    def _objects(self, kind: FrameworkVersion) -> ObjectFolder:
        return ObjectFolder(self.context.folder / "objects", kind)

    def get(self, kind: FrameworkVersion, name: str) -> Manifest | None:
        return self._objects(kind).get(name)

    def list(
        self, kind: FrameworkVersion, labels: Mapping[str, str] | None = None
    ) -> builtins.list[Manifest]:
        return self._objects(kind).select(labels or {})

    def create(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        return self._objects(kind).create(manifest)

    def update(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        return self._objects(kind).update(manifest)

    def patch(self, kind: FrameworkVersion, name: str, changes: Manifest) -> Manifest:
        return self._objects(kind).patch(name, changes)

    def delete(self, kind: FrameworkVersion, name: str) -> None:
        self._objects(kind).delete(name)

    # Listeners

    def start_listener(self, listener_type: ListenerType, stop: threading.Event) -> None:
        if listener_type == "task":
            self.context.folder.mkdir(parents=True, exist_ok=True)
            events = keeper.open_fifo(self._events)
            threading.Thread(target=self._listen, args=(events, stop), daemon=True).start()

    def _listen(self, events: int, stop: threading.Event) -> None:
        poll = select.poll()
        poll.register(events, select.POLLIN)
        while not stop.is_set():
            if poll.poll(1000):
                with contextlib.suppress(BlockingIOError):
                    for job_id in dict.fromkeys(os.read(events, 1 << 20).decode().split()):
                        self.notify("task", job_id)
        os.close(events)

    # Replicas

    def adapt(self, spec: JobSpec, warn: Callable[[str], None]) -> JobSpec:
        options = LocalJobOptions.model_validate(spec.options.get(self.name, {}))
        roles = dict(spec.roles)
        for resource in options.optional_resources:
            asking = [name for name, role in roles.items() if resource in role.resources]
            if asking and not self._total.get(resource):
                warn(f"resources.{resource}: is left out, as this runtime has none")
                for name in asking:
                    kept = {k: n for k, n in roles[name].resources.milli.items() if k != resource}
                    update = {"resources": Resources.from_milli(kept)}
                    roles[name] = roles[name].model_copy(update=update)
        folder = options.working_dir
        if folder and (spec.snapshot or not (os.path.isabs(folder) and os.path.isdir(folder))):
            why = "the job runs in a snapshot" if spec.snapshot else "this machine lacks it"
            warn(f"workingDir: {folder} is not used, as {why}")
            folder = None
        return spec.model_copy(update={"roles": roles, "working_dir": folder or spec.working_dir})

    def validate(self, spec: JobSpec) -> Sequence[str]:
        for name, role in spec.roles.items():
            if role.command is None:
                message = 'is required on a local runtime, as in command = "python train.py"'
                if role.image or spec.image:
                    message += "; an image's own entrypoint runs only on a cluster"
                    raise WrongRuntimeError(message, field=f"roles.{name}.command")
                raise InputError(message, field=f"roles.{name}.command")
            for where, env in (("env", spec.env), (f"roles.{name}.env", role.env)):
                if role.resources.gpu and _VISIBLE in env:
                    message = "is set from resources.gpu; remove one of the two"
                    raise InputError(message, field=f"{where}.{_VISIBLE}")
        if not Path(spec.working_dir or ".").is_dir():
            raise InputError(f"{spec.working_dir} is not a folder", field="working_dir")
        needed = sum(role.resources.gpu * role.bounds[0] for role in spec.roles.values())
        if len(usable := self._usable(os.environ)) < needed <= len(self._devices):
            message = f"needs {needed} GPUs, and this shell's {_VISIBLE} allows {len(usable)}"
            raise InputError(f"{message}; unset it, or ask for fewer", field="roles")
        ignored = LocalJobOptions.model_validate(spec.options.get(self.name, {})).ignores
        warnings = [f"{what}: does not apply on a local runtime" for what in ignored]
        chooses = any(r.resources.gpu or _VISIBLE in spec.env | r.env for r in spec.roles.values())
        if not chooses and self._devices:
            warnings.append(
                "the job asks for no GPU, so it will see none; --gpu 1 gives each replica one"
            )
        return warnings

    def capture_environment(self) -> Mapping[str, str]:
        return {**os.environ, _SETTINGS: machine.process_settings()}

    def snapshot_limit(self) -> int:
        return self.options.snapshot_limit

    def output_dir(self, job: Job) -> str:
        return str(job.folder / "output")

    def allot(
        self, job: Job, ports: Mapping[str, Sequence[str]], *, dry_run: bool = False
    ) -> Mapping[str, Address]:
        take = preview if dry_run else self._allotments.take
        allotted = take(job, ports, self._usable(job.shell_env))
        return {name: Address("127.0.0.1", held["ports"]) for name, held in allotted.items()}

    def render_pods(self, job: Job, pods: Sequence[Pod]) -> Sequence[Manifest]:
        allotted = preview(job, {}, self._usable(job.shell_env))
        added = [
            replace(pod, env=self._added_env(job, pod, allotted[pod.name]), default_env={})
            for pod in pods
        ]
        return super().render_pods(job, added)

    def _added_env(self, job: Job, pod: Pod, held: Allotment) -> dict[str, str]:
        # Libraries otherwise start a thread per core in every process, and they fight.
        processes = sum(size * job.spec.roles[role].processes for role, size in job.sizes.items())
        share = pod.resources.cpu / job.spec.roles[pod.role].processes
        threads = max(1, int(share or self._total.cpu / processes))
        defaults = {"OMP_NUM_THREADS": str(threads), **pod.default_env}
        env = {}
        if self._devices or held["gpus"]:
            defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that indexes match nvidia-smi's
            env[_VISIBLE] = ",".join(held["gpus"])
        return {k: v for k, v in defaults.items() if k not in job.shell_env} | env | dict(pod.env)

    def create_pods(self, job: Job, pods: Sequence[Pod]) -> None:
        allotted = self._allotments.take(job, {}, self._usable(job.shell_env))
        Path(self.output_dir(job)).mkdir(parents=True, exist_ok=True)
        cwd = self._working_dir(job)
        replicas = [(pod, LocalReplica(job, pod.role, pod.index)) for pod in pods]
        env = {**job.shell_env, "PWD": cwd}
        plan = {
            "job": job.id,
            "cwd": cwd,
            "settings": [int(word) for word in env.pop(_SETTINGS, "").split()],
            "env": env,
            "events": self._events,
            "driver_command": self.context.driver_command,
            "grace_period": job.spec.grace_period,
            "time_left": job.time_left,
            "log_max_size": self.context.log_max_size,
            "replicas": [
                {
                    "folder": replica.folder,
                    "command": pod.command,
                    "env": self._with_startup(
                        job, pod, self._added_env(job, pod, allotted[pod.name])
                    )
                    | {MARKER: replica.marker},
                    "wait_for": [tuple(endpoint) for endpoint in pod.wait_for],
                }
                for pod, replica in replicas
            ],
        }
        self._launcher.launch(plan)

    def _with_startup(self, job: Job, pod: Pod, env: dict[str, str]) -> dict[str, str]:
        if not pod.sitecustomize:
            return env
        folder = replica_folder(job, pod.name)
        (folder / "python").mkdir(parents=True, exist_ok=True)
        if not (folder / "claim").exists():
            (folder / "python/sitecustomize.py").write_text(pod.sitecustomize, "utf-8")
        paths = [str(folder / "python"), {**job.shell_env, **env}.get("PYTHONPATH")]
        path = os.pathsep.join(filter(None, paths))
        return env | {"PYTHONPATH": path, REPORT_FILE: str(folder / "report")}

    def read_report(self, job: Job, replica: str) -> str:
        try:
            return (replica_folder(job, replica) / "report").read_text("utf-8", "replace")
        except FileNotFoundError:
            return ""

    def _working_dir(self, job: Job) -> str:
        if job.snapshot is None:
            return os.path.abspath(job.spec.working_dir or ".")
        code = job.folder / "code"
        if not code.exists():
            from oarlock._files.snapshot import unpack

            unpack(job.snapshot, code)
        return str(code)

    def list_pods(self, job: Job) -> Sequence[ReplicaState]:
        states = (LocalReplica(job, *member).observe() for member in job.members())
        return [state for state in states if state]

    def stop_pods(self, job: Job, *, force: bool = False) -> None:
        replicas = [LocalReplica(job, *member) for member in job.members()]
        if lost := [replica for replica in replicas if not replica.stop(force=force)]:
            from oarlock._builtin.local.survivors import end_survivors

            end_survivors(lost)

    def release(self, job: Job) -> None:
        self._allotments.release(job)

    def read_log(self, job: Job, request: LogRequest) -> LogPage:
        return LogFile(replica_folder(job, request.replica)).read(request)

    def last_output_at(self, job: Job) -> float | None:
        folders = (replica_folder(job, f"{role}-{index}") for role, index in job.members())
        return max(filter(None, (LogFile(f).last_written() for f in folders)), default=None)


@hookimpl
def oarlock_runtimes() -> list[type[RuntimeClient]]:
    return [LocalRuntime]
