"""The oldest Python that Oarlock's shipped code supports."""

import functools
import os
import subprocess

import pytest


@functools.cache
def python36():
    """Its path. Without a real one, the test fails."""
    path = os.environ.get("OARLOCK_TEST_PYTHON36")
    if not path:
        pytest.fail("these tests need Python 3.6: run them with `tox -e old-python`")
    version = subprocess.check_output([path, "-V"], text=True, timeout=60)
    assert version.startswith("Python 3.6."), f"{path} is {version}"
    return path
