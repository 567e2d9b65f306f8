"""A file or a folder as a stream of bytes, in constant memory. The format is a plain tar."""

import contextlib
import io
import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from oarlock._model.errors import InputError, NotFoundError, OarlockError, UnavailableError, quote

_PIECE = 1 << 20
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # it may have become a FIFO


def pack_files(root: Path, path: str = ".") -> Iterator[bytes]:
    """The file or folder `path` of `root`, as `tar` would pack it under one top name.

    A link is followed only if it is `path` itself, or on the way there, and stays inside `root`.

    Raises:
        NotFoundError: At once, if there is no such path.
    """
    real = Path(os.path.realpath(root / path))
    if not real.is_relative_to(os.path.realpath(root)):
        raise InputError(f"{quote(path)} leads out of the output folder")
    try:
        if not (real.is_file() or real.is_dir()):
            raise NotFoundError(f"there is no file or folder {quote(path)}")
    except OSError as error:
        raise OarlockError(f"cannot read {quote(path)}: {error.strerror}") from None
    return _in_pieces(_packed(real))


def _packed(top: Path) -> Iterator[bytes]:
    yield from _entry(str(top), "top")
    yield bytes(2 * tarfile.BLOCKSIZE)


def _entry(path: str, name: str) -> Iterator[bytes]:
    member = tarfile.TarInfo(name)
    with contextlib.ExitStack() as stack:
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                member.type, entries = tarfile.DIRTYPE, stack.enter_context(os.scandir(path))
            elif stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                file = stack.enter_context(open(os.open(path, _READING), "rb"))
                member.size = (status := os.fstat(file.fileno())).st_size
            else:
                return
        except FileNotFoundError:  # a running job has removed it
            return
        except OSError as error:
            raise OarlockError(f"cannot read {path}: {error.strerror}") from None
        member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
        yield member.tobuf()
        for entry in entries if member.isdir() else ():
            yield from _entry(entry.path, f"{name}/{entry.name}")
        left = member.size
        while left:
            if not (data := file.read(min(left, _PIECE))):
                raise UnavailableError(f"{path} shrank while it was being read; try again")
            left -= len(data)
            yield data
        yield bytes(-member.size % tarfile.BLOCKSIZE)


def _in_pieces(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Small files would otherwise cost three writes each."""
    piece = bytearray()
    for chunk in chunks:
        piece += chunk
        if len(piece) >= _PIECE // 4:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def unpack_files(
    chunks: Iterable[bytes], destination: Path, unpacked: Callable[[Path], None] = lambda _: None
) -> None:
    """Write a tar, which anyone may have made, so that its one top name becomes `destination`.

    Folders merge with those that exist, and each file is replaced whole. No link is ever
    followed, so nothing is written outside. `unpacked` is told of each file.

    Raises:
        OarlockError: It is unsafe, damaged or cut short. What came before that stays.
    """
    source = _Source(chunks)
    try:
        with tarfile.open(fileobj=source, mode="r|", bufsize=1 << 16) as tar:
            while member := tar.next():
                vars(tar)["members"].clear()  # it would keep them all
                if (path := _extract(tar, member, destination)) and not member.isdir():
                    unpacked(path)
        # tarfile takes a missing or damaged header for the end. Reading on lets a source fail.
        whole = not source.exhausted and not vars(tar)["fileobj"].buf.strip(b"\0")
        while rest := source.read(_PIECE):
            whole &= not rest.strip(b"\0")
    except tarfile.TarError:
        whole = False
    if not whole:
        raise UnavailableError("the copy was cut short, or damaged on its way; try again")


class _Source(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")
        self.exhausted = False

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        self.exhausted |= not size
        return size


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, top: Path) -> Path | None:
    path = _place(member.name, top, folder=member.isdir())
    if member.isdir():
        return path
    if not (member.isreg() or member.issym() or member.islnk()):
        return None
    partial = path.with_name(f".oarlock-{os.urandom(6).hex()}")
    try:
        if member.issym():
            if path == top or "\0" in member.linkname:  # a later copy would follow it
                raise OarlockError(f"{quote(member.name)} is only a link")
            partial.symlink_to(member.linkname)
        else:
            with _content(tar, member, top) as content, partial.open("xb") as file:
                shutil.copyfileobj(content, file, 1 << 16)
            partial.chmod(member.mode & 0o755 | 0o600)
            with contextlib.suppress(OverflowError, ValueError):  # a time that no clock can show
                os.utime(partial, (member.mtime, member.mtime))
        if path.is_dir() and not path.is_symlink():
            raise OarlockError(f"{path} is a folder, so a file cannot be put there")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo, top: Path) -> IO[bytes]:
    if member.islnk():  # another name for an earlier file
        earlier = _place(member.linkname, top, folder=False)
        if earlier.is_symlink() or not earlier.is_file():
            raise OarlockError(f"{quote(member.name)} is a hard link to no file of the copy")
        return earlier.open("rb")
    content = tar.extractfile(member)
    assert content
    return content


def _place(name: str, top: Path, *, folder: bool) -> Path:
    """Where it goes. The folders on the way there then exist."""
    _, *parts = name.split("/")
    if name.startswith("/") or ".." in name.split("/") or "\0" in name:
        raise OarlockError(f"{quote(name)} leads out of the destination, so it was not copied")
    paths = [top]
    for part in parts:
        paths += [paths[-1] / part] if part not in ("", ".") else []
    for path in paths if folder else paths[:-1]:
        # The destination itself is the caller's choice, and may be a link.
        if not (path.is_dir() and (path == top or not path.is_symlink())):
            try:
                path.mkdir(0o755)
            except FileExistsError:
                message = f"{path} is a file or a link, so a folder cannot be put there"
                raise OarlockError(message) from None
    return paths[-1]
