"""What a job asks Slurm for, as a batch script."""

import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oarlock import Job, Pod, Resources
from oarlock_slurm._batch import shape
from oarlock_slurm._options import SlurmOptions, flags_of, is_batch

_MAX_LISTED = 8


@dataclass(frozen=True)
class Layout:
    """Slurm's tasks, each with its replicas. All are of one size, which is that of the largest.

    A replica with GPUs has a task of its own, and those without share these.
    """

    tasks: Sequence[Sequence[str]]
    cpus: int
    memory: int
    gpus: int

    @classmethod
    def of(cls, job: Job) -> "Layout":
        roles = {f"{role}-{index}": job.spec.roles[role] for role, index in job.members()}
        leaders = [name for name, role in roles.items() if role.resources.gpu] or [*roles]
        tasks = [[name] for name in leaders]
        for number, name in enumerate(sorted(roles.keys() - leaders)):
            tasks[number % len(tasks)].append(name)
        cpus = {name: role.resources.cpu or role.processes for name, role in roles.items()}
        sums = [sum((roles[name].resources for name in task), Resources()) for task in tasks]
        return cls(
            tasks=tasks,
            cpus=max(math.ceil(sum(cpus[name] for name in task)) for task in tasks),
            memory=max(math.ceil(total.get("memory", 0) / (1 << 20)) for total in sums),
            gpus=max(total.gpu for total in sums),
        )


def arguments(job: Job, options: SlurmOptions, name: str) -> list[str]:
    own, kind = flags_of(options.sbatch or ()), f"{options.gpu_type}:" if options.gpu_type else ""
    flags: dict[str, object] = {"job-name": name}
    flags |= shape(job.spec, kind, own) if is_batch(job.spec) else _shape(job, kind, own)
    if job.time_left is not None:
        flags["time"] = max(1, math.ceil(job.time_left / 60))
    for key in ("partition", "account", "qos", "constraint", "exclusive"):
        flags[key] = getattr(options, key)
    flags |= {"no-requeue": True, "export": "ALL", "output": "slurm.out", "open-mode": "append"}
    ours = (
        f"--{flag}" if value is True else f"--{flag}={value}"
        for flag, value in flags.items()
        if value and flag not in own
    )
    return [*ours, *(options.sbatch or ())]


def _shape(job: Job, kind: str, own: Mapping[str, str]) -> dict[str, object]:
    layout = Layout.of(job)
    count = len(layout.tasks)
    # Left out, it is the site's default, which often grows with the GPUs.
    sized = (
        layout.cpus > 1 or layout.memory or any(r.resources.cpu for r in job.spec.roles.values())
    )
    flags: dict[str, object] = {
        "nodes": f"1-{count}" if count > 1 else 1,
        "ntasks": count,
        "cpus-per-task": sized and "cpus-per-gpu" not in own and layout.cpus,
    }
    if layout.memory and not own.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}:
        per_cpu = math.ceil(layout.memory / _cpus(layout, own))
        flags |= {"mem-per-cpu": f"{per_cpu}M"} if count > 1 else {"mem": f"{layout.memory}M"}
    if layout.gpus and "gpu" not in own.get("gres", "") and not any("gpus" in k for k in own):
        gpus = f"{kind}{layout.gpus}"
        flags |= {"gpus-per-task": gpus} if count > 1 else {"gres": f"gpu:{gpus}"}
    return flags


def _cpus(layout: Layout, own: Mapping[str, str]) -> int:
    """Of a task, as the job's own arguments may have changed them."""
    each, per_gpu = (own.get(flag, "") for flag in ("cpus-per-task", "cpus-per-gpu"))
    asked = (
        int(each) if each.isdecimal() else int(per_gpu) * layout.gpus if per_gpu.isdecimal() else 0
    )
    return asked or layout.cpus


def batch_script(words: Sequence[str], python: str, notes: Sequence[str] = ()) -> str:
    lines = "".join(("\n#SBATCH " if w.startswith("-") else " ") + _quoted(w) for w in words)
    comments = "".join(f"# {note}\n" for note in notes)
    return f"#!/bin/sh{lines}\n\n{comments}exec {shlex.quote(python)} -IS agent.zip\n"


def _quoted(word: str) -> str:
    """For sbatch, which reads these lines itself."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word, re.ASCII):
        return word
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def describe(job: Job, pods: Sequence[Pod], setup: str | None, *, variables: bool) -> list[str]:
    """For people who read the script. The agent has all this from its plan."""
    lines = ["The agent starts these replicas with srun, and restarts them if the job allows it."]
    if is_batch(job.spec):
        lines, pods = ["The agent runs the script once, and again if the job allows it."], pods[:1]
    lines += [f"setup: {setup}"] if setup else []
    for pod in pods if variables else pods[:_MAX_LISTED]:
        lines.append(f"{pod.name}: {shlex.join(pod.command)}"[: None if variables else 500])
        env = {**pod.default_env, **pod.env} if variables else {}
        lines += [f"  {name}={shlex.quote(value)}" for name, value in sorted(env.items())]
    return [re.sub(r"[\x00-\x1f]", lambda m: json.dumps(m[0])[1:-1], line) for line in lines]
