"""A job's size, and Slurm's variables for it."""

import math
import zlib

from oarlock import Job, JobSpec
from oarlock_sbatch._options import BatchOptions


def tasks_per_node(spec: JobSpec, options: BatchOptions) -> list[int]:
    role = spec.roles["worker"]
    each, more = divmod(options.ntasks or role.replicas * role.processes, role.replicas)
    return [each + (index < more) for index in range(role.replicas)]


def cpus_per_node(spec: JobSpec, options: BatchOptions) -> list[int]:
    role = spec.roles["worker"]
    cpus = max(role.resources.cpu, role.processes)
    return [math.ceil(cpus * tasks / role.processes) for tasks in tasks_per_node(spec, options)]


def _number(name: str) -> int:
    """Scripts compute with a job's id, and Slurm keeps it over restarts."""
    return 10_000_000 + zlib.crc32(name.encode()) % 50_000_000


def variables(job: Job, options: BatchOptions, *, on_slurm: bool) -> dict[str, str]:
    """On Slurm, only those that it would get wrong, as Oarlock names the job and runs arrays."""
    values: dict[str, object] = {"JOB_NAME": options.job_name or job.spec.name}
    if job.point and "SLURM_ARRAY_TASK_ID" in job.spec.env:
        values["ARRAY_JOB_ID"] = _number(job.point.sweep)
    if not on_slurm:
        values |= _of_the_allocation(job, options)
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def _of_the_allocation(job: Job, options: BatchOptions) -> dict[str, object]:
    role, asked = job.spec.roles["worker"], set(options.asked)
    tasks, cpus = sum(tasks_per_node(job.spec, options)), cpus_per_node(job.spec, options)[0]
    each, gpus = role.processes, role.resources.gpu
    memory = math.ceil(role.resources.get("memory", 0) / (1 << 20))
    if each > 1 and asked.isdisjoint(("ntasks", "ntasks-per-gpu")):
        asked.add("ntasks-per-node")
    if cpus > each and "cpus-per-gpu" not in asked:
        asked.add("cpus-per-task")
    if asked.isdisjoint(("mem-per-cpu", "mem-per-gpu")):
        asked.add("mem")
    if asked & {"ntasks-per-node", "ntasks-per-gpu"}:
        asked.add("ntasks")
    by_request = {
        "ntasks": {"NTASKS": tasks, "NPROCS": tasks},
        "ntasks-per-node": {"NTASKS_PER_NODE": each},
        "ntasks-per-gpu": {"NTASKS_PER_GPU": gpus and each // gpus},
        "cpus-per-task": {"CPUS_PER_TASK": math.ceil(cpus / each)},
        "cpus-per-gpu": {"CPUS_PER_GPU": gpus and math.ceil(cpus / gpus)},
        "mem": {"MEM_PER_NODE": memory},
        "mem-per-cpu": {"MEM_PER_CPU": math.ceil(memory / cpus)},
        "mem-per-gpu": {"MEM_PER_GPU": gpus and math.ceil(memory / gpus)},
        "gpus": {"GPUS": gpus * role.replicas},
        "gpus-per-node": {"GPUS_PER_NODE": gpus},
        "gpus-per-task": {"GPUS_PER_TASK": gpus // each},
    }
    some = {k: v for name in sorted(asked) for k, v in by_request.get(name, {}).items() if v}
    slurm = job.spec.options.get("slurm", {})
    return {
        **some,
        **{f"JOB_{k.upper()}": slurm[k] for k in ("partition", "account", "qos") if slurm.get(k)},
        **({"GPUS_ON_NODE": gpus, "JOB_GPUS": ",".join(map(str, range(gpus)))} if gpus else {}),
        **dict.fromkeys(("JOB_ID", "JOBID"), _number(job.id)),
        **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), role.replicas),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID", "GTIDS"), 0),
        "CPUS_ON_NODE": cpus,
        "CLUSTER_NAME": "oarlock",
    }
