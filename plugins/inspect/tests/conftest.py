import pexpect
import pytest

from serving import server

__all__ = ["server"]


@pytest.fixture
def terminal(oarlock):
    """Starts a shell command on a terminal of 31 rows and 99 columns."""
    opened = []

    def start(command):
        options = {"encoding": "utf-8", "dimensions": (31, 99), "timeout": 60}
        opened.append(pexpect.spawn("sh", ["-c", command], **options))
        return opened[-1]

    yield start
    for child in opened:
        child.close(force=True)
