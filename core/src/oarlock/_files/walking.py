"""Walks a folder that is in use, without ever following a link."""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

_MAX_DEPTH = 200


class TreeEntry(NamedTuple):
    """A file, folder or link called `name`. It is at `path`, relative to `dir_fd` if that is set.

    `dir_fd` stays open only until the next entry is taken.
    """

    name: str
    path: str
    dir_fd: int | None
    status: os.stat_result


def walk(
    path: Path | str,
    name: str,
    unreadable: Callable[[str, OSError], None],
    skip: Callable[[str], bool] = lambda _: False,
    dir_fd: int | None = None,
) -> Iterator[TreeEntry]:
    """`path` and all below it, parents first. FIFOs, sockets and what vanishes are left out."""
    if skip(name):
        return
    fd, children = None, []
    try:
        try:
            status = os.lstat(path, dir_fd=dir_fd)
            if stat.S_ISDIR(status.st_mode):
                if name.count("/") > _MAX_DEPTH:
                    raise OSError(0, f"it is more than {_MAX_DEPTH} folders deep")
                fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=dir_fd)
                children = sorted(os.listdir(fd))
        except FileNotFoundError:
            return
        except OSError as error:
            unreadable(name, error)
            return
        if stat.S_IFMT(status.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
            yield TreeEntry(name, str(path), dir_fd, status)
        for child in children:
            yield from walk(child, f"{name}/{child}", unreadable, skip, fd)
    finally:
        if fd is not None:
            os.close(fd)
