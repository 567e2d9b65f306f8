"""What each replica is told about the gang: in its variables, and in its start-up code."""

import math
import re
from collections.abc import Mapping

from oarlock import Peers, Replica, RoleSpec
from oarlock_pytorch import _launchers, _startup
from oarlock_pytorch._calls import calls
from oarlock_pytorch._forms import is_rank
from oarlock_pytorch._options import PORT, launcher


def required(replica: Replica, peers: Peers) -> Mapping[str, str]:
    job, first = replica.job, (peers["master"] or peers["worker"])[0]
    replicas = sum(job.sizes.values())
    env: dict[str, str | int] = {
        "MASTER_ADDR": first.host,
        "MASTER_PORT": first.ports[PORT],
        "NODE_RANK": replica.rank,
        # Given to every job, so that a torchrun hidden in a script still finds its peers.
        "PET_MASTER_ADDR": first.host,
        "PET_MASTER_PORT": first.ports[PORT],
        "PET_RDZV_ENDPOINT": first.address(PORT),  # outranks a fixed --master-port
        "PET_RDZV_ID": job.id,
        "PET_LOCAL_ADDR": replica.host,
        "PET_NNODES": replicas,
        "PET_NODE_RANK": replica.rank,
        "PET_NPROC_PER_NODE": replica.spec.processes,
    }
    kubeflow, processes = launcher(job.spec) == "kubeflow", replica.spec.processes
    if is_rank(replica):
        env |= first_rank(replica)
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


def first_rank(replica: Replica) -> dict[str, str]:
    """What torchrun would give the replica's first process."""
    job = replica.job
    counts = {name: n * job.spec.roles[name].processes for name, n in job.sizes.items()}
    before = counts.get("master", 0) if replica.role == "worker" else 0
    rank, world = before + replica.index * replica.spec.processes, sum(counts.values())
    env = {
        "RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": replica.spec.processes,
        "GROUP_RANK": replica.rank,
        "GROUP_WORLD_SIZE": sum(job.sizes.values()),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world,
        "TORCHELASTIC_RUN_ID": job.id,
        "TORCHELASTIC_RESTART_COUNT": job.restarts,
        "TORCHELASTIC_MAX_RESTARTS": job.spec.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # there is no agent; rank 0 serves
    }
    return {name: str(value) for name, value in env.items()}


def defaults(replica: Replica) -> dict[str, str]:
    return {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(replica.job.spec.grace_period)),
        **_lightning_defaults(replica),
    }


def python_startup(replica: Replica) -> str:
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
        given_local_rank=is_rank(replica),
        lightning_defaults=_lightning_defaults(replica),
    )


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
