import pytest

from oarlock.testing import JobConformance
from oarlock_paddle import PaddleJob


class TestCollective(JobConformance):
    plugin = PaddleJob


class TestParameterServers(TestCollective):
    @pytest.fixture(params=[False, True], ids=["strict", "fault tolerant"])
    def job_keys(self, request):
        role = {"command": "python train.py", "replicas": 2}
        options = {"paddle": {"fault_tolerant": request.param}}
        return {"roles": {"pserver": role, "trainer": role}, "options": options}
