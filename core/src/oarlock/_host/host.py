"""What the four steps share."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock._host.clock_steps import ClockSteps
from oarlock._host.home import Home
from oarlock._host.store.queues import StoredQueues
from oarlock._host.store.record import JobRecord
from oarlock._host.store.store import Store

if TYPE_CHECKING:
    from oarlock._host.config import Config
    from oarlock._host.plugins import Plugins
    from oarlock._model.attempt import Job
    from oarlock._plugins.registry import Registry

# The controller's own host, while it calls an observer. That observer's clients read through it.
observed_host: ContextVar[Host | None] = ContextVar("observed_host", default=None)


class Host:
    """One home's store, configuration and plugins; not a machine. The last two load lazily."""

    def __init__(
        self,
        home: Home,
        store: Store,
        config_path: Path,
        config_text: str,
        *,
        actor: str = "",
        registry: Registry | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.home = home
        self.store = store
        self.config_path = config_path
        self.config_text = config_text
        self.actor = actor
        self.clock = clock
        self.queues = StoredQueues(store, clock, actor)
        self.clock_steps = ClockSteps(store, clock)
        if registry:
            self.registry = registry

    @cached_property
    def config(self) -> Config:
        from oarlock._files.documents import Source
        from oarlock._host.config import parse_config

        return parse_config(Source(str(self.config_path), self.config_text, self.config_path))

    @cached_property
    def registry(self) -> Registry:
        """The classes that installed plugins have registered."""
        from oarlock._plugins.loader import Loader

        return Loader().discover(self.config.plugins.disabled)

    @cached_property
    def plugins(self) -> Plugins:
        """Their instances."""
        from oarlock._host.plugins import Plugins

        parts = (self.home, self.store, self.queues, self.clock)
        made = Plugins(self.config, self.config_path, self.registry, *parts)
        kept: Plugins = vars(self).setdefault("plugins", made)  # two threads may be here
        return kept

    def close(self) -> None:
        """Close the runtimes; the store is its opener's to close."""
        if "plugins" in vars(self):
            self.plugins.close()

    def snapshot(self, job: JobRecord) -> Path:
        """Where its snapshot is, if it has one."""
        if job.point:
            return self.home.sweep_folder(job.point.sweep) / f"{job.batch}.tar.gz"
        return self.home.job_folder(job.id) / "code.tar.gz"

    def in_folder(self, job: JobRecord, path: str | None) -> str | None:
        """One of a record's paths, which may be relative to the job's folder."""
        return path and os.path.normpath(os.path.join(self.home.jobs, job.id, path))

    def work_folder(self, job: JobRecord) -> Path:
        """As `Job.work_folder`. Use `run_as` for all that is in it."""
        return Path(job.binding.account_folder or self.home.jobs, job.id)

    def output_folder(self, job: JobRecord) -> Path:
        """Where its outputs are, if they are on this machine."""
        return self.work_folder(job).with_name(job.output_of or job.id) / "output"

    def output_location(self, job: JobRecord) -> str | None:
        """Where people find its outputs."""
        if job.outputs_come_home:
            return str(self.output_folder(job))
        return job.output_location or self.in_folder(job, job.output_dir)

    def attempt(self, job: JobRecord, shell_env: Mapping[str, str] | None = None) -> Job:
        """The job's latest attempt, as plugins see it."""
        from oarlock._model.attempt import Job

        folder = self.home.job_folder(job.id)
        sweep = self.store.sweeps.get(job.point.sweep) if job.point and job.handed_over else None
        timeout = job.spec.timeout
        ends = job.ending.then if job.ending and job.ending.then.final else None
        return Job(
            id=job.id,
            spec=job.spec,
            user=job.user,
            submitted_at=job.submitted_at,
            attempt=job.attempt,
            sizes=job.sizes,
            folder=folder,
            output_dir=self.in_folder(job, job.output_dir),
            snapshot=self.snapshot(job) if job.spec.snapshot else None,
            time_left=None if timeout is None else max(0.0, timeout - job.ran_for),
            launched=job.launched,
            restarts=job.retries.get("max_restarts", 0),
            shell_env=shell_env or {},
            retries=job.retries,
            restarting=job.restarting,
            output_of=job.output_of,
            point=job.point,
            max_parallel=sweep.max_parallel if sweep else None,
            verdict=ends,
            interrupted=bool(job.ending) and not (job.restarting or ends),
            account=job.binding.account,
            account_folder=Path(job.binding.account_folder) if job.binding.account else None,
        )
