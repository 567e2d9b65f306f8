"""What people bring from torchrun, Slurm, Docker and kubectl.

A spelling with one meaning is translated. For the others, the message gives ours.
"""

import re
from collections.abc import Callable

import click

COMMANDS = {
    **dict.fromkeys(("ps", "ls", "squeue"), "list"),
    **dict.fromkeys(("cancel", "kill", "scancel"), "stop"),
    **dict.fromkeys(("rm", "remove"), "delete"),
    **dict.fromkeys(("describe", "inspect", "show"), "status"),
    "log": "logs",
}
COMMAND_HINTS = {
    **dict.fromkeys(("get", "jobs", "sacct"), "`oarlock list` lists jobs, and `status` shows one"),
    **dict.fromkeys(("apply", "create", "sbatch"), "`oarlock submit FILE` queues a job"),
    **dict.fromkeys(
        ("launch", "srun", "start"), "`oarlock run` runs a job, and `submit` queues it"
    ),
    **dict.fromkeys(("attach", "tail"), "`oarlock logs -f JOB` follows a job"),
    **dict.fromkeys(("pause", "hold"), "`oarlock suspend JOB` frees a job's resources for now"),
    **dict.fromkeys(("unpause", "release"), "`oarlock resume JOB` queues a suspended job again"),
    "sinfo": "`oarlock nodes` shows what is free",
    "prune": "`oarlock delete --older-than 30d` removes old jobs",
}


def _gres(value: str) -> list[str]:
    if not (match := re.fullmatch(r"gpu(?::([0-9]+))?", value)):
        raise click.UsageError(f"--gres {value}: write --gpu N, which counts GPUs per replica")
    return ["--gpu", match[1] or "1"]


def _mem(value: str) -> list[str]:
    """Slurm's units are powers of 1024, and a bare number is in M."""
    match = re.fullmatch(r"([0-9]+)(?:([KMGT])B?)?", value, re.IGNORECASE)
    return ["--memory", f"{match[1]}{(match[2] or 'M').upper()}i" if match else value]


def _time(value: str) -> list[str]:
    if re.fullmatch(r"[0-9.]+", value):
        raise click.UsageError(f"--time {value} has no unit; for minutes, write --timeout {value}m")
    return ["--timeout", value]


def _renamed(flag: str) -> Callable[[str], list[str]]:
    return lambda value: [flag, value]


FLAGS_WITH_VALUES: dict[str, Callable[[str], list[str]]] = {
    **dict.fromkeys(("--gpus", "--gpus-per-node", "--gpus-per-task"), _renamed("--gpu")),
    **dict.fromkeys(("--cpus", "--cpus-per-task"), _renamed("--cpu")),
    **dict.fromkeys(("--job-name", "-J"), _renamed("--name")),
    **dict.fromkeys(("--nodes", "-N"), _renamed("--replicas")),
    **dict.fromkeys(("--nproc", "--nprocs"), _renamed("--processes")),
    "--stop-timeout": _renamed("--grace-period"),
    "--gres": _gres,
    "--mem": _mem,
    "--time": _time,
}
SWITCHES: dict[str, list[str]] = {"-it": ["-i"], "-ti": ["-i"], "--pty": ["-i"], "--standalone": []}

_RENDEZVOUS = "leave it out; Oarlock tells the replicas where to meet"
_FLAG_HINTS = {
    **dict.fromkeys(("--master-addr", "--master-port", "--node-rank", "--local-addr"), _RENDEZVOUS),
    **dict.fromkeys(("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf"), _RENDEZVOUS),
    **dict.fromkeys(("-d", "--detach"), "`oarlock submit` queues a job and returns at once"),
    **dict.fromkeys(("-v", "--volume", "--mount"), "a local job sees all of your files already"),
    **dict.fromkeys(("-w", "--workdir", "--chdir"), "change to that folder, or set working_dir"),
    "-o": "`oarlock logs JOB` prints the log, --json prints JSON, and --output keeps a path",
    **dict.fromkeys(("--array", "-a"), "write --grid i=0..9, and {i} in the command"),
    "--dependency": "write --after JOB, or --after-any JOB",
    **dict.fromkeys(("--partition", "-p"), "a job waits in a queue: --queue NAME"),
    **dict.fromkeys(("--requests", "--limits"), "write --cpu, --memory and --gpu"),
    **dict.fromkeys(("--env-file", "--export"), "write -e NAME=VALUE, or -e NAME for the shell's"),
    "-t": "write --timeout for a time limit, or -i for a terminal",
    "-m": "write --memory for a size, or python -m MODULE to run a module",
    "--module": "write python -m MODULE",
    "--no-python": "put the program after --",
    "-c": "write --cpu",
    **dict.fromkeys(("--ntasks", "--ntasks-per-node"), "write -n MACHINES and --processes EACH"),
    "--restart": "write --max-restarts N",
    "--rm": "leave it out; ttl in a job file, or `oarlock delete`, removes a finished job",
    "--shm-size": "leave it out; shared memory is limited only by the replica's memory",
}


# By command and flag.
OTHER_FLAG_HINTS = {
    **dict.fromkeys([("stop", "-9"), ("stop", "-f"), ("stop", "-s")], "--force kills at once"),
    **dict.fromkeys([("stop", "-t"), ("stop", "--time")], "the job has its own --grace-period"),
    **dict.fromkeys([("delete", "-f"), ("delete", "--force")], "it stops live jobs anyway"),
    **dict.fromkeys([("list", "-o"), ("status", "-o")], "--json prints JSON"),
    ("logs", "-n"): "write --tail N",
    ("logs", "-p"): "write --attempt N for an earlier attempt",
}


def unknown_flag(flag: str, known: list[str]) -> click.UsageError:
    from difflib import get_close_matches

    hint = _FLAG_HINTS.get(flag)
    if hint is None:
        close = get_close_matches(flag, known, n=1, cutoff=0.8)
        own = "a script's own flags go after it, and for a job file after --"
        hint = f"did you mean {close[0]}?" if close else own
    return click.UsageError(f"no such option {flag}: {hint}")
