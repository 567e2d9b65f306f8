"""The example manifests train, unmodified."""

import json

import pytest

from foreign import EXAMPLES, assert_trained, kubeflow, replica

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(
    "name", ["pytorchjob.yaml", "paddlejob.yaml", "job.yaml", "jobset.yaml", "trainjob.yaml"]
)
def test_the_example_trains(oarlock, name):
    assert_trained(oarlock("run", EXAMPLES / name).stdout, 2)


def test_an_elastic_job_trains_under_its_own_torchrun(oarlock):
    command = ["torchrun", "--nnodes=1:2", str(EXAMPLES / "fit_torch.py"), "--steps=100"]
    roles = {"Worker": replica(2, restart="Never", command=command)}
    job = kubeflow(roles=roles, elasticPolicy={"minReplicas": 1, "maxReplicas": 2})
    assert_trained(oarlock("run", "-", input=json.dumps(job)).stdout, 2)
