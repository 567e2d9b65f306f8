"""The objects that a job may refer to: in its file, in further files, or on its cluster."""

import json
from collections.abc import Iterable
from typing import Any

from oarlock import FrameworkVersion, InputError, ReaderContext
from oarlock_manifests._fields import Fields

Object = dict[str, Any]
_MAX_COPIED = 2 << 20


def name_of(manifest: Object) -> str:
    metadata = Fields(manifest.get("metadata"), "metadata")
    return metadata.text("name") or metadata.text("generateName") or "(unnamed)"


class Neighbours:
    """`priorities` are the values of the priority classes among them."""

    def __init__(self, objects: Iterable[Object], context: ReaderContext) -> None:
        self.offline = context.offline
        self._objects, self._lookup = [*objects], context.lookup
        self._named = {(each["kind"], name_of(each)): each for each in self._objects}
        self._copied = 0
        self._used: set[int] = set()
        self._fetched: dict[object, Object | None] = {}
        self.priorities = {
            name_of(each): value
            for each in self._objects
            if each["kind"].endswith("PriorityClass")
            and (value := Fields(each, name_of(each)).number("value", -(2**31), 2**31)) is not None
        }

    def get(self, kind: str, name: str) -> Object | None:
        """The last of that name, as `kubectl apply` would leave it."""
        return self._named.get((kind, name))

    def use(self, kind: str, name: str) -> Object | None:
        """For one that becomes a part of a job."""
        if (found := self.get(kind, name)) is not None:
            self._used.add(id(found))
            self.count_copies(found, 1, f"{kind} {name}")
        return found

    def count_copies(self, part: object, copies: int, field: str) -> None:
        """What a file repeats by reference is limited as YAML's aliases are."""
        self._copied += len(json.dumps(part, default=str)) * copies
        if self._copied > _MAX_COPIED:
            raise InputError("with its copies, the file is over the limit of 2 MiB", field=field)

    def unused(self) -> list[Object]:
        return [each for each in self._objects if id(each) not in self._used]

    def on_cluster(self, kind: FrameworkVersion, name: str, queue: str | None) -> Object | None:
        if (key := (kind, name, queue)) not in self._fetched:
            found = self._lookup(kind, name, queue) if self._lookup else None
            self._fetched[key] = None if found is None else dict(found)
        return self._fetched[key]
