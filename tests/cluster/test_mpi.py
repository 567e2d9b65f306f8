"""Real MPIs across three nodes, in an image that has no sshd."""

import pytest

from mpi_installs import RANK, facts, mpi_path

pytestmark = pytest.mark.nodes
SPREAD = """pods.pod_patch.spec.topologySpreadConstraints = [{ maxSkew = 1, \
topologyKey = 'kubernetes.io/hostname', whenUnsatisfiable = 'DoNotSchedule', \
labelSelector.matchLabels.a = 'b' }]"""


def run(oarlock, lab, mpi, roles):
    lab.grant("oarlock-nodes")
    lab.configure(SPREAD)
    oarlock.write("rank.py", RANK)
    keys = {"framework": "mpi", "runtime": "prod", "labels": {"a": "b"}, "roles": roles}
    job = oarlock.client.submit({**keys, "env": {"PATH": mpi_path(mpi)}})
    job = oarlock.client.wait(job.id, 200)
    log = oarlock.log(job.id)
    assert len({replica.node for replica in job.replicas}) == 3, log
    return job, log


def test_open_mpi_reduces_across_nodes(oarlock, lab):
    worker = {"command": "python rank.py", "replicas": 3}
    job, log = run(oarlock, lab, "openmpi5", {"worker": worker})
    assert (job.status, [*job.warnings]) == ("succeeded", []), log
    assert facts(log) == ["6 worker-0", "6 worker-1", "6 worker-2"]


@pytest.mark.parametrize("mpi", ["openmpi4", "mpich"])
def test_a_launchers_mpirun_finds_its_workers_and_a_crash_is_named(oarlock, lab, mpi):
    launcher = {"command": ["mpirun", "python", "rank.py", "raise ValueError(facts)"]}
    job, log = run(oarlock, lab, mpi, {"launcher": launcher, "worker": {"replicas": 2}})
    assert "rank 1 on worker-1 exited with code 1: ValueError: [3, 'worker-1']" in job.reason, log
