"""The contract for job files in other formats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from oarlock._contracts.plugin import Plugin
from oarlock._files.documents import Source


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
