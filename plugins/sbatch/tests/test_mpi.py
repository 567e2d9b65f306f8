"""Real MPIs in a script, on this machine."""

import socket

import psutil
import pytest

from batch_scripts import write_job
from mpi_installs import RANK, facts, mpi_bin

pytestmark = pytest.mark.mpi


def test_mpirun_finds_the_nodes_and_srun_never_leaves_ranks_alone(oarlock):
    addresses = [found for each in psutil.net_if_addrs().values() for found in each]
    ipv4 = {found.address for found in addresses if found.family == socket.AF_INET}
    assert ipv4 == {"127.0.0.1"}, "this test needs a private network: use `tox -e mpi`"
    # Nothing joins the pieces of a line that mpirun itself passes on.
    oarlock.write("rank.py", f"import sys; sys.stdout.reconfigure(write_through=False)\n{RANK}")
    body = f"""
    PATH={mpi_bin("openmpi4")}:$PATH mpirun python rank.py
    srun {mpi_bin("mpich")}/python rank.py >/dev/null || echo mpich failed
    srun {mpi_bin("openmpi5")}/python rank.py >/dev/null
    """
    job = oarlock.json("run", write_job(oarlock, body), status=1)
    log = oarlock.log(job["id"])
    assert facts(log) == ["3 worker-0", "3 worker-1"]
    assert "mpich failed" in log
    assert "srun cannot join MPI's ranks" in log
