"""Builders of other projects' manifests, and the public examples beside the checkout."""

import csv
import re

import pytest

from scratch import ROOT

EXAMPLES = ROOT / "examples/manifests"
_PUBLIC = ROOT.parent / "shared/data/manifests"
_SPECS = {"PyTorchJob": "pytorch", "PaddleJob": "paddle", "TFJob": "tf", "XGBoostJob": "xgb"}
# By file: what its refusal must name.
REFUSED = {
    "pytorch-aws-fsdp-envsubst.yaml": "Worker.replicas",
    "volcano-invalid-minavailable.yaml": "spec.minAvailable",
    "volcano-queues-hierarchical.yaml": "Queue",
}


def install_frameworks(oarlock):
    """The example plugins. Returns the variables under which they are visible."""
    for name in ("tensorflow", "xgboost"):
        source = ROOT / f"examples/plugins/oarlock-{name}/src/oarlock_{name}/__init__.py"
        env = oarlock.install(name, source.read_text(), f"oarlock_{name}")
    return env


def public_examples():
    """By path: the starting replicas of each role."""
    if not _PUBLIC.is_dir():
        pytest.skip("the public manifests are other people's files, and not beside this checkout")
    rows = csv.DictReader((_PUBLIC / "SOURCES.tsv").read_text().splitlines(), delimiter="\t")
    return {
        _PUBLIC / row["file"]: re.findall(r"([\w-]+)=(\d+)", row["expected_replicas"])
        for row in rows
    }


def replica(replicas=1, pod=None, restart=None, **container):
    container = {"name": "trainer", "image": "image", "command": ["train"], **container}
    spec = {"containers": [container], **(pod or {})}
    return {"replicas": replicas, "restartPolicy": restart, "template": {"spec": spec}}


def manifest(api_version, kind, metadata=None, **spec):
    metadata = {"name": "demo", **(metadata or {})}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def kubeflow(kind="PyTorchJob", roles=None, **spec):
    roles = roles or {"Master": replica(restart="Never"), "Worker": replica(2, restart="Never")}
    return manifest("kubeflow.org/v1", kind, **{f"{_SPECS[kind]}ReplicaSpecs": roles}, **spec)


def volcano(tasks, **spec):
    tasks = [{"name": name, **task} for name, task in tasks.items()]
    return manifest("batch.volcano.sh/v1alpha1", "Job", tasks=tasks, **spec)


def assert_trained(log, world):
    """For the output of the examples' scripts."""
    ends = re.findall(rf"rank (\d+) of {world}: slope (\S+)", log)
    assert sorted(int(rank) for rank, _ in ends) == list(range(world)), log
    [slope] = {slope for _, slope in ends}
    assert float(slope) == pytest.approx(3, abs=0.05)
