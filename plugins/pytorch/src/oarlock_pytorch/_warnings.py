"""What is probably a mistake: in a request, and in how an attempt went.

An attempt is judged from the facts that `_startup` reports, each as "ATTEMPT FACT".
"""

import re
from collections.abc import Mapping, Sequence
from posixpath import basename

from oarlock import Job, JobSpec, ReplicaState
from oarlock_pytorch import _launchers
from oarlock_pytorch._calls import call_in, calls
from oarlock_pytorch._options import launcher
from oarlock_pytorch._shell import PYTHON, Command, keeping_startup, program, simple_commands

# Facts that show the ranks training apart, with what to do. The first that applies is given.
_CAUSES = {
    "standalone": "each replica's launcher formed a group of its own; "
    "remove its --standalone or --nnodes flag",
    "leads": "each replica's processes formed a group of their own; a script that starts its own "
    "ranks needs one replica, or must use the job's MASTER_ADDR, MASTER_PORT and NODE_RANK",
    "alone Trainer": "Lightning's Trainer ran alone in each; "
    "leave out its devices and num_nodes, or pass devices={processes}, num_nodes={replicas}",
    "alone Fabric": "Lightning's Fabric ran alone in each; "
    "leave out its devices and num_nodes, or pass devices={processes}, num_nodes={replicas}",
    "alone Accelerate": "Accelerate, which Transformers' Trainer also uses, ran alone in each; "
    "check that torch can use the job's GPUs, or train on CPUs with ACCELERATE_USE_CPU=true",
    "group of one": "each formed a group of one; "
    "call init_process_group without rank and world_size, which it finds in the environment",
}
_ONCE_PER_MACHINE = ("prepare_data", "main_process_first", "rank_zero_first")
_UNOBSERVED = re.compile(
    r"PYTHONPATH=(?!.*\$\{?(PYTHONPATH|OARLOCK_STARTUP_DIR))|(unset|-u) PYTHONPATH|\benv -(i\b| )"
    r"|python[0-9.t]*( -[A-Za-z]+)* -[bBOqsuv]*[IES]"
)
_PREFIXES = re.compile(r"env|time|nohup|nice|timeout|[0-9]+[smhd]?|\w+=.*")
_HARMLESS = {"cd", "echo", "exit", "export", "mkdir", "set", "sleep", "tee", "true", "ulimit"}


def about_gpus(spec: JobSpec) -> list[str]:
    warnings = []
    for name, role in spec.roles.items():
        gpus, processes, own = role.resources.gpu, role.processes, calls(role.command)
        if gpus in (0, processes) or not all(map(_launchers.count_is_known, own)):
            continue
        has = f"each {name} has {_counted(gpus, 'GPU', 's')} for "
        has += _counted(processes, "process", "es")
        if gpus < processes:
            text = f"{has}, as --gpu counts per replica; for one each, use --gpu {processes}"
        elif launcher(spec) in ("kubeflow", "none"):
            continue  # the command may start more
        elif own:
            flag = _launchers.count_flag(own[0])
            text = f"{has}; for one on each GPU, leave out --processes and {flag}"
        else:
            text = f"{has}; for one on each GPU, use --processes {gpus}"
            if processes == 1:
                text += ', unless the command starts them itself (launcher = "torchrun" or "none")'
        if own and own[0].launcher == "deepspeed" and processes > 1:
            text += ". With --num_gpus, deepspeed takes a machine's first GPUs, whoever has them"
        warnings.append(text)
    return warnings


def about_attempt(
    job: Job, replicas: Sequence[ReplicaState], reports: Mapping[str, Sequence[str]]
) -> list[str]:
    workers = [replica for replica in replicas if not job.spec.roles[replica.role].service]
    prefix = f"{job.attempt} "
    facts = {
        replica.name: {
            line.removeprefix(prefix)
            for line in reports.get(replica.name, ())
            if line.startswith(prefix)
        }
        for replica in workers
    }
    warnings = []
    ever = {line.partition(" ")[2] for lines in reports.values() for line in lines}
    split = all("leads" in own for own in facts.values())
    met = "met" in ever or ("met elsewhere" in ever and not split)
    if not met and (cause := _why_apart(job, workers, facts)):
        warnings.append(f"the ranks never formed one process group: {cause}")
    ranks = sum(job.spec.roles[replica.role].processes for replica in replicas)
    for step in _ONCE_PER_MACHINE:
        if sum(f"once {step}" in own for own in facts.values()) > 1:
            warnings.append(
                f"{step} ran in several replicas at once on one disk, because each has a "
                f"LOCAL_RANK 0; on one machine, use one replica with --processes {ranks}"
            )
    return warnings


def _why_apart(
    job: Job, replicas: Sequence[ReplicaState], facts: Mapping[str, set[str]]
) -> str | None:
    """None unless the reports show that the ranks stayed apart."""
    commands = {replica.name: job.spec.roles[replica.role].command for replica in replicas}
    if any(map(_hides_python, commands.values())):
        return None
    ended = [replica for replica in replicas if replica.status in ("succeeded", "failed")]
    for fact, cause in _CAUSES.items():
        if ended and all(fact in facts[replica.name] for replica in ended):
            processes = job.spec.roles[ended[0].role].processes
            return cause.format(processes=processes, replicas=sum(job.sizes.values()))
    absent = [
        replica.name
        for replica in ended
        if replica.status == "succeeded"
        and _never_joined(commands[replica.name], facts[replica.name])
    ]
    if any("may have met" in own for own in facts.values()):
        return None
    if len(absent) == len(replicas):
        return (
            "the script never called torch.distributed.init_process_group, "
            "so each rank ran as a separate copy"
        )
    waiting = [r.name for r in ended if r.status == "failed" and "joining" in facts[r.name]]
    if absent and waiting:
        return f"{absent[0]} ended without calling init_process_group, where {waiting[0]} waited"
    return None


def _never_joined(command: Command, facts: set[str]) -> bool:
    """A Python that did not train may only have prepared for a program that reports nothing."""
    if "joining" in facts:
        return False
    if facts & {"trained", *_CAUSES}:
        return True
    return "rank" in facts and "reached out" not in facts and _only_python(command)


def _hides_python(command: Command) -> bool:
    """Whether it runs a Python that skips the start-up code."""
    return any(
        _UNOBSERVED.search(" ".join(word.text for word in words))
        for words in simple_commands(keeping_startup(command))
    )


def _only_python(command: Command) -> bool:
    for words in simple_commands(command):
        if call := call_in(words):
            if "no-python" in call.options:
                return False
            continue
        name = next((basename(w) for w in program(words) if not _PREFIXES.fullmatch(w)), "true")
        if not (PYTHON.fullmatch(name) or name.endswith(".py") or name in _HARMLESS):
            return False
    return True


def _counted(count: int, noun: str, plural: str) -> str:
    return f"{count} {noun}{plural if count > 1 else ''}"
