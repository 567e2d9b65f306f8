"""Files as streams: whole, in constant memory, and never outside their destination."""

import io
import os
import subprocess
import tarfile
import tracemalloc

import pytest

from oarlock import InputError, NotFoundError, OarlockError, pack_files, unpack_files


def tar_of(*members):
    """Each is a name, a type and a link's target."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, str(target), 0o4777
            tar.addfile(member)
    return [data.getvalue()]


def tree(root):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

    return {str(path.relative_to(root)): content(path) for path in root.rglob("*")}


@pytest.fixture
def source(tmp_path):
    root = tmp_path / "source"
    (root / "a b/empty").mkdir(parents=True)
    (root / "a b" / ("caf\u00e9\n" + "x" * 150)).write_bytes(bytes(range(256)) * 5)
    (root / os.fsdecode(b"\xff")).write_bytes(b"")
    (root / "latest").symlink_to("a b")
    (root / "out").symlink_to(tmp_path)
    return root


def test_a_folder_arrives_whole_from_us_and_from_tar(source, tmp_path):
    os.link(source / os.fsdecode(b"\xff"), source / "second name")
    expected = tree(source)
    os.mkfifo(source / "pipe")
    by_tar = [subprocess.check_output(["tar", "-C", source, "-cf", "-", "."])]
    for name, chunks in (("ours", pack_files(source)), ("ours", by_tar), ("theirs", by_tar)):
        unpack_files(chunks, tmp_path / name)
        assert tree(tmp_path / name) == expected
    unpack_files(pack_files(source, "latest"), tmp_path / "followed")
    assert tree(tmp_path / "followed") == tree(source / "a b")


def test_a_path_must_exist_and_stay_inside(source):
    with pytest.raises(NotFoundError):
        pack_files(source, "absent")
    with pytest.raises(InputError, match="leads out"):
        pack_files(source, "out")


def test_a_stream_that_is_cut_or_damaged_anywhere_is_an_error(source, tmp_path):
    data = b"".join(pack_files(source))
    for size in range(0, len(data) - 512, 256):
        with pytest.raises(OarlockError, match="cut short"):
            unpack_files([data[:size]], tmp_path / "cut")
        assert tree(tmp_path / "cut").items() <= tree(source).items()
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        at = tar.getmembers()[2].offset
    with pytest.raises(OarlockError, match="damaged"):
        unpack_files([data[:at], b"?" * 512, data[at + 512 :]], tmp_path / "damaged")


@pytest.mark.parametrize(
    "members",
    [
        [("top/../outside/new", tarfile.REGTYPE, "")],
        [("OUTSIDE/new", tarfile.REGTYPE, "")],
        [("top/link", tarfile.SYMTYPE, "OUTSIDE"), ("top/link/new", tarfile.REGTYPE, "")],
        [("top/old/new", tarfile.REGTYPE, "")],
        [("top/hard", tarfile.LNKTYPE, "OUTSIDE/secret")],
        [("top/hard", tarfile.LNKTYPE, "top/old/secret")],
        [("top", tarfile.SYMTYPE, "OUTSIDE")],
    ],
)
def test_nothing_outside_the_destination_is_written_or_read(tmp_path, members):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("secret")
    (top := tmp_path / "top").mkdir()
    (top / "old").symlink_to(outside)
    placed = [
        (name.replace("OUTSIDE", str(outside)), kind, target.replace("OUTSIDE", str(outside)))
        for name, kind, target in members
    ]
    with pytest.raises(OarlockError):
        unpack_files(tar_of(*placed), top)
    assert tree(outside) == {"secret": b"secret"}
    assert b"secret" not in tree(top).values()


def test_a_file_replaces_a_link_and_is_not_set_id(tmp_path):
    (tmp_path / "precious").write_text("kept")
    (tmp_path / "top").mkdir()
    (tmp_path / "top/file").symlink_to(tmp_path / "precious")
    unpack_files(tar_of(("top/file", tarfile.REGTYPE, "")), tmp_path / "top")
    assert (tmp_path / "precious").read_text() == "kept"
    assert (tmp_path / "top/file").lstat().st_mode == 0o100755


def test_memory_does_not_grow_with_size(tmp_path):
    (source := tmp_path / "source").mkdir()
    with (source / "large").open("wb") as file:
        file.truncate(100 << 20)
    tracemalloc.start()
    try:
        unpack_files(pack_files(source), tmp_path / "copy")
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert (tmp_path / "copy/large").stat().st_size == 100 << 20
