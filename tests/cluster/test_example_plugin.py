"""A plugin from outside, which knows nothing of Kubernetes, trains its example across pods."""

import re

from scratch import ROOT


def test_xgboost_learns_one_model_from_two_shards(oarlock, lab):
    job = ROOT / "examples/plugins/oarlock-xgboost/examples/job.toml"
    log = oarlock("run", job, "--runtime", "prod").stdout
    ends = re.findall(r"rank (\d) of 2: shard (\w+), loss (\S+), model (\w+)", log)
    ranks, shards, losses, models = zip(*ends, strict=True)
    assert sorted(ranks) == ["0", "1"]
    assert (len(set(shards)), len(set(models))) == (2, 1)
    assert max(map(float, losses)) < 1e-3
    [info] = oarlock.client.list()
    assert {(replica.name, replica.node) for replica in info.replicas} == {
        (name, "lab") for name in ("tracker-0", "worker-0", "worker-1")
    }
