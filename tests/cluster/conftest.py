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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The cluster's logs go with it, and its own faults look like Oarlock's."""
    report = yield
    if report.failed and "LAB_LOGS" in os.environ:
        for log in sorted(Path(os.environ["LAB_LOGS"]).iterdir()):
            if log.name.startswith(("kubelet", "containerd", "exits")):
                lines = log.read_text(errors="replace").splitlines()
                report.sections.append((log.name, "\n".join(line[:400] for line in lines[-8:])))
    return report


@pytest.fixture
def lab(oarlock, request):
    """A `Lab`. The test fails if anything of Oarlock's is left in the cluster after its jobs."""
    lab_folder()
    lab = Lab(oarlock, f"test-{zlib.crc32(request.node.nodeid.encode()):x}-{os.getpid()}")
    yield lab
    lab.close()
