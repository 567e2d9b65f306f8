"""The first release, which tests take from git's history."""

import sys

import pytest

RELEASE = "a671ddf460dcdba616c80ed1470952debcccb4fd"

runs_the_release = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="the release cannot open a SQLite file on this Python"
)
