"""A working directory, frozen as a gzipped tar."""

import contextlib
import gzip
import heapq
import itertools
import os
import stat
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, cast

from oarlock._files.as_account import HostFile
from oarlock._files.ignoring import wanted_paths
from oarlock._files.unpacking import (
    unpack as unpack,  # a running older controller imports it from here
)
from oarlock._model.errors import InputError
from oarlock._model.quantity import format_size

_MAX_NAMED_LINKS = 5


def pack(
    root: Path,
    archive: Path,
    limit: int,
    exclude: Path,
    *,
    leaves_machine: bool = False,
    further: Mapping[str, str] | None = None,
    outputs: Sequence[str] = (),
) -> list[str]:
    """Write `root`, less what is ignored and `exclude`, unless it compresses to over `limit`.

    `further` has more files, by their name in the archive.
    Returns warnings: of links that will lead nowhere, and of `outputs` that it has already.
    """
    if not root.is_dir():
        raise InputError(f"{root} is not a folder", field="working_dir")
    root = root.resolve()
    added = {root / name: root / os.path.expanduser(path) for name, path in (further or {}).items()}
    for path in added.values():
        if not path.is_file():
            raise InputError(f"{path} is not a file", field="snapshot_files")
    try:
        paths = [path for path in wanted_paths(root, exclude.resolve()) if path not in added]
        # A remote client packs in a folder of its own, which may lie inside the root.
        own = archive.parent.resolve()
        paths = [path for path in paths if path != own or any(own.iterdir())]
        with (
            archive.open("wb") as raw,
            gzip.GzipFile(filename="", mode="wb", fileobj=raw, mtime=0) as zipped,
            tarfile.open(fileobj=cast("BinaryIO", _Capped(zipped, raw, limit)), mode="w|") as tar,
        ):
            for path in paths:
                with contextlib.suppress(FileNotFoundError):  # such as an editor's swap file
                    _add(tar, root, path, path)
            for name, path in added.items():
                _add(tar, root, name, path.resolve())
        if archive.stat().st_size > limit:
            raise _TooLargeError
    except _TooLargeError:
        sizes = heapq.nlargest(5, ((added.get(p, p).lstat().st_size, p) for p in (*paths, *added)))
        largest = ", ".join(f"{path.relative_to(root)} ({format_size(n)})" for n, path in sizes)
        raise InputError(
            f"{root} compresses to more than the limit of {format_size(limit)}. List what the job "
            f"does not need in .oarlockignore, or set snapshot = false. Largest: {largest}",
            field="snapshot",
        ) from None
    except PermissionError as error:
        message = f"cannot read {error.filename}; list it in .oarlockignore"
        raise InputError(message, field="snapshot") from None
    links = itertools.islice(_dangling_links(root, paths, leaves_machine), _MAX_NAMED_LINKS)
    return [*links, *_stale_outputs(root, paths, outputs)]


def _stale_outputs(root: Path, paths: Sequence[Path], outputs: Sequence[str]) -> Iterator[str]:
    for name in outputs:
        inside = (path for path in paths if path.is_relative_to(root / name))
        if found := next((p for p in inside if p.is_file() and p.name[0] != "."), None):
            yield (
                f"outputs: the snapshot has {found.relative_to(root)} already, which may pass for "
                f"the job's own; remove it, or list {name} in .oarlockignore"
            )


def _dangling_links(root: Path, paths: Sequence[Path], leaves_machine: bool) -> Iterator[str]:
    packed = {root, *paths}
    for link in (path for path in paths if path.is_symlink() and path.exists()):
        name, target = link.relative_to(root), Path(os.path.realpath(link))
        if not target.is_relative_to(root):
            if leaves_machine:
                yield (
                    f"snapshot: the link {name} leads out of the folder, so it will dangle unless "
                    f"{target} also exists where the job runs"
                )
        elif target not in packed:
            left_out = target.relative_to(root)
            yield f"snapshot: the link {name} will dangle, since {left_out} is left out"


def pack_nothing(archive: Path) -> None:
    archive.write_bytes(gzip.compress(bytes(tarfile.RECORDSIZE), mtime=0))


def changed_since(archive: Path | HostFile, folder: Path) -> bool:
    """Whether the unpacked `folder` holds a file that the job wrote."""
    with archive.open("rb") as file, tarfile.open(fileobj=file) as tar:
        packed = {member.name: member.mtime for member in tar}
    for parent, _, names in os.walk(folder):
        for path in [] if parent.endswith("/__pycache__") else [Path(parent, n) for n in names]:
            with contextlib.suppress(FileNotFoundError):  # see `remove_unchanged`
                status, name = path.lstat(), str(path.relative_to(folder))
                if stat.S_ISREG(status.st_mode) and packed.get(name) != int(status.st_mtime):
                    return True
    return False


def remove_unchanged(archive: Path | HostFile, folder: Path) -> None:
    """Leave in the unpacked `folder` only what the job wrote; if that is nothing, remove it."""
    if folder.is_symlink() or folder.parent.is_symlink():  # the job has put a link in its place
        return
    with archive.open("rb") as file, tarfile.open(fileobj=file) as tar:
        packed = {member.name: member for member in tar}
    for parent, folders, names in os.walk(folder, topdown=False):
        for name in (*folders, *names):
            path = Path(parent, name)
            member, status = packed.get(str(path.relative_to(folder))), path.lstat()
            if path.is_symlink():
                same = member is not None and member.linkname == os.readlink(path)
            else:
                now = (status.st_size, status.st_mtime)
                same = member is not None and (member.size, member.mtime) == now
            with contextlib.suppress(OSError):  # it is not empty, or is read-only
                if stat.S_ISDIR(status.st_mode):
                    path.rmdir()
                elif same or path.parent.name == "__pycache__":
                    path.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


class _TooLargeError(Exception):
    pass


class _Capped:
    """Stops at the limit, so a stray data set is refused without being read to its end.

    It stands before gzip, which prints a traceback at exit if a write of its own has failed.
    """

    def __init__(self, zipped: gzip.GzipFile, raw: BinaryIO, limit: int) -> None:
        self._zipped = zipped
        self._raw = raw
        self._limit = limit

    def write(self, data: bytes) -> int:
        if self._raw.tell() > self._limit:
            raise _TooLargeError
        return self._zipped.write(data)


def _add(tar: tarfile.TarFile, root: Path, name: Path, path: Path) -> None:
    status = path.lstat()
    member = tarfile.TarInfo(str(name.relative_to(root)))
    member.mtime = int(status.st_mtime)
    member.mode = 0o755 if status.st_mode & 0o100 else 0o644
    if stat.S_ISREG(status.st_mode):
        member.size = status.st_size
        with path.open("rb") as file:
            tar.addfile(member, file)
    elif stat.S_ISLNK(status.st_mode):
        # A link into the folder must follow the copy; one out of it must keep its target.
        target = Path(os.path.realpath(path))
        inside = target.is_relative_to(root)
        member.type = tarfile.SYMTYPE
        member.linkname = os.path.relpath(target, path.parent) if inside else str(target)
        tar.addfile(member)
    elif stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
        tar.addfile(member)
