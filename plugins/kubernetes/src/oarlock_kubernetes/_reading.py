"""Finds a job's file or folder: in its pods, on the host, or on its volume claim."""

import posixpath
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from oarlock import (
    FileEntry,
    InputError,
    Job,
    Manifest,
    NotFoundError,
    OarlockError,
    UnavailableError,
    list_folder,
    pack_files,
    unpack_files,
)
from oarlock_kubernetes import _copying as copying
from oarlock_kubernetes import _merging as merging
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _records as records
from oarlock_kubernetes import _states as states
from oarlock_kubernetes._api import Api
from oarlock_kubernetes._exec import CommandError, Container
from oarlock_kubernetes._outputs import staged_layers

_TRIES = 3


@dataclass(frozen=True)
class _Part:
    """What one place has of the path: all of it if `name` is `.`. `kind` is as from `probe`."""

    replica: str
    name: str
    kind: str
    read: Callable[[], Iterator[bytes]]
    entries: Callable[[int], Sequence[FileEntry]]


class Reading:
    """`api` is asked for only if the files may be in the cluster.

    `reader` gives a container with the job's folder, if that is on a claim.
    """

    def __init__(
        self,
        job: Job,
        path: str,
        api: Callable[[], Api],
        labels: dict[str, str],
        reader: Callable[[], AbstractContextManager[tuple[Container, str]]] | None,
    ) -> None:
        self._job, self._path, self._api = job, path, api
        self._labels, self._reader = labels, reader

    def chunks(self) -> Iterator[bytes]:
        job, path = self._job, self._path
        if not (job.output_dir or path.startswith("/")):
            raise NotFoundError("it has no output folder, as it had no output_claim")
        parts = self._in_replicas()
        if parts:
            yield from self._merged(parts)
        elif path.startswith("/") or (self._reader and parts is not None):
            raise self._absent()
        elif self._reader:
            with self._reader() as (container, folder):
                if copying.probe(container, [f"{folder}/{path}"]) == ["none"]:
                    raise self._absent()
                yield from copying.packed(container, f"{folder}/{path}")
        else:
            job.output_folder.mkdir(parents=True, exist_ok=True)
            yield from pack_files(job.output_folder, path)

    def entries(self, limit: int) -> list[FileEntry]:
        """Of the folder that `chunks` would pack."""
        job, path = self._job, self._path
        if not job.output_dir:
            raise NotFoundError("it has no output folder, as it had no output_claim")
        parts = self._in_replicas()
        if parts:
            if any(part.name == "." and part.kind in ("new", "old") for part in parts):
                raise self._absent()
            return _entries(parts, limit)
        if self._reader and parts is not None:
            raise self._absent()
        if not self._reader:
            return list_folder(job.output_folder, path, limit)
        with self._reader() as (container, folder):
            if copying.probe(container, [f"{folder}/{path}"])[0] not in ("folder", "empty"):
                raise self._absent()
            return copying.listed(container, f"{folder}/{path}", limit)

    @property
    def _released(self) -> bool:
        return (records.attempt_folder(self._job) / "released").exists()

    def _absent(self) -> NotFoundError:
        return NotFoundError(f"there is no file or folder {self._path!r}")

    def _in_replicas(self) -> list[_Part] | None:
        """None if no pod is left to ask."""
        for _ in range(_TRIES - 1):
            try:
                return self._survey()
            except (UnavailableError, CommandError):  # a pod may have ended since it was listed
                continue
        try:
            return self._survey()
        except CommandError as error:
            raise OarlockError(f"cannot read its pod, which needs sh and tar: {error}") from None

    def _survey(self) -> list[_Part] | None:
        job, path = self._job, self._path
        running = self._containers()
        if path.startswith("/"):
            if not running or (first := next(iter(running.values()))).name == names.SIDECAR:
                where = "a full path can be read only while its command runs in an image with sh"
                raise NotFoundError(f"{path!r} is not in its output folder, and {where}")
            return self._probe("", first, [(".", path)])
        merge = records.read(records.attempt_folder(job) / "merge")
        if merge and "sources" in merge and not self._released:
            time.sleep(0.5)
            raise UnavailableError("its outputs are being moved to its output folder; try again")
        parts, named = [], [(name, f"./{name}") for name in job.spec.outputs]
        for replica in dict.fromkeys([*(f"{role}-{n}" for role, n in job.members()), *running]):
            if not merge and (staged := staged_layers(job, replica)):
                places = [(layer.name, str(layer.source)) for layer in staged]
                parts += [*_on_host(replica, places, path)]
            elif replica in running:
                # All see the same folder on a claim.
                own = not self._reader or replica == next(iter(running))
                places = [*named, *([(".", names.OUTPUT_DIR)] if own else [])]
                narrowed = [(name, f"{top}/{rest}") for name, top, rest in _narrow(places, path)]
                parts += self._probe(replica, running[replica], narrowed)
            if any(part.name == "." and part.kind == "new" for part in parts):
                break
        if merge and running:  # a held pod has only its own replica's
            for folder in (records.set_aside(job), job.output_folder):
                parts += _on_host(folder.name, [(".", str(folder))], path)
        return parts if running or parts else None

    def _probe(
        self, replica: str, container: Container, places: Sequence[tuple[str, str]]
    ) -> list[_Part]:
        paths = [path.removesuffix("/.") or "/" for _, path in places]
        kinds = copying.probe(container, paths) if paths else []

        def part(name: str, path: str, kind: str) -> _Part:
            read = partial(copying.packed, container, path)
            return _Part(replica, name, kind, read, partial(copying.listed, container, path))

        found = zip(places, paths, kinds, strict=True)
        return [part(name, path, kind) for (name, _), path, kind in found if kind != "none"]

    def _containers(self) -> dict[str, Container]:
        """By replica, in order: one that can show its files now."""
        job, found = self._job, {}
        replicas = {f"{role}-{n}": names.pod_name(job, role, n) for role, n in job.members()}
        pods: dict[str, Manifest] = {}
        if self._released:
            for replica, name in replicas.items():
                if (result := records.collected(job, replica)) and result.held_until:
                    path = self._api().path(names.POD, name)
                    pods[name] = self._api().request("GET", path, missing_ok=True) or {}
        elif job.attempt:
            listed, _ = self._api().list(names.POD, {"labelSelector": names.selector(self._labels)})
            pods = {pod["metadata"]["name"]: pod for pod in listed}
            if pods.keys() - replicas.values():  # an operator has named them
                replicas = {name: name for name in sorted(pods)}
        for replica, name in replicas.items():
            if container := _container(job, pods.get(name, {}), full=self._path.startswith("/")):
                found[replica] = Container(self._api(), name, container)
        return found

    def _merged(self, parts: list[_Part]) -> Iterator[bytes]:
        files = [part for part in parts if part.name == "." and part.kind in ("new", "old")]
        folders = [part for part in parts if part.kind != "empty" or part.name != "."] or parts[:1]
        if files or (len(folders) == 1 and folders[0].name == "."):
            # A file that a replica has written outranks another's restored copy.
            yield from min(files or folders, key=lambda part: part.kind != "new").read()
            return
        with tempfile.TemporaryDirectory(prefix="copy-", dir=self._job.folder) as scratch:
            layers = [
                merging.Layer(part.replica, part.name, Path(scratch, str(number)))
                for number, part in enumerate(folders)
            ]
            for part, layer in zip(folders, layers, strict=True):
                unpack_files(part.read(), layer.source)
            earlier = merging.inside(self._job.output_folder, self._path)
            earlier = earlier if earlier and not earlier.is_symlink() else Path(scratch, "none")
            merging.move(merging.choose(layers, earlier).sources, Path(scratch, "all"))
            yield from pack_files(Path(scratch, "all"))


