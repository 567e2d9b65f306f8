"""Of several files, tells the jobs from those that only hold what the jobs refer to."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from oarlock._files.documents import Source
from oarlock._plugins.registry import Registry

_Job = TypeVar("_Job")


@dataclass(frozen=True)
class JobFile:
    """It keeps its text, since a pipe can be read only once."""

    name: str
    source: Source
    further: tuple[Source, ...]

    def __fspath__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name


def with_further_files(
    jobs: Iterable[_Job], load_plugins: Callable[[], Registry]
) -> list[_Job | JobFile]:
    """The jobs, in their order. Those that are files carry the further files."""
    given: list[_Job | JobFile] = [*jobs]
    names = {
        at: os.fspath(job)
        for at, job in enumerate(given)
        if isinstance(job, str | os.PathLike) and not isinstance(job, JobFile)
    }
    if len(names) < 2:
        return given
    registry, sources = load_plugins(), {at: Source.read(name) for at, name in names.items()}
    further = {at: source for at, source in sources.items() if _is_further(registry, source)}
    if len(further) == len(sources):
        further = {}  # their reader says why they cannot be run
    for at, source in sources.items():
        given[at] = JobFile(names[at], source, (*further.values(),))
    return [job for at, job in enumerate(given) if at not in further]


def _is_further(registry: Registry, source: Source) -> bool:
    for reader in registry.readers.values():
        with contextlib.suppress(Exception):  # reading it as a job reports the fault
            if reader.is_further_file(source):
                return True
    return False
