"""Makes one folder of several replicas' files. Pods made them, so no link is ever followed."""

import filecmp
import os
import posixpath
import shutil
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Layer(NamedTuple):
    """A file or folder that a replica had, and its `name` in the result. `.` is the whole."""

    replica: str
    name: str
    source: Path


@dataclass
class Merge:
    """`sources` has where each file and folder comes from. `clashes` has those that differed."""

    sources: dict[str, Path] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)
    clashes: list[str] = field(default_factory=list)


def walk(source: Path, name: str = ".") -> Iterator[tuple[str, Path]]:
    """It and all that is in it, parents first."""
    pending = [(name, source)] if os.path.lexists(source) else []
    while pending:
        name, source = pending.pop()
        yield name, source
        if _is_folder(source):
            inside = sorted(source.iterdir(), reverse=True)
            pending += [(posixpath.normpath(f"{name}/{path.name}"), path) for path in inside]


def choose(layers: Sequence[Layer], earlier: Path) -> Merge:
    """The first layer wins, but a file that is still as it is in `earlier` yields to a change.

    Every replica is given all of the earlier attempt's files, and may update only its own.
    """
    merge, owners = Merge(), dict[str, str]()
    for layer in layers:
        for name, path in walk(layer.source, layer.name):
            rival, old = merge.sources.get(name), inside(earlier, name)
            changed = not (old and _same(path, old))
            if name in merge.changed:
                if changed and rival and owners[name] != layer.replica and not _same(path, rival):
                    merge.clashes.append(name)
            elif changed or rival is None:
                merge.sources[name], owners[name] = path, layer.replica
                merge.changed.update([name] if changed else [])
    for name in [*merge.sources]:  # what is in a folder that lost to a file
        above = (merge.sources.get(str(parent)) for parent in Path(name).parents)
        if any(parent and not _is_folder(parent) for parent in above):
            del merge.sources[name]
    return merge


def move(sources: dict[str, Path], top: Path) -> None:
    """What has been moved already is skipped, so this can be repeated."""
    top.mkdir(parents=True, exist_ok=True)
    for name, source in sources.items():
        if not os.path.lexists(source):
            continue
        parts, place = Path(name).parts, top
        for part in parts if _is_folder(source) else parts[:-1]:
            if not _is_folder(place := place / part):
                place.unlink(missing_ok=True)
                place.mkdir()
        if not _is_folder(source):
            if _is_folder(target := top / name):
                shutil.rmtree(target)
            elif target.is_symlink():  # `move` would put the file in the folder that it names
                target.unlink()
            shutil.move(source, target)


def inside(top: Path, name: str) -> Path | None:
    """The path, if it exists and no link leads to it."""
    parts = Path(name).parts
    way = (top.joinpath(*parts[:depth]) for depth in range(1, len(parts)))
    return top / name if all(map(_is_folder, way)) and os.path.lexists(top / name) else None


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _same(one: Path, other: Path) -> bool:
    kind, other_kind = (stat.S_IFMT(path.lstat().st_mode) for path in (one, other))
    if kind != other_kind or stat.S_ISDIR(kind):
        return kind == other_kind
    if stat.S_ISLNK(kind):
        return os.readlink(one) == os.readlink(other)
    return filecmp.cmp(one, other, shallow=False)
