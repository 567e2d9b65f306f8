"""`PluginStore`: tables without SQL."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock import OarlockError, PluginStore, Table, UnavailableError

TABLES = {
    "notes": Table({"name": None, "order": 0, "text": "it's"}, indexes=[["order", "text"]]),
    "log": Table({"seq": None, "text": None}, numbered=True),
}


@pytest.fixture
def opened(tmp_path):
    stores = []

    def opened(tables=TABLES, **options):
        stores.append(PluginStore(tmp_path / "new/test.db", tables, **options))
        return stores[-1]

    yield opened
    for store in stores:
        store.close()


def names(store, where=None, **options):
    return "".join(name for (name,) in store.select("notes", ["name"], where, **options))


def test_rows_are_kept_replaced_changed_and_removed(opened):
    store = opened()
    assert not store.path.parent.exists()
    assert store.insert("notes", {"name": "a", "order": 1.5})
    assert not store.insert("notes", {"name": "a", "order": 2})
    assert opened().select("notes", ["order", "text"]) == [(1.5, "it's")]
    assert store.insert("notes", {"name": "a", "text": "007"}, existing="replace")
    assert store.select("notes", ["order", "text"]) == [(0, "007")]
    store.insert("notes", {"name": "b"})
    assert [store.update("notes", {"name": name}, {"order": 3}) for name in "bc"] == [1, 0]
    assert (store.delete("notes", {"order": 3}), names(store)) == (1, "a")
    assert (store.delete("notes"), names(store)) == (1, "")


def test_a_row_without_its_key_is_an_error(opened):
    with pytest.raises(sqlite3.IntegrityError, match=r"notes\.name"):
        opened().insert("notes", {"text": "lost"})


def test_searching_ordering_and_paging(opened):
    store = opened()
    for name, order in zip("abcd", (1, 2, 2, None), strict=True):
        store.insert("notes", {"name": name, "order": order})
    for where, found in [
        ({"order": 2}, "bc"),
        ({"order": None}, "d"),
        ({"order !=": None}, "abc"),
        ({"order !=": 2}, "ad"),
        ({"order <": 2}, "a"),
        ({"order <=": 2, "name >": "a"}, "bc"),
        ({"order >=": 2, "name": ("a", "c")}, "c"),
        ({"name": ()}, ""),
        ({"name": "' OR 1 --"}, ""),
    ]:
        assert names(store, where, order=["name"]) == found, where
    assert names(store, order=["-order", "name"]) == "bcad"
    assert names(store, order=["-name"], limit=2, offset=1) == "cb"


@pytest.mark.parametrize("key", ["name`", "name; --", "name LIKE", ""])
def test_a_key_is_never_taken_for_sql(opened, key):
    with pytest.raises(ValueError, match=r"cannot name|not a comparison"):
        opened().delete("notes", {key: "a"})


def test_a_misspelt_column_is_not_taken_for_text(opened):
    with pytest.raises(OarlockError, match="no such column: nmae"):
        opened().select("notes", ["nmae"])


def test_a_number_is_never_used_twice(opened):
    store = opened()
    store.insert("log", {"text": "a"})
    store.delete("log")
    store.insert("log", {"text": "b"})
    assert store.select("log", ["seq", "text"]) == [(2, "b")]


def test_a_transaction_is_all_or_nothing(opened):
    store, other = opened(), opened()

    def interrupted():
        with store.transaction():
            with store.transaction():
                store.insert("notes", {"name": "a"})
            assert (names(store), names(other)) == ("a", "")
            raise KeyError

    with pytest.raises(KeyError):
        interrupted()
    assert names(store) == ""


def test_a_file_grows_and_an_older_plugin_still_uses_it(opened):
    opened().insert("notes", {"name": "a"})
    grown = {"notes": Table({**TABLES["notes"].columns, "size": -1}), "more": Table({"key": None})}
    newer = opened(grown)
    assert newer.insert("more", {"key": 1})
    opened().insert("notes", {"name": "b"})
    assert newer.select("notes", ["name", "size"]) == [("a", -1), ("b", -1)]


def test_a_newer_or_damaged_file_is_refused_untouched(opened):
    newer = opened({}, version=2)
    with newer.transaction():
        pass
    newer.close()
    before = newer.path.read_bytes()
    with pytest.raises(OarlockError, match="newer format 2"):
        names(opened(version=1))
    assert newer.path.read_bytes() == before
    newer.path.write_text("nonsense" * 1000)
    with pytest.raises(UnavailableError, match=r"is damaged: .*; start again$"):
        names(opened(if_damaged="start again"))
    assert newer.path.read_text() == "nonsense" * 1000


def test_a_folder_that_cannot_be_made_is_named(opened, tmp_path):
    (tmp_path / "new").touch()
    with pytest.raises(UnavailableError, match=r"cannot use .*new/test\.db"):
        names(opened())


COUNT = """
import pathlib, sys, oarlock
tables = {"notes": oarlock.Table({"name": None, "order": 0})}
store = oarlock.PluginStore(pathlib.Path(sys.argv[1]), tables)
for _ in range(50):
    with store.transaction():
        store.insert("notes", {"name": "count"})
        [(count,)] = store.select("notes", ["order"])
        store.update("notes", {}, {"order": count + 1})
"""


def test_processes_and_threads_share_a_new_file(opened):
    store = opened()
    with ThreadPoolExecutor(8) as pool:
        command = [sys.executable, "-c", COUNT, store.path]
        processes = [pool.submit(subprocess.check_call, command) for _ in range(4)]
        assert all(pool.map(lambda n: store.insert("log", {"text": n}), range(200)))
        assert [process.result() for process in processes] == [0] * 4
    assert store.select("notes", ["order"]) == [(200,)]
    assert len(store.select("log", ["seq"])) == 200
