import contextlib
import sqlite3

import pytest

from oarlock import UnavailableError
from oarlock._host.store import database
from oarlock._host.store.store import Store


def test_migrations_run_in_order_once_and_whole(tmp_path, monkeypatch):
    path = tmp_path / "db"
    with contextlib.closing(Store(path)) as store:
        store.facts.observed.set(1, "kept")
    added = ["CREATE TABLE later (x)", "INSERT INTO later VALUES (1)"]
    released = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", [*released, [*added, "NOT SQL"]])
    with pytest.raises(UnavailableError):
        Store(path)
    monkeypatch.setattr(database, "MIGRATIONS", [*released, added])
    for _ in range(2):
        with contextlib.closing(Store(path)) as store:
            assert store.facts.observed.get("kept") == 1
            assert store.query("SELECT x FROM later") == [(1,)]


@pytest.mark.parametrize("fault", ["newer", "damaged"])
def test_a_store_that_cannot_be_read_is_refused_untouched(oarlock, fault):
    oarlock("list")
    path = oarlock.home / "oarlock.db"
    if fault == "newer":
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 99")
    else:
        path.write_bytes(b"not a database" * 100)
    before = path.read_bytes()
    message = oarlock("submit", "--", "true", status=1).stderr
    assert ("upgrade Oarlock" if fault == "newer" else "is damaged") in message
    assert path.read_bytes() == before


def test_a_home_can_be_moved(oarlock):
    oarlock("run", "--name", "j", "--", "echo", "hi")
    oarlock.close()
    moved = {"OARLOCK_HOME": str(oarlock.home.rename(oarlock.folder / "moved"))}
    assert oarlock("logs", "j", env=moved).stdout == "hi\n"
    assert oarlock.json("status", "j", env=moved)["output_dir"].startswith(moved["OARLOCK_HOME"])
