from pathlib import Path

import pytest

from slurm_lab import SlurmLab


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.slurm)


@pytest.fixture
def lab(oarlock):
    """A `SlurmLab`. The test fails if its jobs leave anything in Slurm or on its nodes."""
    lab = SlurmLab(oarlock)
    yield lab
    lab.close()
