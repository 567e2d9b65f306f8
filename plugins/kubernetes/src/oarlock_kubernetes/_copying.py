"""Copies files between the host and a container that has `sh` and `tar`."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from oarlock import (
    FileEntry,
    Job,
    OarlockError,
    Resources,
    UnavailableError,
    pack_files,
    unpack_files,
)
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _output_scripts as scripts
from oarlock_kubernetes._exec import CommandError, Container

# GNU tar exits with 1 when it reads a folder that a running job is writing to.
_HARMLESS = re.compile(r"tar: .*(file changed as we read it|File removed before|socket ignored).*")
_TAR_RECORD = 10240
_MAX_ENTRY_BYTES = 300
_SLACK_BYTES = 64 << 20


def size_text(size: int) -> str:
    return str(Resources(memory=size)).split()[1]


def probe(container: Container, paths: Sequence[str]) -> list[str]:
    """For each path: `none`, `empty`, `folder`, or a file that is `new` or `old`."""
    kinds = container.sh(scripts.PROBE, *paths).split()
    if len(kinds) != len(paths):
        raise UnavailableError(f"pod {container.pod} gave only part of an answer")
    return kinds


def packed(container: Container, path: str) -> Iterator[bytes]:
    """As `pack_files` gives it. `path` is full, or starts with `./`."""
    try:
        yield from container.stream(["/bin/sh", "-c", scripts.PACK, "oarlock", path])
    except CommandError as error:
        lines = error.stderr.splitlines()
        if error.code is None or error.code > 128:
            raise UnavailableError(f"pod {container.pod} ended during the copy: {error}") from None
        if not (error.code == 1 and lines and all(map(_HARMLESS.fullmatch, lines))):
            raise OarlockError(f"cannot read {path} in pod {container.pod}: {error}") from None


def listed(container: Container, path: str, limit: int) -> list[FileEntry]:
    """What is in the folder `path`, or the file of that name."""
    try:
        text = container.sh(scripts.LIST, path, str(limit * _MAX_ENTRY_BYTES))
    except CommandError as error:
        if error.code is None or error.code > 128:
            raise UnavailableError(f"pod {container.pod} ended meanwhile: {error}") from None
        raise OarlockError(f"cannot list {path} in pod {container.pod}: {error}") from None
    found = re.findall(r"([0-9a-f]+) (\d+) (-?\d+) \./([^/]+)/\n", text)[:limit]
    return [
        FileEntry.from_mode(name, int(mode, 16), int(n), int(at)) for mode, n, at, name in found
    ]


def send(container: Container, folder: Path, target: str, mode: str) -> None:
    """Its input cannot be closed, so the container is told how many bytes will come."""
    size = sum(map(len, pack_files(folder)))
    padding = -size % _TAR_RECORD

    def chunks() -> Iterator[bytes]:
        left = size
        for chunk in pack_files(folder):
            if (left := left - len(chunk)) < 0:
                break
            yield chunk
        if left:
            raise UnavailableError(f"{folder} changed while it was being sent")
        yield bytes(padding)

    container.sh(scripts.UNPACK, target, str(size + padding), mode, stdin=chunks())


def fetch_outputs(
    container: Container, job: Job, folder: Path, limit: int, seen: Callable[[], None]
) -> None:
    """From a sidecar to `folder`, which appears only when it is whole and on the disk.

    `seen` is called first, if there are any.
    """
    paths = {"output": names.OUTPUT_DIR}
    paths |= {str(number): f"./{name}" for number, name in enumerate(job.spec.outputs)}
    kinds = dict(zip(paths, probe(container, [*paths.values()]), strict=True))
    found = {key: path for key, path in paths.items() if kinds[key] != "none"}
    if set(kinds.values()) - {"none", "empty"}:
        seen()
    # A named output that was restored is in both places, and counts once.
    twice = [f"{names.OUTPUT_DIR}/{path}" for path in found.values() if path.startswith("./")]
    sizes = [1024 * int(n) for n in container.sh(scripts.MEASURE, *found.values(), *twice).split()]
    size = sum(sizes[: len(found)]) - sum(sizes[len(found) :])
    over = f"over the runtime's output_limit of {size_text(limit)}"
    if size > limit:
        raise OarlockError(f"they are {size_text(size)}, which is {over}")
    # The pod's own measure is not trusted, and misses sparse files and hard links.
    received, written = 0, 0

    def check() -> None:
        if max(received, written) > 2 * limit + _SLACK_BYTES:
            raise OarlockError(f"they are {over}")

    def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
        nonlocal received
        for chunk in chunks:
            received += len(chunk)
            check()
            yield chunk

    def unpacked(path: Path) -> None:
        nonlocal written
        written += path.lstat().st_size
        check()
        if not path.is_symlink():  # the pod's copy is about to go
            with path.open("rb") as file:
                os.fsync(file.fileno())

    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        for key, path in found.items():
            if kinds[key] == "empty":
                (partial / key).mkdir()
            else:
                unpack_files(counted(packed(container, path)), partial / key, unpacked)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
