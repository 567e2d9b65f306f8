import pytest

from oarlock.testing import JobConformance
from oarlock_ray import RayJob


class TestOneRole(JobConformance):
    plugin = RayJob


class TestHeadAndWorkers(TestOneRole):
    @pytest.fixture
    def job_keys(self):
        gpus = {"resources": {"gpu": 1}, "options": {"ray": {"start_params": {"num-cpus": 2}}}}
        roles = {"small": {"replicas": 2}, "head": {"command": "python train.py"}, "big": gpus}
        return {"roles": roles, "options": {"ray": {"runtime_env": {"pip": ["emoji"]}}}}
