"""Finds the mpirun that belongs to a program."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

from oarlock_mpi._replica.job import MPIError

_NAMES = ("mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.hydra")
_TITLES = {"openmpi": "Open MPI", "mpich": "MPICH"}
_LIBRARIES = {"openmpi": rb"\0libmpi\.so\.[24]0\0", "mpich": rb"\0libmpi(ch)?\.so\.12\0"}
# That /bin/sh lies beside the system's mpirun says nothing of the ranks.
_SYSTEM_TOOL = re.compile(r"(/usr)?/bin/(?!python).*")
_MAX_HEADER_BYTES = 4 << 20


class Mpirun:
    """What `--version` says of it. With no path, it is one that the command will bring itself."""

    def __init__(self, path: str = "") -> None:
        said = _version(path) if path else b""
        self.path, self.implementation = path, ""
        self.is_open_mpi_4 = bool(re.search(rb"Open ?(MPI|RTE)\) [1-4]\.", said))
        if re.search(rb"Open ?(MPI|RTE)|open-mpi", said):
            self.implementation = "openmpi"
        elif re.search(rb"HYDRA|Intel\(R\) MPI", said):
            self.implementation = "mpich"


def find_mpirun(programs: "Sequence[str]", wanted: str) -> Mpirun:
    """Another MPI's would start ranks that each take themselves for the whole job.

    One beside a program comes first, as in a conda environment that was not activated.
    """
    paths = {program: shutil.which(program) or "" for program in programs}
    if wanted == "auto":
        linked = map(_linked_with, filter(None, paths.values()))
        wanted = next((name for name in linked if name != "auto"), wanted)
    folders = [
        os.path.dirname(program)
        for program, path in paths.items()
        if path and os.sep in program and not _SYSTEM_TOOL.fullmatch(program)
    ]
    for folder in [*folders, *os.get_exec_path()]:
        for found in filter(None, (shutil.which(name, path=folder) for name in _NAMES)):
            mpirun = Mpirun(os.path.abspath(found))
            if mpirun.implementation and wanted in ("auto", mpirun.implementation):
                return mpirun
    title = _TITLES.get(wanted, "Open MPI or MPICH")
    raise MPIError(f"no mpirun or mpiexec of {title} is on the PATH; install it, or set PATH")


def _linked_with(path: str) -> str:
    try:
        with open(path, "rb") as file:
            header = file.read(_MAX_HEADER_BYTES)
    except OSError:
        return "auto"
    found = [name for name, library in _LIBRARIES.items() if re.search(library, header)]
    return found[0] if len(found) == 1 else "auto"


def _version(mpirun: str) -> bytes:
    try:
        return subprocess.check_output(
            [mpirun, "--version"], stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
    except (OSError, subprocess.CalledProcessError):
        return b""
