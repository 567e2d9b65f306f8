"""Kubernetes' manifests on Slurm."""

import pytest

from foreign import EXAMPLES, assert_trained
from mpi_installs import mpi_path


@pytest.mark.parametrize("name", ["jobset.yaml", "mpijob.yaml"])
def test_the_example_trains(oarlock, lab, name):
    flags = ["--env", f"PATH={mpi_path('mpich')}"] if name == "mpijob.yaml" else []
    assert_trained(oarlock("run", EXAMPLES / name, "--snapshot", *flags).stdout, 2)
