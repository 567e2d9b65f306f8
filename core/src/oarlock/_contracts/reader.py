"""The contract for job files in other formats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from oarlock._contracts.plugin import Plugin
from oarlock._files.documents import Source
from oarlock._model.job import FrameworkVersion

Lookup = Callable[[FrameworkVersion, str, str | None], Mapping[str, Any] | None]


@dataclass(frozen=True, kw_only=True)
class ReaderContext:
    """Where a reader finds what a job file refers to.

    Attributes:
        further: The files that were given with it, and that a reader's `is_further_file` took.
        lookup: Takes a kind, a name, and the queue that the job names, if any. Returns that object
            of the runtime that the job is meant for, as `RuntimeClient.get` does. It is None
            for a job that goes to a server.
        offline: Nothing is being submitted, so `lookup` is only for what cannot be done without.
    """

    further: Sequence[Source] = ()
    lookup: Lookup | None = None
    offline: bool = True


class JobReader(Plugin, ABC):
    """Asked about every job file before Oarlock reads it as its own.

    `providers` says what to install for each framework that its jobs may name.
    """

    providers: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def read(
        self, source: Source, warn: Callable[[str], None]
    ) -> Sequence[Mapping[str, Any]] | None:
        """Turn a file into jobs. Called in the submitter's process, for every job file.

        Args:
            source: The file's name and text. `source.documents()` parses TOML, YAML or JSON.
            warn: Call it for whatever the file asks for that is left out.

        Returns:
            Each job in the job file's keys, or None if the file is not in this format.

        Raises:
            InputError: It is in this format, but is wrong.
        """

    def read_with(
        self, source: Source, warn: Callable[[str], None], context: ReaderContext
    ) -> Sequence[Mapping[str, Any]] | None:
        """What Oarlock calls. Override it for jobs that refer to things outside their file."""
        return self.read(source, warn)

    @classmethod
    def is_further_file(cls, source: Source) -> bool:
        """Whether the file holds no job, only what jobs in other files may refer to.

        Asked of each file when several are given together.
        """
        return False
