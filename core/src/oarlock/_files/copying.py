"""Copies outputs between folders of this machine."""

import contextlib
import os
import shutil
from pathlib import Path


def copy_into(source: Path, target: Path, *, link: bool) -> None:
    """Copy a file or merge a folder. With `link`, files are shared where that is possible."""
    if target.exists() and source.samefile(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        _copy_folder(source, target, target.resolve(), link=link)
    else:
        _copy_file(source.resolve(), target, link=link)


def _copy_folder(source: Path, target: Path, top: Path, *, link: bool) -> None:
    if target.is_symlink() or target.is_file():
        target.unlink()
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.is_symlink() or path.is_file():
            _copy_file(path, target / path.name, link=link)
        elif path.is_dir() and path.resolve() != top:  # the home may lie inside the source
            _copy_folder(path, target / path.name, top, link=link)


def _copy_file(source: Path, target: Path, *, link: bool) -> None:
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    partial = target.with_name(".oarlock-partial")
    partial.unlink(missing_ok=True)
    try:
        if link:
            with contextlib.suppress(OSError):  # another file system
                os.link(source, partial, follow_symlinks=False)
        if not os.path.lexists(partial):
            shutil.copy2(source, partial, follow_symlinks=False)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
