"""The `pytorch` framework: who starts each replica's processes, and what they are told."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from oarlock import (
    InputError,
    Job,
    JobSpec,
    Peers,
    Replica,
    ReplicaState,
    ReplicatedJob,
    Role,
    RoleSpec,
)
from oarlock_pytorch import _errors, _launchers, _shell, _startup, _torchrun, _warnings
from oarlock_pytorch._calls import Call, calls, number
from oarlock_pytorch._options import PyTorchOptions, launcher

_PORT = "rendezvous"


class PyTorch(ReplicatedJob):
    """One process group over all replicas. The master, or else worker 0, hosts its store."""

    framework = "pytorch"
    job_options_model = PyTorchOptions
    option_grants = dict.fromkeys(["launcher"], "")
    roles: ClassVar[Mapping[str, Role]] = {
        "master": Role(ports=[_PORT], max_replicas=1, multiprocess=True),
        "worker": Role(ports=[_PORT], multiprocess=True),
    }
    identity_variables = (
        *("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        *("NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK"),
        *("ROLE_WORLD_SIZE", "TORCHELASTIC_*", "PET_MASTER_*", "PET_RDZV_*", "PET_LOCAL_ADDR"),
        *("PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE"),
        *("PL_TRAINER_NUM_NODES", "PL_TRAINER_DEVICES", "PL_GLOBAL_SEED", "PL_SEED_WORKERS"),
        *("LT_CLI_USED", "LT_NUM_NODES", "LT_DEVICES", "LT_ACCELERATOR", "LT_STRATEGY"),
        *("LT_PRECISION", "ACCELERATE_USE_*", "ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_*"),
        *("ACCELERATE_DEEPSPEED_*", "FSDP_*", "PARALLELISM_CONFIG_*", "FORK_LAUNCHED"),
        *("CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE"),  # DeepSpeed's
    )

    def configure(self, spec: JobSpec) -> JobSpec:
        if launcher(spec) == "kubeflow":
            return _as_kubeflow(spec)
        roles = {}
        for name, role in spec.roles.items():
            if own := _own_launchers(spec, role):
                _launchers.check(spec, name, own[0])
                processes = _launchers.processes(spec, name, own[0])
                role = role.model_copy(update={"processes": processes})
            elif role.command is None and _under_torchrun(spec):
                raise InputError(
                    "is needed to start the role under torchrun; if the image calls torchrun "
                    'itself, set options.pytorch.launcher = "torchrun"',
                    field=f"roles.{name}.command",
                )
            roles[name] = role
        return spec.model_copy(update={"roles": roles})

    def submission_warnings(self, spec: JobSpec) -> Sequence[str]:
        return _warnings.about_gpus(spec)

    def command(self, replica: Replica) -> Sequence[str]:
        spec, role, command = (
            replica.job.spec,
            replica.spec,
            _shell.keeping_startup(replica.spec.command),
        )
        if own := _own_launchers(spec, role):
            port = replica.ports[_PORT]
            added = [(c.script, _launchers.flags(replica, c, port)) for c in own if c.script]
            return _shell.keeping_startup(_shell.insert(role.command, added))
        return _torchrun.wrap(role.command, command) if _under_torchrun(spec) else command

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
        kubeflow, processes = launcher(job.spec) == "kubeflow", replica.spec.processes
        if _is_rank(replica):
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
        elif _numbers_machines_by_rank(replica.spec):
            env |= {"RANK": replica.rank, "WORLD_SIZE": replicas}
        if kubeflow:
            env.pop("TORCHELASTIC_RUN_ID", None)  # by which libraries recognise torchrun
            env |= {
                "RANK": replica.rank,
                "WORLD_SIZE": replicas * processes,
                "PET_NPROC_PER_NODE": _launchers.default_processes(replica.spec),
            }
        return {name: str(value) for name, value in env.items()}

    def default_environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        return {
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(replica.job.spec.grace_period)),
            **_lightning_defaults(replica),
        }

    def python_startup(self, replica: Replica) -> str:
        job, role, form = replica.job, replica.spec, launcher(replica.job.spec)
        replicas = sum(job.sizes.values())
        holds_gpus = form == "none" and role.processes == 1 < role.resources.gpu
        return _startup.source(
            attempt=job.attempt,
            replicas=replicas,
            processes=role.processes,
            has_gpus=role.resources.gpu > 0,
            shares_machine=replicas > 1 and replica.host.startswith("127."),
            starts_own_ranks=form == "kubeflow" or holds_gpus,
            given_local_rank=_is_rank(replica),
            lightning_defaults=_lightning_defaults(replica),
        )

    def attempt_warnings(
        self, job: Job, replicas: Sequence[ReplicaState], reports: Mapping[str, Sequence[str]]
    ) -> Sequence[str]:
        return _warnings.about_attempt(job, replicas, reports)

    def find_error(self, lines: Sequence[str]) -> str | None:
        return _errors.find_cause(lines, super().find_error)

    def inner_exit_codes(self, lines: Sequence[str]) -> Collection[int]:
        return _errors.exit_codes(lines)

    def is_collateral(self, error: str) -> bool:
        return _errors.is_echo(error)


def _own_launchers(spec: JobSpec, role: RoleSpec) -> Sequence[Call]:
    """Those that Oarlock leaves the role's processes to."""
    form = launcher(spec)
    if form == "torchrun":
        return calls(role.command) or [Call("torchrun", {}, None)]
    return calls(role.command) if form == "auto" else ()


