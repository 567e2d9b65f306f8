"""The allocation for a job of the framework `sbatch`, whose script starts its own tasks.

Its role gives the numbers, and `[options.sbatch]` the words in which the script asked for them.
"""

import math
from collections.abc import Mapping

from oarlock import JobSpec

_PER_NODE = {"mem", "gres", "gpus-per-node"}


def shape(spec: JobSpec, gpu_type: str, own: Mapping[str, str]) -> dict[str, object]:
    """sbatch's flags for nodes, tasks, CPUs, memory and GPUs; less those that `own` replaces."""
    role, table = spec.roles["worker"], spec.options.get("sbatch", {})
    asked, each, gpus = set(table.get("asked", ())), role.processes, role.resources.gpu
    tasks, cpus = int(table.get("ntasks") or role.replicas * each), role.resources.cpu or each
    spread = table.get("spread") and "ntasks" in asked
    flags: dict[str, object] = {} if spread else {"nodes": role.replicas}
    if "ntasks" in asked:
        flags["ntasks"] = tasks
    if "ntasks-per-gpu" in asked and gpus and not each % gpus:
        flags["ntasks-per-gpu"] = each // gpus
    elif "ntasks-per-node" in asked or (each > 1 and "ntasks" not in asked):
        flags["ntasks-per-node"] = each
    if "cpus-per-gpu" in asked and gpus and "cpus-per-task" not in own:
        flags["cpus-per-gpu"] = math.ceil(cpus / gpus)
    elif ("cpus-per-task" in asked or cpus > each) and "cpus-per-gpu" not in own:
        flags["cpus-per-task"] = math.ceil(cpus / each)
    memory = role.resources.get("memory", 0) / (1 << 20)
    if memory and not own.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}:
        shares = {"mem-per-cpu": max(cpus, each), "mem-per-gpu": gpus}
        flag = next((flag for flag in shares if flag in asked and shares[flag]), "mem")
        flags[flag] = f"{math.ceil(memory / shares.get(flag, 1))}M"
    if gpus and "gpu" not in own.get("gres", "") and not any("gpus" in flag for flag in own):
        counts = {"gpus": gpus * role.replicas, "gpus-per-node": gpus}
        if "gpus-per-task" in asked and not gpus % each:
            counts |= {"gpus-per-task": gpus // each, "gpus": tasks * gpus // each}
        words = {flag: f"{gpu_type}{count}" for flag, count in counts.items() if flag in asked}
        if "gres" in asked or not words:
            # Of two --gres, sbatch keeps only the last.
            words["gpus-per-node" if "gres" in own else "gres"] = (
                f"{'' if 'gres' in own else 'gpu:'}{gpu_type}{gpus}"
            )
        flags |= words
    if flags.keys() & _PER_NODE and not asked & _PER_NODE:
        flags["nodes"] = role.replicas  # or the job could hold more than its quota counts
    return flags
