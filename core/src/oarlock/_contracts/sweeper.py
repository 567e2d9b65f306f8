"""The contract for making many jobs of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from oarlock._contracts.plugin import Plugin
from oarlock._model.info import JobInfo
from oarlock._model.options import Options
from oarlock._model.spec import JobSpec


@dataclass(frozen=True, kw_only=True)
class SweepPlan:
    """Each point's parameters, and how many may run at once.

    `extends` is the id of one of the submitter's sweeps, which the points then join.
    """

    points: Sequence[Mapping[str, str]]
    max_parallel: int | None = None
    extends: str | None = None


class Sweeper(Plugin, ABC):
    """Reads a job's `sweep`. The first that is loaded is used, on the host or its server.

    The host names the points, stores them all or none with one snapshot, and keeps to
    `max_parallel`. It refuses more than 100,000.
    """

    table_model: ClassVar[type[BaseModel]] = Options
    """Validates the job's `sweep`."""

    @abstractmethod
    def plan(self, spec: JobSpec, table: Any, warn: Callable[[str], None]) -> SweepPlan:
        """Offline, once for each sweep.

        Args:
            table: An instance of `table_model`.

        Raises:
            InputError: The sweep is wrong, and nothing is stored.
        """

    @abstractmethod
    def fill(self, spec: JobSpec, parameters: Mapping[str, str]) -> JobSpec:
        """Offline: one point's job, whose commands, variables, labels and outputs may differ."""

    def summarize(self, folder: Path, points: Sequence[JobInfo]) -> None:
        """Add files to the input of a job that comes after a sweep, in the controller.

        Args:
            folder: Has each point's output, in a folder that is named as the point.
        """
