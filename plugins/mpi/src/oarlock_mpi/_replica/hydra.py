"""Wraps MPICH's mpiexec, which has no variable that puts a program before each rank."""

import os
import re
import shutil
from collections.abc import Sequence

from oarlock_mpi._replica.job import LEADER_DIR, NODE_DIR
from oarlock_mpi._replica.variables import RANK_PROGRAM

_ARGUMENTS = {
    0: "genvnone|genvall|envnone|envall|prepend-rank|l|v|verbose|print-all-exitcodes|pmi-port"
    "|(enable|disable)-(x|auto-cleanup|hostname-propagation)",
    1: "n|np|ppn|perhost|f|hostfile|machinefile|hosts?|hostlist|wdir|g?envlist|iface|localhost"
    "|bind-to|binding|map-by|membind|(prepend|outfile|errfile)-pattern|outfile|errfile|usize"
    "|(launcher|bootstrap)(-exec)?|rmk|demux|gpus-per-proc|g|timeout|genv|env",
}
_RANK = (
    *("/bin/sh", "-c", f'exec "${{{NODE_DIR}:-${LEADER_DIR}}}/rank/{RANK_PROGRAM}" "$@"'),
    RANK_PROGRAM,
)


def with_rank_program(arguments: "Sequence[str]") -> "list[str]":
    """From an option that is not known on, they are left as they are."""
    done: list[str] = []
    rest = list(arguments)
    while rest:
        if rest[0].startswith("-"):
            name, joined, _ = rest[0].lstrip("-").partition("=")
            counts = [count for count, names in _ARGUMENTS.items() if re.fullmatch(names, name)]
            if not counts:
                break
            size = 1 if joined else 1 + counts[0]
            if name in ("genv", "env") and "=" not in "".join(rest[:2]):
                size = 3
        else:
            done += _RANK
            size = rest.index(":") + 1 if ":" in rest else len(rest)
        done, rest = done + rest[:size], rest[size:]
    return done + rest


def is_hydra(path: str) -> bool:
    folder = os.path.dirname(os.path.realpath(path))
    name = os.path.basename(os.path.realpath(path))
    return name == "mpiexec.hydra" and os.path.exists(f"{folder}/hydra_pmi_proxy")


def run_hydra(called_as: str, arguments: "Sequence[str]") -> None:
    own, name = os.path.split(called_as)
    path = os.pathsep.join(folder for folder in os.get_exec_path() if folder != own)
    real = shutil.which(name, path=path) or name
    os.execve(
        real, [real, *(with_rank_program(arguments) if is_hydra(real) else arguments)], os.environ
    )