def _entries(parts: Sequence[_Part], limit: int) -> list[FileEntry]:
    """As in a copy, the first replica that has a name wins."""
    found: dict[str, FileEntry] = {}
    for part in sorted(parts, key=lambda part: part.kind == "old"):
        first, deeper, _ = part.name.partition("/")
        if len(found) >= limit:
            break
        if part.name == ".":
            entries = part.entries(limit) if part.kind != "empty" else ()
        elif deeper or part.kind in ("folder", "empty"):
            entries = [FileEntry(first, "folder", 0, 0)]
        else:
            entries = part.entries(1)
        found = {entry.name: entry for entry in entries} | found
    return [*found.values()][:limit]


def _container(job: Job, pod: Manifest, *, full: bool) -> str | None:
    """Never another sidecar, which may see what the job cannot."""
    statuses = pod.get("status", {}).get("containerStatuses", ())
    running = [one["name"] for one in statuses if "running" in one.get("state", {})]
    renamed = all(one["name"] != names.MAIN for one in statuses)  # by an operator
    order = [job.spec.framework if renamed else names.MAIN, names.SIDECAR]
    if not (full or states.is_supervised(pod)):  # the job's own image may have no shell
        order.reverse()
    return next((name for name in order if name in running), None)


def _narrow(places: Sequence[tuple[str, str]], path: str) -> Iterator[tuple[str, str, str]]:
    """Of places, each by its name in the output folder: those that may have some of `path`.

    Yields each one's name within `path`, the place, and what to read in it.
    """
    for name, top in places:
        if Path(path).is_relative_to(name):
            yield ".", top, posixpath.relpath(path, name)
        elif Path(name).is_relative_to(path):
            yield posixpath.relpath(name, path), top, "."


def _on_host(replica: str, places: Sequence[tuple[str, str]], path: str) -> Iterator[_Part]:
    def part(name: str, top: Path, rest: str) -> _Part:
        kind = "folder" if (top / rest).is_dir() else "new"

        def entries(limit: int) -> Sequence[FileEntry]:
            if kind == "folder":
                return list_folder(top, rest, limit)
            seen = (top / rest).lstat()
            return [FileEntry.from_mode(name, seen.st_mode, seen.st_size, seen.st_mtime)]

        return _Part(replica, name, kind, lambda: pack_files(top, rest), entries)

    for name, top, rest in _narrow(places, path):
        try:
            pack_files(Path(top), rest)
        except InputError:
            continue
        yield part(name, Path(top), rest)
