"""Adds files to a tar file while jobs may be changing them."""

import os
import stat
import tarfile
import time
from collections.abc import Callable
from typing import BinaryIO

from oarlock import OarlockError


class Archive:
    def __init__(self, tar: tarfile.TarFile, warn: Callable[[str], None]) -> None:
        self._tar, self._warn = tar, warn
        self._linked: dict[tuple[int, ...], str] = {}
        home = tarfile.TarInfo(".")  # so that it is private as soon as it is unpacked
        home.type, home.mode, home.uid, home.gid = tarfile.DIRTYPE, 0o700, os.getuid(), os.getgid()
        home.mtime = int(time.time())
        tar.addfile(home)

    def add(self, name: str, path: str, dir_fd: int | None, status: os.stat_result) -> None:
        member, fd = _member(name, status), None
        try:
            if stat.S_ISDIR(status.st_mode):
                member.type = tarfile.DIRTYPE
            elif stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path, dir_fd=dir_fd)
            else:  # it may have become a link or a FIFO since
                fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=dir_fd)
        except FileNotFoundError:
            return
        except OSError as error:
            # One job's unreadable file must not cost everyone their backup.
            if not name.startswith(("jobs/", "sweeps/")):
                raise OarlockError(f"cannot read {name} in the home: {error.strerror}") from None
            self._warn(f"{name} is left out: {error.strerror}")
            return
        if fd is None:
            self._tar.addfile(member)
        elif stat.S_ISREG(os.fstat(fd).st_mode):
            with open(fd, "rb") as file:
                self._add_file(name, file)
        else:
            os.close(fd)
        self._tar.members.clear()  # type: ignore[attr-defined]  # it would keep millions

    def _add_file(self, name: str, file: BinaryIO) -> None:
        before = os.fstat(file.fileno())
        member = _member(name, before)
        # With the time, as a deleted file's inode is soon another's.
        key = (before.st_dev, before.st_ino, before.st_size, before.st_mtime_ns)
        if before.st_nlink > 1 and (first := self._linked.setdefault(key, name)) != name:
            member.type, member.linkname = tarfile.LNKTYPE, first
            self._tar.addfile(member)
            return
        member.size = before.st_size
        if "/output/" in name:  # a job that resumes compares these times exactly
            member.pax_headers = {"mtime": f"{member.mtime}.{before.st_mtime_ns % 10**9:09d}"}
        source = _Padded(file)
        self._tar.addfile(member, source)
        after = os.fstat(file.fileno())
        # A log only grows, so its beginning is sound.
        grew = after.st_size > before.st_size and "/output/" not in name and "/code/" not in name
        if source.padded or (after.st_mtime_ns != before.st_mtime_ns and not grew):
            self._warn(f"{name} changed as it was read, so its copy may be incomplete")


class _Padded:
    """A member's size is written first, so a file that shrinks is filled up with zeros."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.padded = False

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.padded |= len(data) < size
        return data.ljust(size, b"\0")


def _member(name: str, status: os.stat_result) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.mode, member.mtime = status.st_mode & 0o777, max(0, status.st_mtime_ns // 10**9)
    member.uid, member.gid = status.st_uid, status.st_gid
    return member
