"""A snapshot unpacks in the same safe way on every Python."""

import os
import random
import stat
import tarfile

import pytest

from archives import archive, link, member
from oarlock import InputError
from oarlock._files.snapshot import changed_since, pack
from oarlock._files.unpacking import unpack


@pytest.fixture
def unpacked(tmp_path):
    def unpacked(data):
        (tmp_path / "code.tar.gz").write_bytes(data)
        unpack(tmp_path / "code.tar.gz", tmp_path / "code")
        return tmp_path / "code"

    return unpacked


@pytest.mark.parametrize(
    ("kind", "given", "safe"),
    [
        (tarfile.REGTYPE, 0o4755, 0o755),
        (tarfile.REGTYPE, 0o2755, 0o755),
        (tarfile.REGTYPE, 0o1666, 0o644),
        (tarfile.REGTYPE, 0o600, 0o600),
        (tarfile.REGTYPE, 0, 0o600),
        (tarfile.DIRTYPE, 0o3777, 0o755),
        (tarfile.DIRTYPE, 0o500, 0o700),
    ],
)
def test_modes_and_owners_are_safe(unpacked, kind, given, safe):
    owner = {"uid": 4321, "gid": 4321, "uname": "nobody", "gname": "nogroup"}
    status = (unpacked(archive(member("a", kind, mode=given, **owner))) / "a").stat()
    assert stat.S_IMODE(status.st_mode) == safe
    assert (status.st_uid, status.st_gid) == (os.getuid(), os.getgid())


def test_folders_that_are_only_implied_are_safe_too(unpacked):
    umask = os.umask(0)
    try:
        code = unpacked(archive(member("a/b")))
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (code, code / "a")} == {0o755}


def test_an_impossible_time_is_passed_over(unpacked):
    assert (unpacked(archive(member("a", data=b"x", mtime=1e30))) / "a").read_text() == "x"


REFUSED = {
    "parent": ([member("a/../../outside/new")], "leads outside"),
    "file through a link": ([link("a", "../outside"), member("a/new")], "behind a link"),
    "link through a link": ([link("a", "../outside"), link("a/new", "x")], "behind a link"),
    "folder over a link": ([link("a", "../outside"), member("a", tarfile.DIRTYPE)], "twice"),
    "file over a link": ([link("a", "../outside/kept"), member("./a")], "given twice"),
    "file over a dangling link": ([link("a", "../outside/new"), member("a")], "given twice"),
    "link over a folder": ([member("a/x"), link("a", "..")], "given twice"),
    "link as the root": ([link(".", "../outside")], "given twice"),
    "hard link": ([member("a", tarfile.LNKTYPE, "../outside/kept")], "not a plain file"),
    "device": ([member("a", tarfile.CHRTYPE)], "not a plain file"),
    "pipe": ([member("a", tarfile.FIFOTYPE)], "not a plain file"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_nothing_is_written_outside(unpacked, tmp_path, case):
    kept = tmp_path / "outside/kept"
    kept.parent.mkdir(0o700)
    kept.write_text("mine")
    members, words = REFUSED[case]
    with pytest.raises(InputError, match=words):
        unpacked(archive(*members))
    assert {path.name for path in tmp_path.iterdir()} == {"code.tar.gz", "outside"}
    assert ([*kept.parent.iterdir()], kept.read_text()) == ([kept], "mine")
    assert stat.S_IMODE(kept.parent.stat().st_mode) == 0o700


def test_an_absolute_path_is_refused(unpacked, tmp_path):
    with pytest.raises(InputError, match="leads outside"):
        unpacked(archive(member(str(tmp_path / "new"))))
    assert not (tmp_path / "new").exists()


def test_half_an_archive_leaves_no_folder(unpacked, tmp_path):
    with pytest.raises(InputError, match="not a gzipped tar"):
        unpacked(archive(member("a", data=random.Random(0).randbytes(90_000)))[:50_000])
    assert [path.name for path in tmp_path.iterdir()] == ["code.tar.gz"]


def test_what_was_packed_comes_back(oarlock, tmp_path):
    script = oarlock.write("a b/caf\u00e9.sh", "true")
    script.chmod(0o755)
    os.utime(script, (1000, 1000))
    (oarlock.folder / "empty").mkdir()
    (oarlock.folder / "data").symlink_to("/absent")
    packed, code = tmp_path / "code.tar.gz", tmp_path / "code"
    pack(oarlock.folder, packed, 1 << 20, exclude=oarlock.home)
    unpack(packed, code)
    copy = code / "a b" / script.name
    assert (copy.read_text(), copy.stat().st_mtime, os.access(copy, os.X_OK)) == (
        "true",
        1000,
        True,
    )
    assert ((code / "empty").is_dir(), os.readlink(code / "data")) == (True, "/absent")
    assert not changed_since(packed, code)
