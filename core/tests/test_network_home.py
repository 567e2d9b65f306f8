"""A home on NFS or Lustre. The kernel's list of mounts is a stand-in."""

import contextlib
import errno
import fcntl
import os
import sqlite3
import time

import pytest

from oarlock import Client, OarlockError, PluginStore, Table
from oarlock._host.store import lease
from oarlock.testing import Simulation

JOB = {"roles": {"w": {"command": "true"}}}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def mount(kind):
        device = f"{os.major(tmp_path.stat().st_dev)}:{os.minor(tmp_path.stat().st_dev)}"
        lines = [
            "1 0 0:999 / /other rw - nfs a:/b rw",
            f"2 1 {device} / /a\\040b rw x:1 - {kind} c rw",
        ]
        (tmp_path / "mounts").write_text("\n".join(lines))
        monkeypatch.setattr(lease, "_MOUNTS", tmp_path / "mounts")

    return mount


@pytest.fixture
def log_in(monkeypatch):
    real = os.uname()
    return lambda name: monkeypatch.setattr(
        os, "uname", lambda: os.uname_result((real[0], name, *real[2:]))
    )


def journal_mode(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA journal_mode").fetchone()[0]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("nfs4", "delete"), ("lustre", "delete"), ("fuse.glusterfs", "delete"), ("ext4", "wal")],
)
@pytest.mark.parametrize("made_before", [False, True])
def test_stores_there_keep_no_write_ahead_log(oarlock, mount, kind, mode, made_before):
    if made_before:
        oarlock("run", "true")
        oarlock.close()
    mount(kind)
    with contextlib.closing(Simulation(oarlock.home)) as sim:
        job = sim.client.submit(JOB).id
        sim.settle()
        sim.cluster.exit(job)
        assert sim.client.wait(job).status == "succeeded"
        assert len(sim.client.list()) == 1 + made_before
    with contextlib.closing(PluginStore(oarlock.home / "p.db", {"t": Table({"a": 0})})) as store:
        store.insert("t", {"a": 1})
    assert [journal_mode(oarlock.home / name) for name in ("oarlock.db", "p.db")] == [mode] * 2


def test_a_second_login_node_is_told_which_to_use_until_that_has_left(oarlock, mount, log_in):
    mount("nfs")
    log_in("login1")
    with Client(oarlock.home) as first, Client(oarlock.home) as second:
        first.queues.create("made")
        log_in("login2")
        with pytest.raises(OarlockError, match="in use on login1; run this on login1"):
            second.list()
        os.utime(oarlock.home / "machine", (0, time.time() - 61))
        assert "made" in [queue.name for queue in second.queues.list()]
        log_in("login1")
        first._connection.host.store._lease._renewed_at -= 61  # as after a Ctrl-Z
        with pytest.raises(OarlockError, match="in use on login2"):
            first.queues.create("late")


def test_a_file_system_without_locks_is_refused(oarlock, mount, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    mount("lustre")
    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(OarlockError, match=r"without locks .* set OARLOCK_HOME"):
        oarlock.client.list()
