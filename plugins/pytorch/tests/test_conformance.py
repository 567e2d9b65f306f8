import pytest

from oarlock.testing import JobConformance
from oarlock_pytorch import PyTorch


class TestWorkers(JobConformance):
    plugin = PyTorch


class TestSeveralProcesses(TestWorkers):
    @pytest.fixture
    def job_keys(self):
        role = {"command": "python train.py", "processes": 2}
        return {"roles": {"master": role, "worker": {**role, "replicas": 2}}}
