"""How a rank's parent leaves after an exit with 0. The tests play MPICH's proxy."""

import socket
import subprocess
import sys

import pytest

PARENT = """
from oarlock_mpi._replica import rank
rank._HYDRA_SECONDS = 600
rank._tell_hydra(0, 0)
"""


@pytest.fixture
def start_parent():
    started = []

    def start(connection):
        with connection:
            started.append(subprocess.Popen([sys.executable, "-c", PARENT], stdin=connection))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_without_finalize_it_stays_for_a_kill_that_comes_late(start_parent):
    proxy, connection = socket.socketpair()
    parent = start_parent(connection)
    with proxy:
        assert proxy.recv(1) == b""
    with pytest.raises(subprocess.TimeoutExpired):
        parent.wait(1)


def test_after_finalize_it_leaves_without_waiting(start_parent):
    proxy, connection = socket.socketpair()
    proxy.close()
    assert start_parent(connection).wait(120) == 0
