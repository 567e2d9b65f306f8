"""Snapshots that users have uploaded, each checked before any job can name it."""

import collections
import contextlib
import gzip
import hashlib
import os
import tarfile
import tempfile
import time
import unicodedata
import zlib
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.concurrency import run_in_threadpool

from oarlock import InputError, NotFoundError
from oarlock_server._errors import RefusedError
from oarlock_server._options import ServerOptions

_KEEP_SECONDS = 86400
_KEEP_LARGEST = 4  # a user's uploads may add up to this many of the largest
_MAX_HEADER = 1 << 16


class Uploads:
    """By user and SHA-256. A job has its own link to its snapshot, so these can go at any time."""

    def __init__(self, home: Path) -> None:
        self._root = home / "server" / "uploads"

    def find(self, user: str, digest: str) -> Path:
        path = self.path(user, digest)
        try:
            os.utime(path)
        except FileNotFoundError:
            raise NotFoundError("has not been uploaded, or has expired", field="snapshot") from None
        return path

    def path(self, user: str, digest: str) -> Path:
        return self._root / hashlib.sha256(user.encode()).hexdigest()[:32] / digest

    async def receive(
        self, user: str, digest: str, body: AsyncIterator[bytes], limits: ServerOptions
    ) -> None:
        path = self.path(user, digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        fd, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            seen = hashlib.sha256()
            with open(fd, "wb") as file:
                async for data in body:
                    seen.update(data)
                    file.write(data)
                file.flush()
                if seen.hexdigest() != digest:
                    raise InputError(f"the body's SHA-256 is {seen.hexdigest()}", field="digest")
                await run_in_threadpool(check_archive, Path(partial), limits)
                await run_in_threadpool(os.fsync, fd)
            os.rename(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        await run_in_threadpool(self._tidy, _KEEP_LARGEST * limits.max_snapshot)

    def _tidy(self, budget: int) -> None:
        for folder in self._root.iterdir():
            files, total = [], 0
            for path in folder.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    files.append((path.stat(), path))
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                total += 0 if path.suffix else status.st_size
                old = status.st_mtime < time.time() - _KEEP_SECONDS
                if old or (total > budget and not path.suffix):
                    path.unlink(missing_ok=True)


class _Bounded(gzip.GzipFile):
    """`tarfile` reads an extended header whole, whatever size it claims."""

    limit: int

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _MAX_HEADER:
            raise tarfile.ReadError("a header is too long")
        if self.tell() > self.limit:
            raise _too_large(self.limit)
        return super().read(size)


def check_archive(path: Path, limits: ServerOptions) -> None:
    """Refuse what could write outside its folder, or is too large. Nothing is extracted."""
    kinds: dict[str, bool] = {}  # whether each path is a folder
    links: set[str] = set()
    try:
        with _Bounded(path) as stream:
            stream.limit = limits.max_unpacked
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                for count, member in enumerate(tar, 1):
                    if member.offset_data + member.size > limits.max_unpacked:
                        raise _too_large(limits.max_unpacked)
                    _check_member(member, kinds, links)
                    if max(len(kinds), count) > limits.max_files:
                        message = f"holds more than the limit of {limits.max_files} files"
                        raise RefusedError(413, message, field="snapshot")
    except InputError:
        raise
    except (tarfile.TarError, OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise InputError(f"is not a gzipped tar: {error}", field="snapshot") from None
    # On some file systems `Link` and `link/x` meet, in either order.
    spellings = collections.Counter(map(_folded, kinds))
    for name in links:
        if spellings[_folded(name)] > 1:
            raise _unsafe(name, "is a link, and differs from another name only in case")


def _check_member(member: tarfile.TarInfo, kinds: dict[str, bool], links: set[str]) -> None:
    parts = [part for part in member.name.split("/") if part not in ("", ".")]
    if member.name.startswith("/") or ".." in parts or "\0" in member.name + member.linkname:
        raise _unsafe(member.name, "leads outside the folder")
    if max(len(member.name), len(member.linkname)) > 4096 or len(parts) > 100:
        raise _unsafe(member.name, "is too long a path")
    if not (member.isreg() or member.isdir() or member.issym()) or member.issparse():
        raise _unsafe(member.name, "is not a plain file, a folder or a symbolic link")
    if member.size < 0 or not (parts or member.isdir()):
        raise _unsafe(member.name, "has an impossible name or size")
    for depth in range(1, len(parts) + 1):
        name, is_folder = "/".join(parts[:depth]), depth < len(parts) or member.isdir()
        if name in kinds and not (is_folder and kinds[name]):
            raise _unsafe(member.name, "is given twice, or lies behind a link")
        kinds[name] = is_folder
    if member.issym():
        links.add("/".join(parts))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _unsafe(name: str, why: str) -> InputError:
    return InputError(f"{name[:200]!r} {why}", field="snapshot")


def _too_large(limit: int) -> RefusedError:
    return RefusedError(413, f"unpacks to more than the limit of {limit:,} bytes", field="snapshot")
