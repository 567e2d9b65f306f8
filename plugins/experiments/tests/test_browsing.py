"""Listing a job's output folder."""

import itertools
import os

import pytest

import oarlock as api
from oarlock_experiments import _browsing


def test_a_folder_is_listed_without_reading_its_files_or_following_links(oarlock):
    job = oarlock.submit("true")
    top = api.Client(oarlock.home).wait(job).output_dir
    os.makedirs(f"{top}/many")
    with open(f"{top}/huge.pt", "wb") as file:
        file.truncate(1 << 40)
    for name in [*map(str, range(1001))]:
        open(f"{top}/many/{name}", "x").close()
    open(os.fsencode(top) + b"/\xff", "x").close()
    os.symlink(oarlock.home, f"{top}/home")

    def files(path="."):
        return oarlock.client.call("files", job=job, path=path)

    assert [(one["name"], one["kind"], one["size"]) for one in files()["entries"]] == [
        ("many", "folder", 0),
        ("?", "other", 0),
        ("home", "link", 0),
        ("huge.pt", "file", 1 << 40),
    ]
    assert (files()["cut"], files("many")["cut"], len(files("many")["entries"])) == (
        False,
        True,
        1000,
    )
    os.unlink(f"{top}/many/0")
    assert not files("many/")["cut"]
    for path in ("home", "home/jobs", "huge.pt", "absent"):
        with pytest.raises(api.NotFoundError, match="there is no folder"):
            files(path)
    for path in ("/etc", "many/../.."):
        with pytest.raises(api.InputError, match="leads out of the output folder"):
            files(path)
    waiting = oarlock.client.submit({"roles": {"worker": {"command": "true"}}}, suspend=True).id
    assert oarlock.client.call("files", job=waiting) == {"entries": [], "cut": False}


def test_a_runtime_that_cannot_list_has_its_tar_read_for_a_while(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/inner").write_text("")
    (tmp_path / ("n" * 200)).write_text("abc")
    entries, cut = _browsing.names_in(api.pack_files(tmp_path), ".")
    found = sorted((one.name, one.kind, one.size) for one in entries)
    assert (found, cut) == ([("n" * 200, "file", 3), ("sub", "folder", 0)], False)

    with (tmp_path / "sub/inner").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(api.UnavailableError, match="cut short"):
        _browsing.names_in(itertools.islice(api.pack_files(tmp_path, "sub"), 1), "sub")
    monkeypatch.setattr(_browsing, "_MAX_SECONDS", 0.2)
    assert _browsing.names_in(api.pack_files(tmp_path, "sub"), "sub")[1]
