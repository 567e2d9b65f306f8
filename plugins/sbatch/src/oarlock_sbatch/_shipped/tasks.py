"""The variables of a step's tasks."""

import os
import re
from typing import Any

from . import hosts
from .arguments import Arguments
from .layout import Layout, Share

_ALWAYS_EXPORTED = ("SLURM", "OARLOCK_")
# No such file is open, so MPICH fails instead of making each task a job of one rank.
_NO_PMI = {"PMI_FD": "1023"}


def exported(arguments: Arguments) -> "dict[str, str]":
    """What `--export` lets through of our variables."""
    items = re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*")+""", arguments.values.get("export", "ALL"))
    pairs = (item.split("=", 1) for item in items if "=" in item)
    values = {name: value.strip("'\"") for name, value in pairs}
    if any(item.upper() == "ALL" for item in items):
        return {**values, **os.environ}  # as in Slurm, the caller's own value wins
    kept = {k: v for k, v in os.environ.items() if k in items or k.startswith(_ALWAYS_EXPORTED)}
    return {**kept, **values}


def of_step(arguments: Arguments, layout: Layout) -> "dict[str, str]":
    counts = hosts.counts([len(share.tasks) for share in layout.shares])
    values = {
        "STEP_ID STEPID": layout.step,
        "NTASKS NPROCS STEP_NUM_TASKS": layout.size,
        "NNODES STEP_NUM_NODES": len(layout.shares),
        "TASKS_PER_NODE STEP_TASKS_PER_NODE": counts,
        "STEP_NODELIST": ",".join(layout.names[share.index] for share in layout.shares),
        "NTASKS_PER_NODE": arguments.given.get("ntasks-per-node"),
        "CPUS_PER_TASK": arguments.values.get("cpus-per-task"),
        "GPUS_PER_TASK": arguments.given.get("gpus-per-task"),
        "JOB_NAME": arguments.given.get("job-name"),
        "LAUNCH_NODE_IPADDR SRUN_COMM_HOST": hosts.address(layout.names[0]),
    }
    env = {
        f"SLURM_{k}": str(v) for keys, v in values.items() if v is not None for k in keys.split()
    }
    alone = layout.size == 1 or arguments.values.get("mpi") == "none"
    return env if alone else {**env, **_NO_PMI}


def of_task(
    shared: "dict[str, str]", layout: Layout, share: Share, local: int, node: Any, about: Any
) -> "dict[str, str | None]":
    """As changes to the variables of its replica, which `node` describes."""
    env: dict[str, str | None] = {**dict.fromkeys(node["names"]), **shared, **node["own"]}
    for name in node["names"]:
        if name.startswith("OARLOCK_") and name not in about["own"]:  # each replica has its own
            del env[name]
    gpus = layout.gpus_of(share, local)
    for name, devices in node["gpus"].items():
        env[name] = ",".join(devices[n] for n in gpus if n < len(devices))
    if node["gpus"]:
        env["SLURM_GPUS_ON_NODE"] = str(len(share.gpus))
        env["SLURM_STEP_GPUS"] = ",".join(map(str, share.gpus))
    env.update(
        HOSTNAME=layout.names[share.index],
        SLURMD_NODENAME=layout.names[share.index],
        SLURM_NODEID=str(layout.shares.index(share)),
        SLURM_PROCID=str(share.tasks[local]),
        SLURM_LOCALID=str(local),
        SLURM_GTIDS=",".join(map(str, share.tasks)),
        SLURM_CPUS_ON_NODE=str(about["cpus"][share.index]),
        SLURM_TASK_PID=None,
    )
    return env
