"""Reads srun's command line, and the variables that stand for its options."""

import os
import re

from .job import RefusedError, warn

# As for getopt: `=` takes a value, and `?` may have one that is joined to it.
_HONOURED = """
    N:nodes= n:ntasks= ntasks-per-node= tasks-per-node= ntasks-per-gpu= w:nodelist= x:exclude=
    r:relative= c:cpus-per-task= G:gpus= gpus-per-node= gpus-per-task= gres= gpu-bind= export=
    D:chdir= o:output= e:error= i:input= open-mode= J:job-name= m:distribution= W:wait= t:time=
    jobid= mpi= l:label K:kill-on-bad-exit? overlap O:overcommit s:oversubscribe
"""
# These ask for what happens anyway, or mean nothing to a step inside an allocation.
_HARMLESS = """
    u:unbuffered exact whole exclusive? Q:quiet v:verbose A:account= p:partition= q:qos=
    reservation= comment= mail-type= mail-user= X:disable-status slurmd-debug= propagate?
"""
_IGNORED = """
    cpu-bind= cpu_bind= mem-bind= mem_bind= accel-bind= hint= mem= mem-per-cpu= mem-per-gpu=
    cpus-per-gpu= threads-per-core= ntasks-per-core= ntasks-per-socket= cores-per-socket=
    sockets-per-node= B:extra-node-info= gres-flags= cpu-freq= gpu-freq= network= C:constraint=
    signal= pty k:no-kill? I:immediate? resv-ports? profile= acctg-freq= tmp= mincpus= nice?
    container-image= container-mounts= container-workdir= container-name= container-env=
    container-mount-home no-container-mount-home container-remap-root no-container-remap-root
    container-writable container-readonly no-container-entrypoint
"""
_REFUSED = """
    multi-prog het-group= pack-group= prolog= epilog= task-prolog= task-epilog= bcast?
    E:preserve-env test-only container= container-entrypoint tres-per-task= tres-bind= F:nodefile=
"""
_VARIABLES = {
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_NTASKS": "ntasks",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_NTASKS_PER_GPU": "ntasks-per-gpu",
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_EXPORT_ENV": "export",
    "SRUN_EXPORT_ENV": "export",
    "SLURM_LABELIO": "label",
    "SLURM_OVERLAP": "overlap",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_WAIT": "wait",
}


def _entries(*tables: str) -> "list[tuple[str, str, str]]":
    return re.findall(r"(?:(\w):)?([\w-]+)([=?]?)", " ".join(tables))


_ALL = _entries(_HONOURED, _HARMLESS, _IGNORED, _REFUSED)
_TAKES = {name: takes for _, name, takes in _ALL}
_SHORT = {letter: name for letter, name, _ in _ALL if letter}


class Arguments:
    """`given` are the options of the command line, and `values` those over the variables'."""

    def __init__(self, words: "list[str]") -> None:
        self.given: dict[str, str] = {}
        self.command = list(words)
        while self.command and self.command[0].startswith("-"):
            word = self.command.pop(0)
            if word == "--":
                break
            if word.startswith("--"):
                self._read_long(word)
            else:
                self._read_short(word)
        if not self.command:
            raise RefusedError("No command given to execute.")
        if ":" in self.command:
            raise RefusedError("a heterogeneous step, with `:`, works only on Slurm")
        inherited = {name: os.environ[key] for key, name in _VARIABLES.items() if key in os.environ}
        self.values = {**inherited, **self.given}

    def _read_long(self, word: str) -> None:
        start, joined, value = word[2:].partition("=")
        names = [start] if start in _TAKES else [n for n in _TAKES if n.startswith(start)]
        if len(names) == 1:
            self._take(names[0], value if joined else None)
        elif joined and not names:
            warn(f"srun --{start} is ignored off Slurm")
        else:  # nothing says whether the next word is its value or the command
            raise RefusedError(f"--{start} is not known off Slurm")

    def _read_short(self, word: str) -> None:
        for at, letter in enumerate(word[1:], 2):
            if letter not in _SHORT:
                raise RefusedError(f"-{letter} is not known off Slurm")
            takes = _TAKES[_SHORT[letter]]
            self._take(_SHORT[letter], (takes and word[at:]) or None)
            if takes:
                break

    def _take(self, name: str, value: "str | None") -> None:
        if value is None and _TAKES[name] == "=":
            if not self.command:
                raise RefusedError(f"--{name} needs a value")
            value = self.command.pop(0)
        if any(name == entry[1] for entry in _entries(_REFUSED)):
            raise RefusedError(f"--{name} works only on Slurm")
        if any(name == entry[1] for entry in _entries(_IGNORED)) and value not in ("none", "0"):
            warn(f"srun --{name} is ignored off Slurm")
        name = "ntasks-per-node" if name == "tasks-per-node" else name
        self.given[name] = "1" if value is None else value

    def number(self, name: str, least: int = 1) -> "int | None":
        """Of `-N 2-4` the first, and of `--gpus=a100:2` the last."""
        text = self.values.get(name)
        if text is None:
            return None
        match = re.fullmatch(r"(?:[\w.-]+:)?(\d{1,7})(?:-\d+)?", text.strip())
        if not match or int(match.group(1)) < least:
            raise RefusedError(f'Invalid numeric value "{text}" for --{name}.')
        return int(match.group(1))

    def is_on(self, name: str) -> bool:
        return self.values.get(name, "0") != "0"
