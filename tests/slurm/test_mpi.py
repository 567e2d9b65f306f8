"""Real MPIs on Slurm, which they must not detect. The replicas' own Python is 3.6."""

import os

import pytest

from mpi_installs import RANK, facts, mpi_path
from old_python import python36


def finish(oarlock, lab, mpi, roles, **keys):
    oarlock.write("rank.py", RANK)
    env = {"PATH": mpi_path(mpi), "SHOW": "CUDA_VISIBLE_DEVICES", "OARLOCK_RSH_PYTHON": python36()}
    job = lab.finish(None, framework="mpi", roles=roles, env=env, working_dir=os.getcwd(), **keys)
    return job, oarlock.log(job.id)


@pytest.mark.parametrize("mpi", ["openmpi4", "openmpi5", "mpich"])
def test_replicas_that_share_a_node_keep_their_own_gpus(oarlock, lab, mpi):
    worker = {"command": "python rank.py", "replicas": 3, "resources": {"gpu": 2}}
    job, log = finish(oarlock, lab, mpi, {"worker": worker}, slurm={"sbatch": ["--nodes=2"]})
    assert (job.status, [*job.warnings]) == ("succeeded", []), log
    ranks = sorted(said.split() for said in facts(log))
    assert [said[:2] for said in ranks] == [["6", f"worker-{index}"] for index in range(3)]
    nodes = [replica.node for replica in job.replicas]
    assert (len(set(nodes)), len(set(zip(nodes, (said[2] for said in ranks), strict=True)))) == (
        2,
        3,
    )


def test_a_crash_under_a_launcher_is_named(oarlock, lab):
    launcher = {"command": "mpirun python rank.py 'sys.exit(3)'"}
    job, log = finish(oarlock, lab, "openmpi5", {"launcher": launcher, "worker": {"replicas": 2}})
    assert "rank 1 on worker-1 exited with code 3" in job.reason, log
