"""Real Ray, on several of Slurm's nodes."""

from pathlib import Path

import pytest

from ray_jobs import example_job, facts, require_private_network
from scratch import eventually
from slurm_lab import processes

pytestmark = pytest.mark.timeout(900)


def test_the_example_trains_across_nodes_and_leaves_nothing(oarlock, lab):
    require_private_network()
    job = example_job(oarlock, 1, resources={"cpu": 1, "gpu": 3, "memory": "4Gi"})
    info = oarlock.client.wait(oarlock.client.submit(job).id, 800)
    log = oarlock.log(info.id)
    assert info.status == "succeeded", f"{info.reason}\n{log}"
    assert log.count("learnt y = 3.00 x + 2.00 on 2 nodes") == 1
    nodes = facts(log)["nodes"].values()
    assert len({node["NodeManagerAddress"] for node in nodes}) == 2
    assert [(node["Resources"]["CPU"], node["Resources"]["GPU"]) for node in nodes] == [(1, 3)] * 2

    # Each host has a /tmp of its own.
    folders = [Path(f"/proc/{daemon.pid}/root/tmp") for daemon in processes("slurmd")]
    names = {Path(node["RayletSocketName"]).parts[2] for node in nodes} | {"ray"}
    assert len(folders) >= 3
    eventually(lambda: not any((folder / name).exists() for folder in folders for name in names))
    eventually(lambda: not processes("raylet") and not processes("gcs_server"))
