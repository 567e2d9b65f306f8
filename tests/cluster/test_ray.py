"""Real Ray, as pods on several nodes."""

import pytest

from ray_jobs import example_job, facts, require_private_network

pytestmark = [pytest.mark.nodes, pytest.mark.timeout(900)]


def test_the_example_trains_across_nodes(oarlock, lab):
    require_private_network()
    lab.grant("oarlock-nodes")
    # Each asks for more than half of a node's GPUs.
    job = example_job(oarlock, 1, resources={"cpu": 1, "gpu": 5})
    info = oarlock.client.wait(oarlock.client.submit({**job, "runtime": "prod"}).id, 800)
    log = oarlock.log(info.id)
    assert info.status == "succeeded", f"{info.reason}\n{log}"
    assert log.count("learnt y = 3.00 x + 2.00 on 2 nodes") == 1
    nodes = facts(log)["nodes"].values()
    assert len({node["NodeManagerAddress"].rpartition(".")[0] for node in nodes}) == 2
    assert [(node["Resources"]["CPU"], node["Resources"]["GPU"]) for node in nodes] == [(1, 5)] * 2
