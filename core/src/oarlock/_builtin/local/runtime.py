"""The local runtime's side of the contract."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from oarlock._builtin.local import machine, memory_limits
from oarlock._builtin.local.allocations import Allocation, Allocations, preview, sharing_warning
from oarlock._builtin.local.gpus import ROCR, Gpus
from oarlock._contracts.plugin import Check, ListenerType
from oarlock._contracts.pod_process import PodProcess
from oarlock._contracts.runtime import Manifest, RuntimeClient, RuntimeContext
from oarlock._files.as_account import run_as, stream_as
from oarlock._files.listing import FileEntry, list_folder
from oarlock._model.attempt import Job
from oarlock._model.errors import InputError, OarlockError, UnavailableError, WrongRuntimeError
from oarlock._model.job import ReplicaState
from oarlock._model.options import Options, Size, Text
from oarlock._model.pod import Address, Pod
from oarlock._model.queue import NodeQuota, QuotaSummary
from oarlock._model.resources import Resources
from oarlock._model.spec import JobSpec, RoleSpec
from oarlock._plugins.hookspecs import hookimpl
from oarlock._supervisor import environment
from oarlock._supervisor.supervisor import ReplicaSupervisor

_MAX_GPUS = 1024


class LocalOptions(Options):
    """Runs replicas as processes on this machine."""

    capacity: Resources = Field(
        default_factory=Resources,
        description="What jobs may request in total. Each resource given here replaces the "
        "detected amount.",
    )
    gpus: tuple[Text, ...] | None = Field(
        default=None,
        description="The GPUs to hand out, such as [2, 3]. Default: those that are detected.",
    )
    busy_gpus: Literal["share", "wait"] = Field(
        default="share",
        description="What to do about a GPU that someone outside this home is computing on: hand "
        "it out last, or make the job wait for it.",
    )
    snapshot_limit: Size = Field(
        default=256 << 20, description="The largest snapshot of a job's code, compressed."
    )
    enforce_memory: bool = Field(
        default=False,
        description="Whether each replica is held to its memory request, with a cgroup.",
    )
    cgroup: Text | None = Field(
        default=None,
        description="The cgroup to make replicas' cgroups in, for `enforce_memory`. Default: the "
        "controller's own.",
    )
    accounts_folder: Text = Field(
        default="/var/lib/oarlock-jobs",
        description="The folder for the files of a server's jobs that run as their owners' Unix "
        "accounts.",
    )

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        for key in ("cgroup", "accounts_folder"):
            if getattr(self, key) is not None and not os.path.isabs(getattr(self, key)):
                raise InputError("must be an absolute path", field=key)
        return self

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if self.gpus is not None and len(set(self.gpus)) < max(len(self.gpus), self.capacity.gpu):
            raise InputError("list each device once, and at least capacity.gpu", field="gpus")
        if self.capacity.gpu > _MAX_GPUS:
            raise InputError(f"the limit is {_MAX_GPUS}", field="capacity.gpu")
        return self


class LocalJobOptions(Options):
    """For a job that is written for a cluster, and also runs on this machine."""

    ignores: tuple[Text, ...] = Field(
        default=(),
        description="Settings that have no effect here. A warning at submission names each.",
    )
    optional_resources: tuple[Text, ...] = Field(
        default=(),
        description="Resources whose requests are dropped if the runtime has none of them.",
    )
    working_dir: Text | None = Field(
        default=None,
        description="Replaces the job's `working_dir`, if this machine has the folder and the job"
        " has no snapshot.",
    )


class LocalRuntime(RuntimeClient):
    name = "local"
    options_model = LocalOptions
    job_options_model = LocalJobOptions
    options: LocalOptions
    capabilities = (*ReplicaSupervisor.capabilities, "outputs", "exec", "attach")
    grant = "local"
    # A server's local job runs in a snapshot, which `working_dir` never replaces.
    option_grants = dict.fromkeys(("ignores", "optional_resources", "working_dir"), "")

    def __init__(self, context: RuntimeContext, options: BaseModel | None = None) -> None:
        super().__init__(context, options)
        self._allocations = Allocations(context.folder)
        self._supervisor = ReplicaSupervisor(self)
        named, capacity = self.options.gpus, self.options.capacity
        counted = [str(index) for index in range(capacity.gpu)] if "gpu" in capacity else None
        self._gpus = Gpus(counted if named is None else named, context.folder / "gpu-tool")

    def cluster_name(self) -> str:
        return os.uname().nodename

    def close(self) -> None:
        self._allocations.close()
        self._supervisor.close()

    # Capacity

    @cached_property
    def _machine(self) -> Resources:
        return Resources(cpu=machine.detect_cpus(), memory=machine.detect_memory())

    @property
    def _total(self) -> Resources:
        detected = {**self._machine.milli, "gpu": 1000 * len(self._gpus.names)}
        return Resources.from_milli({**detected, **self.options.capacity.milli})

    def usable_gpus(self) -> Sequence[str]:
        """Those that a job from this process's shell may get."""
        if self._gpus.problem:
            raise InputError(self._gpu_problem(), field="resources.gpu")
        return self._gpus.usable(environment.submitting_shell())

    def max_gpus(self) -> int:
        return len(self.usable_gpus())

    def _gpu_problem(self) -> str:
        fix = f"repair that, or set capacity.gpu in [runtimes.{self.context.name}]"
        return f"cannot count this machine's GPUs: {self._gpus.problem}; {fix}"

    def _busy_gpus(self) -> dict[str, str]:
        """Who is computing on those that this runtime has not handed out."""
        users, own = self._gpus.users(), self._held_gpus()
        return {name: user for name, user in users.items() if name not in own}

    def _held_gpus(self) -> set[str]:
        """A card may have been booked under its UUID, by an earlier release or configuration."""
        return {name for word in self._allocations.held_gpus() for name in self._gpus.spelt(word)}

    def diagnose(self) -> Sequence[Check]:
        return [*super().diagnose(), *self._diagnose_gpus(), self._diagnose_memory()]

    def _diagnose_gpus(self) -> Sequence[Check]:
        if self._gpus.problem:
            return [Check("GPUs", False, self._gpu_problem())]
        busy = [f"{name} is in use by {users}" for name, users in self._busy_gpus().items()]
        found = Check("GPUs", True, "; ".join([", ".join(self._gpus.names), *busy]))
        return [found] * bool(self._gpus.names)

    def _diagnose_memory(self) -> Check:
        wanted = self.options.enforce_memory
        try:
            folder = memory_limits.find_cgroup(self.options.cgroup)
        except OarlockError as error:
            return Check("memory limits", not wanted, f"not available: {error}")
        detail = f"enforced, in {folder}" if wanted else "available; set enforce_memory = true"
        return Check("memory limits", True, detail)

    def capacity(self) -> Resources:
        if self._gpus.problem:  # jobs are admitted, and then wait with the tool's own error
            return self._total + Resources(gpu=_MAX_GPUS)
        return self._total

    def list_node_quota(self) -> QuotaSummary:
        idle = self._total - self._allocations.in_use()
        return QuotaSummary((NodeQuota(name=self.cluster_name(), total=self._total, idle=idle),))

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
        if not Path(spec.working_dir or ".").is_dir():
            raise InputError(f"{spec.working_dir} is not a folder", field="working_dir")
        ignored = LocalJobOptions.model_validate(spec.options.get(self.name, {})).ignores
        warnings = [f"{what}: does not apply on a local runtime" for what in ignored]
        if spec.snapshot:
            from oarlock._supervisor.import_path import live_code

            warnings += live_code(spec, environment.submitting_shell())
        if self.options.enforce_memory and not all(map(_memory, spec.roles.values())):
            warnings.append("resources.memory: a role that requests none has no limit")
        return [*warnings, *self._check_gpus(spec)]

    def check_submission(self, job: Job, rendered: Sequence[Manifest]) -> Sequence[str]:
        self._cgroup(job, memory_limits.find_cgroup)
        return ()

    def _cgroup(self, job: Job, find: Callable[[str | None], Path]) -> str | None:
        if not (self.options.enforce_memory and any(map(_memory, job.spec.roles.values()))):
            return None
        try:
            return str(find(self.options.cgroup))
        except OarlockError as error:
            raise InputError(
                str(error), field=f"runtimes.{self.context.name}.enforce_memory"
            ) from None

    def _check_gpus(self, spec: JobSpec) -> Sequence[str]:
        variables, chooses = self._gpus.variables, False
        for name, role in spec.roles.items():
            for where, env in (("env", spec.env), (f"roles.{name}.env", role.env)):
                for variable in env.keys() & variables:
                    chooses = True
                    if role.resources.gpu:
                        message = "is set from resources.gpu; remove one of the two"
                        raise InputError(message, field=f"{where}.{variable}")
        needed = sum(role.resources.gpu * role.bounds[0] for role in spec.roles.values())
        if not needed:
            if self._gpus.problem:
                return [self._gpu_problem()]
            most = max(role.processes for role in spec.roles.values())
            fix = f"--gpu {most} gives each {'process' if most > 1 else 'replica'} one"
            blind = f"the job asks for no GPU, so it will see none; {fix}"
            return [blind] if self._gpus.names and not chooses else []
        if len(usable := self.usable_gpus()) < needed <= len(self._gpus.names):
            masks = " and ".join(name for name in variables if name in os.environ)
            message = f"needs {needed} GPUs, and this shell's {masks} allows {len(usable)}"
            raise InputError(f"{message}; unset it, or ask for fewer", field="roles")
        if self.options.busy_gpus == "wait" or needed > len(usable):
            return []
        busy = self._busy_gpus()
        last = sorted(usable, key=lambda gpu: gpu in busy)[:needed]
        return [sharing_warning(gpu, busy[gpu]) for gpu in last if gpu in busy]

    def capture_environment(self) -> Mapping[str, str]:
        return self._supervisor.capture_environment()

    def snapshot_limit(self) -> int:
        return self.options.snapshot_limit

    def accounts_folder(self) -> Path:
        return Path(self.options.accounts_folder)

    def output_dir(self, job: Job) -> str:
        return str(job.output_folder)

    def input_dir(self, job: Job) -> str:
        return str(job.dependencies[0].folder())

    def allot(
        self, job: Job, ports: Mapping[str, Sequence[str]], *, dry_run: bool = False
    ) -> Mapping[str, Address]:
        allocated: Mapping[str, Allocation]
        if dry_run:
            allocated = preview(job, ports, self._gpus.usable(job.shell_env))
        else:
            allocated = self._take(job, ports)
        return {name: Address("127.0.0.1", held["ports"]) for name, held in allocated.items()}

    def _take(self, job: Job, ports: Mapping[str, Sequence[str]]) -> Mapping[str, Allocation]:
        busy, held = {}, set()
        if _needs_gpus(job):
            if allocated := self._allocations.get(job):
                return allocated
            if self._gpus.problem:
                raise UnavailableError(self._gpu_problem())
            busy, held = self._busy_gpus(), self._held_gpus() - self._allocations.held_gpus()
        usable = [name for name in self._gpus.usable(job.shell_env) if name not in held]
        share = self.options.busy_gpus == "share"
        return self._allocations.take(job, ports, usable, busy, share=share)

    def _equipped(self, job: Job, pod: Pod, gpus: Sequence[str]) -> Pod:
        """With the variables for its GPUs and its share of the CPUs."""
        # Libraries otherwise start a thread per core in every process, and they fight.
        processes = sum(size * job.spec.roles[role].processes for role, size in job.sizes.items())
        share = pod.resources.cpu / job.spec.roles[pod.role].processes
        threads = max(1, int(share or self._total.cpu / processes))
        defaults = {"OMP_NUM_THREADS": str(threads), **pod.default_env}
        env = {}
        if self._gpus.names or gpus:
            defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that indexes match nvidia-smi's
            if pod.env.keys().isdisjoint(self._gpus.variables):
                env = self._gpus.environment(gpus, {**job.shell_env, **pod.env})
        defaults = {name: value for name, value in defaults.items() if name not in job.shell_env}
        return replace(pod, env={**env, **pod.env}, default_env=defaults)

    def render_pods(self, job: Job, pods: Sequence[Pod]) -> Sequence[Manifest]:
        held = preview(job, {}, self._gpus.usable(job.shell_env))
        return super().render_pods(
            job, [self._equipped(job, p, held[p.name]["gpus"]) for p in pods]
        )

    def create_pods(self, job: Job, pods: Sequence[Pod]) -> None:
        held = self._take(job, {})
        unset = [ROCR] if self._gpus.amd and self._gpus.names else []  # it would renumber the GPUs
        if any(pod.env.keys() & self._gpus.variables for pod in pods):
            # Nor may it come back in a job that this one submits, which inherits that choice.
            job = replace(job, shell_env={k: v for k, v in job.shell_env.items() if k not in unset})
        equipped = [self._equipped(job, pod, held[pod.name]["gpus"]) for pod in pods]
        cgroup = self._cgroup(job, memory_limits.prepare_cgroup)
        self._supervisor.start(job, equipped, unset=unset, cgroup=cgroup)

    def launch_warnings(self, job: Job) -> Sequence[str]:
        allocated = self._allocations.get(job) if _needs_gpus(job) else {}
        return [warning for held in allocated.values() for warning in held.get("warnings", ())]

    def list_pods(self, job: Job) -> Sequence[ReplicaState]:
        return self._supervisor.observe(job)

    def stop_pods(self, job: Job, *, force: bool = False) -> None:
        self._supervisor.stop(job, force=force)

    def keep_outputs(self, job: Job) -> Sequence[str]:
        return self._supervisor.keep_outputs(job)

    def read_report(self, job: Job, replica: str) -> str:
        return self._supervisor.read_report(job, replica)

    def read_files(self, job: Job, path: str) -> Iterator[bytes]:
        from oarlock._files.streams import pack_files

        return stream_as(job.account, pack_files, self._folder_with(job, path), path)

    def list_files(self, job: Job, path: str, limit: int) -> Sequence[FileEntry]:
        return run_as(job.account, list_folder, self._folder_with(job, path), path, limit)

    def _folder_with(self, job: Job, path: str) -> Path:
        from oarlock._supervisor.outputs import working_dir

        if path.startswith("/"):
            return Path("/")
        named = any(Path(path).is_relative_to(name) for name in job.spec.outputs)
        if named and any(state.live for state in self.list_pods(job)):  # it has not been kept yet
            return working_dir(job)
        return job.output_folder

    def release(self, job: Job) -> None:
        self._supervisor.release(job)
        self._allocations.release(job)

    def last_output_at(self, job: Job) -> float | None:
        return self._supervisor.last_output_at(job)

    def exec_in_pod(
        self,
        job: Job,
        replica: str,
        command: Sequence[str],
        terminal: tuple[int, int] | None = None,
    ) -> PodProcess:
        return self._supervisor.exec_in_pod(job, replica, command, terminal)

    def attach_to_pod(self, job: Job, terminal: tuple[int, int] | None = None) -> PodProcess:
        return self._supervisor.attach_to_pod(job, terminal)

    def run_in_pods(
        self, job: Job, replicas: Sequence[str], script: str, timeout: float
    ) -> Mapping[str, str | OarlockError]:
        return self._supervisor.run_in_pods(job, replicas, script, timeout)

    def start_listener(self, listener_type: ListenerType, stop: threading.Event) -> None:
        if listener_type == "task":
            self._supervisor.listen(stop)


def _memory(role: RoleSpec) -> bool:
    return bool(role.resources.get("memory"))


def _needs_gpus(job: Job) -> bool:
    return any(role.resources.gpu for role in job.spec.roles.values())


@hookimpl
def oarlock_runtimes() -> list[type[RuntimeClient]]:
    return [LocalRuntime]
