"""Objects of any kind, as JSON files, so that gang and queue plugins work on any runtime."""

import contextlib
import fcntl
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import quote

from oarlock._model.errors import NotFoundError
from oarlock._model.job import FrameworkVersion

Manifest: TypeAlias = dict[str, Any]
"""An object as a plain dictionary, named by `["metadata"]["name"]`."""


def merge_patch(target: Any, changes: Any) -> Any:
    """RFC 7386: tables merge, None removes, and anything else replaces."""
    if not isinstance(changes, dict):
        return changes
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


class ObjectFolder:
    """The objects of one kind."""

    def __init__(self, root: Path, kind: FrameworkVersion) -> None:
        self._kind = kind
        self._folder = root / "objects" / quote(f"{kind.api_version}/{kind.framework}", safe="")

    def get(self, name: str) -> Manifest | None:
        return _read(self._path(name))

    def select(self, labels: Mapping[str, str]) -> list[Manifest]:
        found = filter(None, map(_read, sorted(self._folder.glob("*.json"))))
        return [m for m in found if labels.items() <= m["metadata"].get("labels", {}).items()]

    def create(self, manifest: Manifest) -> Manifest:
        with self._locked():
            return self.get(manifest["metadata"]["name"]) or self._write(manifest)

    def update(self, manifest: Manifest) -> Manifest:
        with self._locked():
            self._existing(manifest["metadata"]["name"])
            return self._write(manifest)

    def patch(self, name: str, changes: Manifest) -> Manifest:
        with self._locked():
            return self._write(merge_patch(self._existing(name), changes))

    def delete(self, name: str) -> None:
        with self._locked():
            self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{quote(name, safe='')}.json"

    def _existing(self, name: str) -> Manifest:
        manifest = self.get(name)
        if manifest is None:
            raise NotFoundError(f"no {self._kind.framework} is named {name!r}")
        return manifest

    def _write(self, manifest: Manifest) -> Manifest:
        text = json.dumps(manifest)
        partial = self._folder / "partial"
        partial.write_text(text)
        partial.rename(self._path(manifest["metadata"]["name"]))
        return dict(json.loads(text))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _read(path: Path) -> Manifest | None:
    try:
        return dict(json.loads(path.read_text()))
    except FileNotFoundError:
        return None
