"""Makes a sweep's jobs from the points that a plugin plans."""

import os
from collections.abc import Callable
from dataclasses import replace

from oarlock._contracts.sweeper import Sweeper
from oarlock._host.host import Host
from oarlock._host.store.sweeps import SweepRecord
from oarlock._host.submission.checks import Submission, new_id
from oarlock._host.submission.lint import check_sizes
from oarlock._model.errors import InputError, NotFoundError
from oarlock._model.options import parse_options
from oarlock._model.spec import STDIN, JobSpec
from oarlock._model.sweep import MAX_POINTS, Point
from oarlock._plugins.names import how_to_install

_MAX_RENDERED = 100
_MAX_NAME = 240
# With nothing else to limit it, a large sweep would take a workstation down.
_DEFAULT_MAX_PARALLEL = 64


def new_batch() -> str:
    return os.urandom(4).hex()


def load_sweeper(host: Host) -> Sweeper:
    for kind in host.registry.sweepers.values():
        return kind(host.plugins.options_of(kind))
    fix = how_to_install("sweeper", "sweep")
    raise InputError(f"no loaded plugin reads it; {fix}", field="sweep")


class Sweep:
    """Plans the points as it is constructed. `spec` is their pattern."""

    def __init__(self, host: Host, spec: JobSpec, warn: Callable[[str], None]) -> None:
        self._sweeper = load_sweeper(host)
        if STDIN in spec.annotations:
            raise InputError("works for one job, and not for a sweep", field="-i")
        if len(spec.name) > _MAX_NAME:
            raise InputError(f"a sweep's has at most {_MAX_NAME} characters", field="name")
        self._host, self._warn, self._table = host, warn, spec.sweep
        table = parse_options(self._sweeper.table_model, spec.sweep, "sweep")
        self._plan = plan = self._sweeper.plan(spec, table, warn)
        self.extended = (
            host.store.sweeps.find(plan.extends, 0, host.actor) if plan.extends else None
        )
        if plan.extends and not (self.extended and self.extended.user == host.actor):
            raise NotFoundError(f"{plan.extends} is not one of your sweeps", field="sweep.extends")
        self._first = self.extended.size if self.extended else 0
        if not 0 < len(plan.points) <= MAX_POINTS - self._first:
            size = self._first + len(plan.points)
            raise InputError(f"has {size:,} points; give 1 to {MAX_POINTS:,}", field="sweep")
        self.id = self.extended.id if self.extended else new_id(spec.name)
        name = self.extended.name if self.extended else spec.name
        snapshot = spec.snapshot is not False
        self.spec = spec.model_copy(update={"name": name, "sweep": None, "snapshot": snapshot})

    def expand(self, submission: Submission, *, offline: bool) -> None:
        """Give the checked pattern its points. Offline, the first ones are rendered instead."""
        pattern, batch, taken = submission.job, new_batch(), {self.id}
        points = self._plan.points[: _MAX_RENDERED if offline else None]
        for index, parameters in enumerate(points, self._first):
            name = f"{pattern.spec.name}-{index}"
            spec = self._sweeper.fill(submission.spec.model_copy(update={"name": name}), parameters)
            check_sizes(spec)
            while (job_id := new_id(name)) in taken:
                pass
            taken.add(job_id)
            point = Point(sweep=self.id, index=index, parameters=parameters)
            submission.points.append(submission.variant(spec, id=job_id, point=point, batch=batch))
        submission.sweep = SweepRecord(
            id=self.id,
            name=pattern.spec.name,
            size=len(self._plan.points),
            max_parallel=self._plan.max_parallel or self._default_limit(submission),
            runtime=pattern.runtime,
            queue=pattern.queue,
            user=pattern.user,
            submitted_at=pattern.submitted_at,
            commands={name: role.command for name, role in self.spec.roles.items()},
        )
        if offline and submission.rendered:
            submission.rendered = [m for job in submission.points for m in submission.render(job)]
        submission.job = replace(
            pattern, spec=pattern.spec.model_copy(update={"sweep": self._table})
        )

    def _default_limit(self, submission: Submission) -> int | None:
        job = submission.job
        size = self._first + len(self._plan.points)
        if size <= _DEFAULT_MAX_PARALLEL or (self.extended and self.extended.max_parallel):
            return None
        queue = self._host.queues.get(job.runtime, job.queue)
        counted = queue and (queue.max_jobs or queue.max_jobs_per_user)
        limited = counted or any(job.demand(job.sizes_with()).milli.values())
        if limited or submission.runtime.capacity() is None:
            return None
        self._warn(
            f"its points ask for no resources, so {_DEFAULT_MAX_PARALLEL} will run at once; "
            "max_parallel sets another limit"
        )
        return _DEFAULT_MAX_PARALLEL
