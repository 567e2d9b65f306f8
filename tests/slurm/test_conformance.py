import pytest

from oarlock.testing import RuntimeConformance
from oarlock_slurm import SlurmRuntime


class TestSlurm(RuntimeConformance):
    plugin = SlurmRuntime

    @pytest.fixture(autouse=True)
    def _options(self, lab):
        self.options = lab.options
