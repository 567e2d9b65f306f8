"""Unpacks a snapshot, which anyone may have made, without writing outside its folder.

`tarfile` only reads here: what its own extraction allows depends on Python's patch release.
"""

import contextlib
import os
import shutil
import stat
import tarfile
import zlib
from pathlib import Path

from oarlock._files.as_account import HostFile
from oarlock._model.errors import InputError, quote


def unpack(archive: Path | HostFile, folder: Path) -> None:
    """Make `folder` from a gzipped tar: whole, or not at all.

    Everything belongs to this account, nobody else may write it, and nothing is set-id or sticky.
    A symbolic link may point anywhere, such as at a data set, but is never followed here.
    """
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(0o755)
    try:
        with archive.open("rb") as file, tarfile.open(fileobj=file, mode="r:gz") as tar:
            _extract(tar, partial)
        partial.rename(folder)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise InputError(f"is not a gzipped tar: {error}", field="snapshot") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _extract(tar: tarfile.TarFile, root: Path) -> None:
    made = {root}
    folders = []
    for member in tar:
        parts = [part for part in member.name.split("/") if part not in ("", ".")]
        if member.name.startswith("/") or ".." in parts or "\0" in member.name + member.linkname:
            raise _unsafe(member, "leads outside the folder")
        path = root.joinpath(*parts)
        try:
            _make_folders(root, parts if member.isdir() else parts[:-1], made)
            if member.isdir():
                folders.append((path, member))
            elif member.issym():
                path.symlink_to(member.linkname)
            elif member.isreg() and (source := tar.extractfile(member)):
                with source, path.open("xb") as file:  # "x" follows no link
                    shutil.copyfileobj(source, file)
                _set_attributes(path, member, owner=0o600)
            else:
                raise _unsafe(member, "is not a plain file, a folder or a symbolic link")
        except FileExistsError:
            raise _unsafe(member, "is given twice, or lies behind a link") from None
    for path, member in folders:  # last, since adding a file changes its folder's time
        _set_attributes(path, member, owner=0o700)


def _make_folders(path: Path, parts: list[str], made: set[Path]) -> None:
    for part in parts:
        path /= part
        if path not in made:
            try:
                path.mkdir(0o755)
            except FileExistsError:
                # Where letter case is ignored, this may be a folder that was spelled otherwise.
                if not stat.S_ISDIR(path.lstat().st_mode):
                    raise
            made.add(path)


def _set_attributes(path: Path, member: tarfile.TarInfo, *, owner: int) -> None:
    path.chmod(member.mode & 0o755 | owner)
    with contextlib.suppress(OverflowError, ValueError):  # a time that no clock can show
        os.utime(path, (member.mtime, member.mtime))


def _unsafe(member: tarfile.TarInfo, why: str) -> InputError:
    return InputError(f"{quote(member.name)} {why}", field="snapshot")
