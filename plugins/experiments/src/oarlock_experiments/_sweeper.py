"""Reads a job's `[sweep]`. Every command that loads plugins imports this."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from oarlock import JobInfo, JobSpec, Sweeper, SweepPlan
from oarlock_experiments._table import SweepTable


class GridSweeper(Sweeper):
    name = "sweep"
    table_model = SweepTable

    def plan(self, spec: JobSpec, table: SweepTable, warn: Callable[[str], None]) -> SweepPlan:
        from oarlock_experiments._placeholders import doubts

        points = table.all_points()
        for doubt in doubts(spec, points[0]):
            warn(doubt)
        if repeats := len(points) - len({frozenset(point.items()) for point in points}):
            warn(f"sweep: {repeats:,} of its {len(points):,} points repeat another")
        return SweepPlan(points=points, max_parallel=table.max_parallel, extends=table.extends)

    def fill(self, spec: JobSpec, parameters: Mapping[str, str]) -> JobSpec:
        from oarlock_experiments._placeholders import filled

        return filled(spec, parameters)

    def summarize(self, folder: Path, points: Sequence[JobInfo]) -> None:
        from oarlock_experiments._results import write_results

        write_results(folder, points)
