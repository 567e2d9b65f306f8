"""The real MPIs that tests run, and a program for their ranks."""

import os
import re
from pathlib import Path

import pytest

NAMES = ("openmpi4", "openmpi5", "mpich")

# Its last rank runs the first argument, while the others wait in a barrier.
RANK = """
import os, signal, sys, time
from mpi4py import MPI
world, env = MPI.COMM_WORLD, os.environ
facts = [world.allreduce(world.rank + 1), env["OARLOCK_ROLE"] + "-" + env["OARLOCK_INDEX"]]
facts += [env.get(name, "-") for name in env.get("SHOW", "").split()]
print("rank %d:" % world.rank, *facts)  # in pieces, since Python's output is unbuffered
world.barrier()
if world.rank == world.size - 1 and sys.argv[1:]:
    exec(sys.argv[1])
world.barrier()
"""


def mpi_bin(name):
    """The folder with its mpirun and its Python. Without one, the test fails."""
    folder = Path(os.environ.get("OARLOCK_TEST_MPI", ""), name, "bin")
    if not (folder / "mpirun").exists():
        pytest.fail("these tests need the MPIs in $OARLOCK_TEST_MPI: run them with `tox -e mpi`")
    return folder


def mpi_path(name):
    return f"{mpi_bin(name)}:/usr/bin:/bin"


def facts(log):
    """What each rank printed, in the order of their ranks."""
    return [said for _, said in sorted(re.findall(r"rank (\d): (\d+ .*)", log))]
