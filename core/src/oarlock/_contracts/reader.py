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
        """The file's jobs, in the job file's keys, or None if it is not in this format.

        Raise `InputError` if it is, but is wrong. Call `warn` for whatever is left out.
        """
