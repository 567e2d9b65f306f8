"""Copies a job's files here, and shows how far that is."""

import os
import posixpath
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from oarlock import Client, InputError, JobInfo, NotFoundError, unpack_files

_DRAW_SECONDS = 0.1
_LINE_SECONDS = 5.0


def copy(client: Client, source: str, destination: str) -> None:
    name, jobs, path = _source(client, source)
    target, progress = Path(destination), _Progress()
    whole = posixpath.normpath(path) == "."
    own = "" if whole or path.endswith("/.") else posixpath.basename(posixpath.normpath(path))
    first = jobs[0]
    several = bool(first.point and name in (first.point.sweep, first.name.rpartition("-")[0]))
    into = several or target.is_dir() or destination.endswith("/")
    missing = []
    try:
        for job in jobs:
            place = (target / job.name.replace("/", "_") if several else target) / (own * into)
            try:
                chunks = client.read_files(job.id, path)
            except NotFoundError as error:
                missing.append(error)
                continue
            _refuse_own_folder(job, path, place)
            place.parent.mkdir(parents=True, exist_ok=True)
            unpack_files(progress.counting(chunks), place, progress.add)
    finally:
        progress.erase()
    if len(missing) == len(jobs):
        raise missing[0]
    if missing:
        _say(f"warning: {len(missing):,} of {len(jobs):,} jobs have no such path; {missing[0]}")
    _say(f"copied {progress.summary(progress.bytes)} to {target if several else place}")


def _source(client: Client, source: str) -> tuple[str, list[JobInfo], str]:
    """A name may have a colon of its own."""
    cuts = [at for at, letter in enumerate(source) if letter == ":"]
    if not cuts:
        raise InputError(f"write JOB:PATH, or {source}: for its whole output folder")
    errors = []
    for at in cuts[:10]:
        try:
            return source[:at], client.jobs(source[:at]), source[at + 1 :] or "."
        except NotFoundError as error:
            errors.append(error)
    raise errors[0]


def _refuse_own_folder(job: JobInfo, path: str, place: Path) -> None:
    """The copy would never end."""
    source = Path(job.output_dir or "/nowhere", path)
    local = not os.environ.get("OARLOCK_SERVER")
    if local and source.is_dir() and place.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{place} is inside {source}; choose another destination")


def _say(message: str) -> None:
    print(f"oarlock: {message}", file=sys.stderr, flush=True)


class _Progress:
    """One line that is redrawn on a terminal, and a new one now and then elsewhere."""

    def __init__(self) -> None:
        self.bytes = self._received = self._files = 0
        self._terminal = sys.stderr.isatty()
        self._began = self._shown_at = time.monotonic()

    def counting(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._received += len(chunk)
            now = time.monotonic()
            if now - self._shown_at > (_DRAW_SECONDS if self._terminal else _LINE_SECONDS):
                self._shown_at, rate = now, _size(self._received / (now - self._began))
                line = f"oarlock: copying: {self.summary(self._received)}, at {rate}/s"
                self.erase()
                print(line, end="" if self._terminal else "\n", file=sys.stderr, flush=True)
            yield chunk

    def add(self, path: Path) -> None:
        self._files += 1
        self.bytes += path.lstat().st_size

    def summary(self, size: float) -> str:
        return f"{self._files:,} file{'s' * (self._files != 1)}, {_size(size)}"

    def erase(self) -> None:
        if self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _size(size: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min((max(1, int(size)).bit_length() - 1) // 10, len(units) - 1)
    return f"{size / 1024**power:.{1 if power else 0}f} {units[power]}"
