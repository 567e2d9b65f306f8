"""The unmodified examples, across nodes."""

import re

import pytest

from scratch import ROOT
from stacks import learnt, under_torchrun

EXAMPLES = ROOT / "examples"


def train(oarlock, *args, nodes):
    job = oarlock.json("run", "--env", "OMP_NUM_THREADS=1", *args)
    assert len({replica["node"] for replica in job["replicas"]}) == nodes
    assert job["warnings"] == []
    return oarlock.log(job["id"])


@pytest.mark.parametrize(("framework", "nodes"), [("pytorch", 3), ("paddle", 2)])
def test_the_example_trains(oarlock, lab, framework, nodes):
    log = train(oarlock, EXAMPLES / framework / "job.toml", nodes=nodes)
    ends = re.findall(r"final loss ([\d.]+), weights (\w+)", log)
    assert len(ends) == nodes, log
    assert len({weights for _, weights in ends}) == 1
    assert max(float(loss) for loss, _ in ends) < 0.01


def test_lightning_forms_the_jobs_group_and_not_slurms(oarlock, lab):
    log = train(oarlock, "-n", 2, "--processes", 1, EXAMPLES / "lightning/job.toml", nodes=2)
    assert learnt(log) == under_torchrun("lightning")


def test_lightning_with_several_processes_on_each_node(oarlock, lab):
    assert learnt(train(oarlock, "-n", 2, EXAMPLES / "lightning/job.toml", nodes=2), world=4)


def test_jax_forms_the_jobs_group_and_not_slurms(oarlock, lab):
    log = train(oarlock, EXAMPLES / "plugins/oarlock-jax/examples/job.toml", nodes=2)
    ends = re.findall(r"rank (\d) of 2: shard \w+, loss ([\d.]+), model (\w+)", log)
    assert sorted(rank for rank, _, _ in ends) == ["0", "1"]
    [(loss, _)] = {end[1:] for end in ends}
    assert float(loss) < 0.01
