"""A store that is locked or damaged is named in a clear message, and never replaced."""

import contextlib
import sqlite3

import pytest

from oarlock import Client, OarlockError, UnavailableError
from oarlock._host.store import sqlite
from oarlock.testing import Simulation
from scratch import eventually

WAITING = {"suspend": True, "roles": {"w": {"command": "true"}}}


def run_sql(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(sql)


def rewritten(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def foreign(path):
    path.unlink()
    run_sql(path, "CREATE TABLE recipes (name)")


DAMAGE = {
    "emptied": rewritten(lambda _: b""),
    "one byte": rewritten(lambda data: data[:1]),
    "one page": rewritten(lambda data: data[:4096]),
    "half": rewritten(lambda data: data[: len(data) // 8192 * 4096]),
    "all but a few bytes": rewritten(lambda data: data[:-100]),
    "zeroed": rewritten(lambda data: bytes(len(data))),
    "pages zeroed": rewritten(lambda data: data[:4096].ljust(len(data), b"\0")),
    "a record": lambda path: run_sql(path, "UPDATE jobs SET record = substr(record, 9)"),
    "another program's": foreign,
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_store_is_refused_untouched(tmp_path, how):
    with contextlib.closing(Simulation(tmp_path)) as simulation:
        simulation.client.submit(WAITING)
    path = tmp_path / "oarlock.db"
    with Client(tmp_path) as client:
        client.list()
    DAMAGE[how](path)
    before = path.read_bytes()
    with Client(path.parent) as client, pytest.raises(OarlockError) as refusal:
        client.list()
    assert f"the store {path} is damaged" in str(refusal.value)
    assert path.read_bytes() == before


def test_a_command_killed_while_it_made_the_store_leaves_a_usable_home(oarlock):
    oarlock.home.mkdir()
    (oarlock.home / "oarlock.db.partial").write_text("SQLite")
    assert oarlock.client.list() == []
    assert (oarlock.home / "oarlock.db").stat().st_mode & 0o077 == 0


def test_a_locked_store_can_be_read_and_jobs_go_on_once_it_is_free(oarlock, monkeypatch):
    monkeypatch.setattr(sqlite, "_BUSY_SECONDS", 0.2)
    command = "until [ -e go ]; do sleep 0.01; done"
    job = oarlock.client.submit({"roles": {"w": {"command": command}}}).id
    oarlock.until(job, "running")
    with contextlib.closing(sqlite3.connect(oarlock.home / "oarlock.db", timeout=60)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        oarlock.write("go", "")
        eventually((oarlock.home / "jobs" / job / "attempt-1/w-0/exit").exists)
        with pytest.raises(UnavailableError, match="locked; another program is holding it"):
            oarlock.client.submit(WAITING)
        assert [info.status for info in oarlock.client.list()] == ["running"]
    info = oarlock.client.wait(job)
    assert (info.status, info.attempt) == ("succeeded", 1)
    assert [path.name for path in (oarlock.home / "jobs").iterdir()] == [job]
