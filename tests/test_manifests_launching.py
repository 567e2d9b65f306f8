"""The example MPIJob and RayJob train, unmodified. Both need a private network namespace."""

import pytest

from foreign import EXAMPLES, assert_trained
from mpi_installs import mpi_path
from ray_jobs import require_private_network

pytestmark = pytest.mark.timeout(900)


@pytest.mark.mpi
def test_the_mpi_job_trains(oarlock):
    require_private_network()
    path = f"PATH={mpi_path('openmpi4')}"
    assert_trained(oarlock("run", EXAMPLES / "mpijob.yaml", "--env", path).stdout, 2)


@pytest.mark.ray
def test_the_ray_job_trains(oarlock):
    require_private_network()
    assert_trained(oarlock("run", EXAMPLES / "rayjob.yaml", timeout=800).stdout, 2)
