"""Tests change the whole cluster, so each pytest worker needs one of its own."""

import os
import zlib
from pathlib import Path

import pytest

from lab import Lab, lab_folder


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.cluster)


@pytest.fixture
def lab(oarlock, request):
    """A `Lab`. The test fails if anything of Oarlock's is left in the cluster after its jobs."""
    lab_folder()
    lab = Lab(oarlock, f"test-{zlib.crc32(request.node.nodeid.encode()):x}-{os.getpid()}")
    yield lab
    lab.close()
