"""The `pytorch` framework: who starts each replica's processes, and what they are told."""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Literal

from pydantic import Field

from oarlock import InputError, JobSpec, Options, Peers, Replica, ReplicatedJob, Role, RoleSpec
from oarlock_pytorch import _errors, _torchrun

_PORT = "rendezvous"
_MOST_PROCESSES = 1024  # the job file's own limit


class PyTorchOptions(Options):
    """A job file's `[options.pytorch]`."""

    launcher: Literal["auto", "kubeflow", "torchrun", "none"] = Field(
        default="auto",
        description="torchrun: the command calls it, out of sight. none: never add it. "
        "kubeflow: never add it, and count RANK and WORLD_SIZE as Kubeflow's operator does.",
    )


class PyTorch(ReplicatedJob):
    """One process group over all replicas. The master, or else worker 0, hosts its store."""

    framework = "pytorch"
    job_options_model = PyTorchOptions
    roles: ClassVar[Mapping[str, Role]] = {
        "master": Role(ports=[_PORT], max_replicas=1, multiprocess=True),
        "worker": Role(ports=[_PORT], multiprocess=True),
    }

    def configure(self, spec: JobSpec) -> JobSpec:
        if _launcher(spec) == "kubeflow":
            return _as_kubeflow(spec)
        roles = {}
        for name, role in spec.roles.items():
            if _calls_torchrun(spec, role):
                flags = _torchrun.flags(role.command) or {}
                _check_flags(spec, name, flags)
                role = role.model_copy(update={"processes": _processes(name, role, flags)})
            elif role.command is None and _under_torchrun(spec):
                raise InputError(
                    "is needed to start the role under torchrun; if the image calls torchrun "
                    'itself, set options.pytorch.launcher = "torchrun"',
                    field=f"roles.{name}.command",
                )
            roles[name] = role
        return spec.model_copy(update={"roles": roles})

    def command(self, replica: Replica) -> Sequence[str]:
        spec, role, command = replica.job.spec, replica.spec, super().command(replica)
        if _under_torchrun(spec) and not _calls_torchrun(spec, role):
            return _torchrun.wrap(role.command, command)
        return command

    def environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        job, first = replica.job, (peers["master"] or peers["worker"])[0]
        replicas = sum(job.sizes.values())
        env: dict[str, str | int] = {
            "MASTER_ADDR": first.host,
            "MASTER_PORT": first.ports[_PORT],
            "NODE_RANK": replica.rank,
            # Given to every job, so that a torchrun hidden in a script still finds its peers.
            "PET_MASTER_ADDR": first.host,
            "PET_MASTER_PORT": first.ports[_PORT],
            "PET_RDZV_ENDPOINT": first.address(_PORT),  # outranks a fixed --master-port
            "PET_RDZV_ID": job.id,
            "PET_LOCAL_ADDR": replica.host,
            "PET_NNODES": replicas,
            "PET_NODE_RANK": replica.rank,
            "PET_NPROC_PER_NODE": replica.spec.processes,
        }
        kubeflow, processes = _launcher(job.spec) == "kubeflow", replica.spec.processes
        # Under torchrun the rest is left to it: a step before it must not look like a rank.
        launched = kubeflow and (processes > 1 or _torchrun.flags(replica.spec.command) is not None)
        if not (launched or _under_torchrun(job.spec)):
            counts = {name: n * job.spec.roles[name].processes for name, n in job.sizes.items()}
            before = counts.get("master", 0) if replica.role == "worker" else 0
            rank, world = before + replica.index * replica.spec.processes, sum(counts.values())
            env |= {
                "RANK": rank,
                "WORLD_SIZE": world,
                "LOCAL_RANK": 0,
                "LOCAL_WORLD_SIZE": replica.spec.processes,
                "GROUP_RANK": replica.rank,
                "GROUP_WORLD_SIZE": replicas,
                "ROLE_NAME": "default",
                "ROLE_RANK": rank,
                "ROLE_WORLD_SIZE": world,
                "TORCHELASTIC_RUN_ID": job.id,
                "TORCHELASTIC_RESTART_COUNT": job.restarts,
                "TORCHELASTIC_MAX_RESTARTS": job.spec.max_restarts,
                "TORCHELASTIC_USE_AGENT_STORE": "False",  # there is no agent; rank 0 serves
            }
        if kubeflow:
            env |= {
                "RANK": replica.rank,
                "WORLD_SIZE": replicas * processes,
                "PET_NPROC_PER_NODE": _processes(replica.role, replica.spec, {}),
            }
        return {name: str(value) for name, value in env.items()}

    def default_environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}

    def find_error(self, lines: Sequence[str]) -> str | None:
        return _errors.find_cause(lines, super().find_error)

    def inner_exit_codes(self, lines: Sequence[str]) -> Collection[int]:
        return _errors.exit_codes(lines)

    def is_collateral(self, error: str) -> bool:
        return _errors.is_echo(error)


