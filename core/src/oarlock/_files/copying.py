"""Copies outputs between folders of this machine."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

_Skip = Callable[[Path, Path], bool]


def copy_into(source: Path, target: Path, *, link: bool, skip: _Skip = lambda *_: False) -> None:
    """Copy a file or merge a folder. With `link`, files are shared where that is possible.

    `skip` is asked about each file, with the place where it would go.
    """
    if target.exists() and source.samefile(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        _copy_folder(source, target, target.resolve(), link, skip)
    elif not skip(source, target):
        _copy_file(source.resolve(), target, link=link)


def _copy_folder(source: Path, target: Path, top: Path, link: bool, skip: _Skip) -> None:
    if not target.is_dir() or (target.is_symlink() and target.resolve() != top):
        target.unlink(missing_ok=True)
        target.mkdir()
    for path in source.iterdir():
        if path.is_symlink() or path.is_file():
            if not skip(path, target / path.name):
                _copy_file(path, target / path.name, link=link)
        elif path.is_dir() and path.resolve() != top:  # the home may lie inside the source
            _copy_folder(path, target / path.name, top, link, skip)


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