def _under_torchrun(spec: JobSpec) -> bool:
    """True for all roles or none: torchrun's agents wait for one another to number the ranks."""

    def needs_it(role: RoleSpec) -> bool:
        own = {call.launcher for call in _own_launchers(spec, role)}
        return bool(own & {"torchrun", "fabric"}) or (role.processes > 1 and own != {"deepspeed"})

    return launcher(spec) in ("auto", "torchrun") and any(map(needs_it, spec.roles.values()))


def _is_rank(replica: Replica) -> bool:
    """If not, a launcher numbers the ranks, and a step before it must not look like one."""
    spec, role = replica.job.spec, replica.spec
    if launcher(spec) == "none":
        return True
    # Accelerate starts a single process as it is, and expects it to have been numbered.
    launched = any(call.launcher != "accelerate" for call in calls(role.command))
    return not (launched or role.processes > 1 or _under_torchrun(spec))


def _numbers_machines_by_rank(role: RoleSpec) -> bool:
    """As in `accelerate launch --machine_rank $RANK`. The launcher sets both anew for its ranks."""
    used = (
        value
        for c in calls(role.command)
        if c.launcher != "torchrun"
        for value in c.options.values()
    )
    return any(re.search(r"\$[{(]?(RANK|WORLD_SIZE)\b", value) for value in used)


def _lightning_defaults(replica: Replica) -> dict[str, str]:
    """Lightning takes its size from its arguments or from these, never from WORLD_SIZE."""
    spec, role = replica.job.spec, replica.spec
    if any(other.processes != role.processes for other in spec.roles.values()):
        return {}  # it cannot describe machines of different sizes
    sizes = {"NUM_NODES": sum(replica.job.sizes.values()), "DEVICES": role.processes}
    own = calls(role.command)
    if not all(map(_launchers.count_is_known, own)) or (launcher(spec) == "torchrun" and not own):
        del sizes["DEVICES"]
    return {
        prefix + name: str(size)
        for prefix in ("PL_TRAINER_", "LT_")
        for name, size in sizes.items()
        if size > 1
    }


def _as_kubeflow(spec: JobSpec) -> JobSpec:
    """A command that fixes --nnodes cannot be resized, so its job keeps the starting size."""
    flags = {
        name: next((c.options for c in calls(role.command) if c.launcher == "torchrun"), {})
        for name, role in spec.roles.items()
    }
    if any(number(given.get("nnodes", "")) for given in flags.values()):
        fixed = {"min_replicas": None, "max_replicas": None}
        roles = {name: role.model_copy(update=fixed) for name, role in spec.roles.items()}
        spec = spec.model_copy(update={"roles": roles})
    for name, given in flags.items():
        backend = (spec.env | spec.roles[name].env).get("PET_RDZV_BACKEND", "static")
        _launchers.check(spec, name, Call("torchrun", {"rdzv-backend": backend, **given}, None))
    return spec
