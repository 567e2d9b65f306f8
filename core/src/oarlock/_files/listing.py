"""What is in one folder, without reading any file."""

import contextlib
import itertools
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oarlock._model.errors import InputError, NotFoundError, OarlockError, quote

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


@dataclass(frozen=True)
class FileEntry:
    """One name in a folder. `size` is in bytes, and `modified_at` in seconds since the epoch."""

    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    modified_at: float

    @classmethod
    def from_mode(cls, name: str, mode: int, size: int, modified_at: float) -> "FileEntry":
        """`mode` is the `st_mode` of `lstat`."""
        if stat.S_ISREG(mode):
            return cls(name, "file", size, modified_at)
        if stat.S_ISDIR(mode):
            return cls(name, "folder", 0, modified_at)
        return cls(name, "link" if stat.S_ISLNK(mode) else "other", 0, modified_at)


def list_folder(root: Path, path: str, limit: int) -> list[FileEntry]:
    """At most `limit` entries of the folder `path` of `root`, in no order.

    No link below `root` is followed, even one that takes a folder's place meanwhile.

    Raises:
        NotFoundError: There is no such folder.
    """
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise InputError(f"{quote(path)} leads out of the output folder")
    entries = []
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, folder := os.open(root, _FOLDER))
            for part in Path(path).parts:
                folder = os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
                stack.callback(os.close, folder)
            for one in itertools.islice(stack.enter_context(os.scandir(folder)), limit):
                with contextlib.suppress(FileNotFoundError):  # a running job has removed it
                    seen = one.stat(follow_symlinks=False)
                    entries.append(
                        FileEntry.from_mode(one.name, seen.st_mode, seen.st_size, seen.st_mtime)
                    )
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"there is no folder {quote(path)}") from None
    except OSError as error:
        raise OarlockError(f"cannot list {quote(path)}: {error.strerror}") from None
    return entries