def _launcher(spec: JobSpec) -> str:
    return PyTorchOptions.model_validate(spec.options.get("pytorch", {})).launcher


def _calls_torchrun(spec: JobSpec, role: RoleSpec) -> bool:
    launcher = _launcher(spec)
    if launcher == "auto":
        return _torchrun.flags(role.command) is not None
    return launcher == "torchrun"


def _under_torchrun(spec: JobSpec) -> bool:
    """True for all roles or none: torchrun's agents wait for one another to number the ranks."""
    return _launcher(spec) in ("auto", "torchrun") and any(
        role.processes > 1 or _calls_torchrun(spec, role) for role in spec.roles.values()
    )


def _as_kubeflow(spec: JobSpec) -> JobSpec:
    """A command that fixes --nnodes cannot be resized, so its job keeps the starting size."""
    flags = {name: _torchrun.flags(role.command) or {} for name, role in spec.roles.items()}
    if any(_torchrun.number(given.get("nnodes", "")) for given in flags.values()):
        fixed = {"min_replicas": None, "max_replicas": None}
        roles = {name: role.model_copy(update=fixed) for name, role in spec.roles.items()}
        spec = spec.model_copy(update={"roles": roles})
    for name, given in flags.items():
        backend = (spec.env | spec.roles[name].env).get("PET_RDZV_BACKEND", "static")
        _check_flags(spec, name, {"rdzv-backend": backend, **given})
    return spec


def _processes(name: str, role: RoleSpec, flags: Mapping[str, str]) -> int:
    """How many processes the role's own torchrun will start."""
    given = _torchrun.number(flags.get("nproc-per-node", ""))
    if given is None:
        return (
            role.processes if role.processes > 1 else min(role.resources.gpu, _MOST_PROCESSES) or 1
        )
    if not 1 <= given <= _MOST_PROCESSES:
        message = f"--nproc-per-node is {given}; choose 1 to {_MOST_PROCESSES}"
        raise InputError(message, field=f"roles.{name}.command")
    if role.processes not in (1, given):
        message = f"is {role.processes}, but the command has --nproc-per-node {given}; remove one"
        raise InputError(message, field=f"roles.{name}.processes")
    return given


def _check_flags(spec: JobSpec, name: str, flags: Mapping[str, str]) -> None:
    """Flags outrank variables, so these would split the gang or leave it waiting."""
    low, high = (sum(role.bounds[end] for role in spec.roles.values()) for end in (0, 1))
    nodes = [_torchrun.number(bound) for bound in flags.get("nnodes", "").split(":")]
    node_rank = _torchrun.number(flags.get("node-rank", ""))
    # The default rendezvous waits for the top of a range; the others take any size in it.
    fewest, most = nodes[-1 if flags.get("rdzv-backend", "static") == "static" else 0], nodes[-1]
    if "standalone" in flags and high > 1:
        problem = "--standalone would have each replica train alone"
    elif fewest is not None and most is not None and not fewest <= low <= high <= most:
        size = f"{low} to {high}" if low < high else low
        problem = f"--nnodes {flags['nnodes']} is not the job's number of replicas, {size}"
    elif node_rank is not None and spec.roles[name].bounds[1] > 1:
        problem = f"--node-rank {node_rank} would give every replica the same rank"
    else:
        return
    message = f"{problem}; remove the flag, as Oarlock tells torchrun its peers"
    raise InputError(message, field=f"roles.{name}.command")
