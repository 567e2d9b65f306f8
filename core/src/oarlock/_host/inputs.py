"""Brings the output of a dependency to the host, for the jobs that come after it."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from oarlock._files.locks import folder_lock
from oarlock._host.host import Host
from oarlock._host.info import job_infos
from oarlock._host.store.record import After, JobRecord
from oarlock._model.attempt import Job
from oarlock._model.errors import NotFoundError
from oarlock._model.job import JobStatus


def attempt_to_launch(host: Host, job: JobRecord, shell_env: Mapping[str, str]) -> Job:
    attempt = host.attempt(job, shell_env)
    dependencies = [_Dependency(host, after) for after in job.after]
    inspector = host.plugins.inspector
    startup = inspector.python_startup(job.spec) if inspector else ""
    return replace(attempt, dependencies=dependencies or (), python_startup=startup)


def missing_input(host: Host, job: JobRecord) -> list[str]:
    """A warning, if it must start without what its first dependency wrote."""
    for after in job.after[:1]:
        stored = host.store.sweeps.get(after.id) or host.store.status(after.id)
        if not (stored or any(host.home.job_folder(after.id).glob("output*/*"))):
            return [f"its dependency {after.id} was deleted, so its input may be empty"]
    return []


class _Dependency:
    """Implements `Dependency`."""

    def __init__(self, host: Host, after: After) -> None:
        self._host = host
        self.id, self.is_sweep = after.id, after.is_sweep
        self.any_verdict, self.met = after.any_verdict, after.met
        self._as_of = after.as_of

    def jobs(self) -> Sequence[tuple[Job, JobStatus]]:
        return [(self._host.attempt(job), job.status) for job in self._records()]

    def folder(self) -> Path:
        host = self._host
        if not self.is_sweep:
            job = host.store.get(self.id, peek=True)
            left = [host.home.job_folder(self.id) / name for name in ("output-copy", "output")]
            return _folder_of(host, job) if job else next(filter(Path.exists, left), left[-1])
        return host.home.sweep_folder(self.id) / f"outputs-{self._as_of}"

    def fetch(self) -> Path:
        folder = self.folder()
        if self.is_sweep:
            with _made_once(folder) as partial:
                if partial:
                    self._gather(partial)
        elif job := self._host.store.get(self.id):
            _fetch(self._host, job)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _records(self) -> list[JobRecord]:
        store = self._host.store
        ids = store.sweeps.points(self.id, self._as_of) if self.is_sweep else [self.id]
        return [job for job in map(store.get, ids) if job]

    def _gather(self, folder: Path) -> None:
        from oarlock._files.copying import copy_into

        host, points = self._host, self._records()
        for job in points:
            copy_into(_fetch(host, job), folder / job.spec.name.replace("/", "_"), link=True)
        for sweeper in [*host.registry.sweepers.values()][:1]:
            sweeper(host.plugins.options_of(sweeper)).summarize(folder, job_infos(host, points))


def _folder_of(host: Host, job: JobRecord) -> Path:
    own = host.output_folder(job)
    at_home = host.output_location(job) in (None, str(own))
    return own if at_home else host.home.job_folder(job.id) / "output-copy"


def _fetch(host: Host, job: JobRecord) -> Path:
    from oarlock._files.streams import unpack_files

    folder = _folder_of(host, job)
    if folder != host.output_folder(job) and job.attempt:
        runtime = host.plugins.bound_runtime(job.runtime, job.binding)
        with _made_once(folder) as partial, contextlib.suppress(NotFoundError):
            if partial:
                unpack_files(runtime.read_files(host.attempt(job), "."), partial)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def _made_once(folder: Path) -> Iterator[Path | None]:
    """Yields a folder to fill, which then takes that name; or None if it has been made."""
    partial, lock = folder.with_suffix(".partial"), folder.with_name("fetching")
    lock.mkdir(parents=True, exist_ok=True)
    with folder_lock(lock):
        if folder.exists():
            yield None
            return
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        yield partial
        os.rename(partial, folder)
