"""Lets a job import the user's own modules, as the submitting program does."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

_LIBRARY = os.path.dirname(sysconfig.get_path("stdlib"))
_STANDARD = (sysconfig.get_path("stdlib"), f"{_LIBRARY}/python3")
# Even where these are installed in editable mode, a call does not need them.
_OARLOCK = ("oarlock.", "oarlock_", "hydra_plugins.oarlock_launcher.")


@dataclass(frozen=True)
class Imports:
    """Folders for the `front` and `back` of the job's `sys.path`, and the `files` to ship."""

    front: list[str] = field(default_factory=list)
    back: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)


def in_place(*, same_python: bool) -> Imports:
    """For a job on this machine. Another Python has its own installed packages."""
    entries = _search_path()
    split = next((n for n, entry in enumerate(entries) if _installed(entry)), len(entries))
    later = [entry for entry in entries[split:] if same_python or not _installed(entry)]
    roots = dict.fromkeys(root for root, _ in _own_modules())
    return Imports(entries[:split], [*later, *roots])


def shipped(snapshot: Path | None, folder: str) -> Imports:
    """For a job that runs in a copy of `snapshot`. Imported modules outside it go in `folder`."""
    imports, packages = Imports(), set[Path]()
    modules = [*_own_modules()]
    entries = [entry for entry in _search_path() if not _installed(entry)]
    top = snapshot and snapshot.resolve()
    for entry in dict.fromkeys([*entries, *(root for root, _ in modules)]):
        if top and (real := Path(entry).resolve()).is_relative_to(top):
            imports.front.append(str(real.relative_to(top)))
        else:
            imports.back.append(entry)  # the two ends may share a file system
    for root, name in modules:
        path = Path(root, name)
        if root not in imports.back or not packages.isdisjoint(path.parents):
            continue
        if path.name == "__init__.py":
            packages.add(path.parent)
        for file in _sources(path):
            imports.files[f"{folder}/{file.relative_to(root)}"] = str(file)
    if imports.files:
        imports.front.insert(0, folder)
    return imports


def _sources(path: Path) -> list[Path]:
    """A package goes whole, for the sake of its late imports, unless it has compiled parts."""
    files = [*path.parent.rglob("*")] if path.name == "__init__.py" else [path]
    if any(file.suffix == ".so" for file in files):
        return []
    return [file for file in files if file.suffix == ".py" and file.is_file()]


def _search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _installed(path: str) -> bool:
    return path.startswith(_STANDARD) or "/site-packages" in path or "/dist-packages" in path


def _own_modules() -> Iterator[tuple[str, str]]:
    """For each one that was imported: the folder it was found in, and its file there."""
    for name, module in sorted(sys.modules.copy().items()):
        if not issubclass(type(module), ModuleType) or f"{name}.".startswith(_OARLOCK):
            continue
        # Asking a lazy module for an attribute would load it.
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if name == "__main__" or not isinstance(file, str) or _installed(file):
            continue
        stem = name.replace(".", "/")
        for inner in (f"{stem}.py", f"{stem}/__init__.py"):
            if f"/{file}".endswith(f"/{inner}"):
                yield os.path.abspath(file.removesuffix(inner)), inner
