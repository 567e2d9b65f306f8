import pytest

from oarlock.testing import JobConformance
from oarlock_mpi import MPI


class TestWorkers(JobConformance):
    plugin = MPI


class TestWithALauncher(TestWorkers):
    @pytest.fixture
    def job_keys(self):
        roles = {"launcher": {"command": "mpirun train"}, "worker": {"replicas": 2, "processes": 2}}
        return {"roles": roles, "options": {"mpi": {"launcher_is_worker": True}}}
