"""Which files of a working directory belong in its snapshot."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeAlias

from pathspec import GitIgnoreSpec

from oarlock._model.errors import InputError

_Patterns: TypeAlias = Sequence[tuple[Path, GitIgnoreSpec]]
_GIT_SECONDS = 60
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def wanted_paths(root: Path, exclude: Path) -> Iterator[Path]:
    """Folders come before what they hold."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    rules = _Rules()
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules = rules.with_files_of(folder)
    # Someone who runs a job from an ignored folder still wants its files.
    if _matches(root, "/", rules.own):
        rules = replace(rules, own=())
    if _matches(root, "/", rules.gitignore):
        rules = replace(rules, gitignore=())
    if top != root:
        rules = rules.with_git(top, root)
    return _walk(root, rules, exclude)


@dataclass(frozen=True)
class _Rules:
    """.oarlockignore decides first. Then git does, or outside a repository .gitignore files."""

    own: _Patterns = ()
    gitignore: _Patterns = ()
    ignored_by_git: frozenset[Path] | None = None

    def with_files_of(self, folder: Path) -> Self:
        own, gitignore = _read(folder / ".oarlockignore"), _read(folder / ".gitignore")
        return replace(self, own=[*self.own, *own], gitignore=[*self.gitignore, *gitignore])

    def with_git(self, top: Path, folder: Path) -> Self:
        ignored = _ask_git(top, folder)
        whole = ignored and not ignored.isdisjoint([folder, *folder.parents])
        return replace(self, ignored_by_git=None if whole else ignored)

    def ignores(self, path: Path, slash: str) -> bool:
        if (verdict := _matches(path, slash, self.own)) is not None:
            return verdict
        if self.ignored_by_git is not None:
            return path in self.ignored_by_git
        return bool(_matches(path, slash, self.gitignore))


def _walk(folder: Path, rules: _Rules, exclude: Path) -> Iterator[Path]:
    rules = rules.with_files_of(folder)
    if (folder / ".git").exists():
        rules = rules.with_git(folder, folder)
    elif rules.ignored_by_git and folder in rules.ignored_by_git:
        rules = replace(rules, ignored_by_git=None)  # git has not looked into it
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if path.name in (".git", "__pycache__") or rules.ignores(path, "/" * is_folder):
            continue
        if not is_folder:
            yield path
        elif not (path == exclude or _is_environment(path)):
            yield path
            yield from _walk(path, rules, exclude)


def _ask_git(top: Path, folder: Path) -> frozenset[Path] | None:
    """Only git knows what is tracked in spite of a pattern, and the user's own patterns."""
    command = ["git", "--no-optional-locks", "status", "--porcelain", "-z", "--no-renames"]
    command += ["--ignored=matching", "--untracked-files=normal", "--ignore-submodules", "--", "."]
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    try:
        listing = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, timeout=_GIT_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    entries = map(os.fsdecode, listing.split(b"\0"))
    return frozenset(top / entry[3:] for entry in entries if entry.startswith("!! "))


def _read(file: Path) -> _Patterns:
    if not file.is_file():
        return []
    try:
        lines = file.read_text("utf-8-sig", "replace").splitlines()
        return [(file.parent, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise InputError(f"an ignore file in {file.parent}: {error}", field="snapshot") from None


def _matches(path: Path, slash: str, patterns: _Patterns) -> bool | None:
    for folder, spec in reversed(patterns):
        verdict = spec.check_file(f"{path.relative_to(folder)}{slash}").include
        if verdict is not None:
            return verdict
    return None


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir()
