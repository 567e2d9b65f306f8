"""The objects that a job may refer to: in its file, in further files, or on its cluster."""

from collections.abc import Iterable
from typing import Any

from oarlock import FrameworkVersion, ReaderContext
from oarlock_manifests._fields import Fields

Object = dict[str, Any]


def name_of(manifest: Object) -> str:
    metadata = Fields(manifest.get("metadata"), "metadata")
    return metadata.text("name") or metadata.text("generateName") or "(unnamed)"


class Neighbours:
    """`priorities` are the values of the priority classes among them."""

    def __init__(self, objects: Iterable[Object], context: ReaderContext) -> None:
        self.offline = context.offline
        self._objects, self._lookup = [*objects], context.lookup
        self._used: set[int] = set()
        self._fetched: dict[object, Object | None] = {}
        self.priorities = {
            name_of(each): value
            for each in self._objects
            if each["kind"].endswith("PriorityClass")
            and (value := Fields(each, name_of(each)).number("value", -(2**31), 2**31)) is not None
        }

    def of_kind(self, kind: str) -> list[Object]:
        return [each for each in self._objects if each["kind"] == kind]

    def use(self, kind: str, name: str) -> Object | None:
        """The last of that name, as `kubectl apply` would leave it."""
        found = [each for each in self.of_kind(kind) if name_of(each) == name]
        self._used.update(map(id, found[-1:]))
        return found[-1] if found else None

    def unused(self) -> list[Object]:
        return [each for each in self._objects if id(each) not in self._used]

    def on_cluster(self, kind: FrameworkVersion, name: str, queue: str | None) -> Object | None:
        if (key := (kind, name, queue)) not in self._fetched:
            found = self._lookup(kind, name, queue) if self._lookup else None
            self._fetched[key] = None if found is None else dict(found)
        return self._fetched[key]
