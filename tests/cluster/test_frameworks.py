"""The unmodified examples, across pods. Their second module exists only in the shipped code."""

import re

import pytest

from scratch import ROOT


@pytest.mark.parametrize(("example", "world", "most"), [("pytorch", 3, 0.01), ("paddle", 2, 0.001)])
def test_the_example_converges(oarlock, lab, example, world, most):
    log = oarlock("run", ROOT / "examples" / example / "job.toml", "--runtime", "prod").stdout
    ends = re.findall(r"rank (\d+) of \d+: final loss (\S+), weights (\w+)", log)
    assert sorted(int(rank) for rank, _, _ in ends) == list(range(world))
    assert len({weights for _, _, weights in ends}) == 1
    assert max(float(loss) for _, loss, _ in ends) < most


def test_each_pod_runs_several_ranks(oarlock, lab):
    job = ROOT / "examples/pytorch/job.toml"
    log = oarlock("run", job, "--runtime", "prod", "-n", 2, "--processes", 2).stdout
    weights = re.findall(r"rank \d of 4: final loss \S+, weights (\w+)", log)
    assert (len(weights), len(set(weights))) == (4, 1)


def test_the_command_example(oarlock, lab):
    log = oarlock("run", ROOT / "examples/command/job.toml", "--runtime", "prod").stdout
    assert sum(map(int, re.findall(r"found (\d+) primes", log))) == 9592
