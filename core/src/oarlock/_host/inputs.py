"""Brings the output of a dependency to the host, for the jobs that come after it."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from oarlock._files.as_account import HostFile, run_as, stream_as
from oarlock._files.locks import folder_lock
from oarlock._host.host import Host
from oarlock._host.info import job_infos
from oarlock._host.store.record import After, JobRecord
from oarlock._model.attempt import Job
from oarlock._model.errors import NotFoundError, OarlockError
from oarlock._model.job import JobStatus
from oarlock._model.quantity import format_size

_NOTE = "account-output.json"


class _Place(NamedTuple):
    """A folder, and the Unix account with whose rights it is opened; "" for the host's own."""

    account: str
    folder: Path


def attempt_to_launch(host: Host, job: JobRecord, shell_env: Mapping[str, str]) -> Job:
    attempt = host.attempt(job, shell_env)
    dependencies = [_Dependency(host, after, job) for after in job.after]
    inspector = host.plugins.inspector
    startup = inspector.python_startup(job.spec) if inspector else ""
    return replace(attempt, dependencies=dependencies or (), python_startup=startup)


def missing_input(host: Host, job: JobRecord) -> list[str]:
    """A warning, if it must start without what its first dependency wrote."""
    for after in job.after[:1]:
        stored = host.store.sweeps.get(after.id) or host.store.status(after.id)
        folder = host.home.job_folder(after.id)
        if not (stored or any(folder.glob("output*/*")) or (folder / _NOTE).exists()):
            return [f"its dependency {after.id} was deleted, so its input may be empty"]
    return []


def note_output(host: Host, job: JobRecord) -> Path:
    """Before a job that has an account is deleted: write down where its output is."""
    note = host.home.job_folder(job.id) / _NOTE
    note.parent.mkdir(exist_ok=True)
    note.write_text(json.dumps([job.binding.account, str(host.output_folder(job))]))
    return note


class _Dependency:
    """Implements `Dependency`. The job that `waits` gets a copy of what its account cannot read."""

    def __init__(self, host: Host, after: After, waits: JobRecord) -> None:
        self._host = host
        self.id, self.is_sweep = after.id, after.is_sweep
        self.any_verdict, self.met = after.any_verdict, after.met
        self._as_of = after.as_of
        self._waits, self._account = waits, waits.binding.account

    def jobs(self) -> Sequence[tuple[Job, JobStatus]]:
        return [(self._host.attempt(job), job.status) for job in self._records()]

    def folder(self) -> Path:
        host, waits = self._host, self._waits
        if not self.is_sweep and (source := self._source()).account == self._account:
            return source.folder
        if self._account:
            owner = waits.point.sweep if waits.point else waits.id
            return Path(waits.binding.account_folder, owner, f"input-{self.id}-{self._as_of}")
        if self.is_sweep:
            return host.home.sweep_folder(self.id) / f"outputs-{self._as_of}"
        return host.home.job_folder(self.id) / "output-copy"

    def fetch(self) -> Path:
        host, target = self._host, _Place(self._account, self.folder())
        if not self.is_sweep and (job := host.store.get(self.id)):
            _fetch(host, job)
        if self.is_sweep or self._source() != target:
            parent = host.home.sweep_folder if self.is_sweep else host.home.job_folder
            with _made_once(target, parent(self.id)) as partial:
                if partial and self.is_sweep:
                    self._gather(partial)
                elif partial:
                    _copy(host, self._source(), partial)
        run_as(target.account, _make, target.folder)
        return target.folder

    def _source(self) -> _Place:
        if job := self._host.store.get(self.id, peek=True):
            return _place_of(self._host, job)
        folder = self._host.home.job_folder(self.id)
        if (folder / _NOTE).exists():
            account, output = json.loads((folder / _NOTE).read_bytes())
            return _Place(account, Path(output))
        left = [folder / "output-copy", folder / "output"]
        return _Place("", next(filter(Path.exists, left), left[-1]))

    def _records(self) -> list[JobRecord]:
        store = self._host.store
        ids = store.sweeps.points(self.id, self._as_of) if self.is_sweep else [self.id]
        return [job for job in map(store.get, ids) if job]

    def _gather(self, target: _Place) -> None:
        host, points = self._host, self._records()
        for job in points:
            folder = target.folder / job.spec.name.replace("/", "_")
            _copy(host, _fetch(host, job), target._replace(folder=folder))
        for kind in [*host.registry.sweepers.values()][:1]:
            summarize = kind(host.plugins.options_of(kind)).summarize
            run_as(target.account, summarize, target.folder, job_infos(host, points))


def _place_of(host: Host, job: JobRecord) -> _Place:
    own = host.output_folder(job)
    if host.output_location(job) in (None, str(own)):
        return _Place(job.binding.account, own)
    return _Place("", host.home.job_folder(job.id) / "output-copy")


def _fetch(host: Host, job: JobRecord) -> _Place:
    from oarlock._files.streams import unpack_files

    place = _place_of(host, job)
    if place.folder != host.output_folder(job) and job.attempt:
        runtime = host.plugins.bound_runtime(job.runtime, job.binding)
        with _made_once(place, place.folder.parent) as partial, contextlib.suppress(NotFoundError):
            if partial:
                unpack_files(runtime.read_files(host.attempt(job), "."), partial.folder)
    run_as(place.account, _make, place.folder)
    return place


def _copy(host: Host, source: _Place, target: _Place) -> None:
    import tempfile

    from oarlock._files.streams import pack_files

    if source.account == target.account:
        run_as(target.account, _link, source.folder, target.folder)
        return
    with tempfile.NamedTemporaryFile(dir=host.home.root) as tar, contextlib.suppress(NotFoundError):
        # It is written twice, and the store must never lack space. A sparse file can be any size.
        limit = shutil.disk_usage(host.home.root).free // 3
        for chunk in stream_as(source.account, pack_files, source.folder):
            if tar.tell() + len(chunk) > limit:
                most = f"{format_size(limit)}, a third of the home's free space"
                raise OarlockError(f"its input, {source.folder}, is larger than {most}")
            tar.write(chunk)
        tar.flush()
        run_as(target.account, _unpack, HostFile(Path(tar.name)), target.folder)


def _link(source: Path, target: Path) -> None:
    from oarlock._files.copying import copy_into

    copy_into(source, target, link=True)


def _unpack(tar: HostFile, folder: Path) -> None:
    from oarlock._files.streams import unpack_files

    with tar.open() as file:
        unpack_files(iter(lambda: file.read(1 << 20), b""), folder)


def _make(folder: Path, empty: bool = False) -> None:
    if empty:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def _made_once(place: _Place, lock_in: Path) -> Iterator[_Place | None]:
    """Yields a folder to fill, which then takes that name; or None if it has been made."""
    account, folder = place
    partial, lock = folder.with_suffix(".partial"), lock_in / "fetching"
    lock.mkdir(parents=True, exist_ok=True)
    with folder_lock(lock):
        if run_as(account, os.path.exists, folder):
            yield None
            return
        run_as(account, _make, partial, True)
        yield _Place(account, partial)
        run_as(account, os.rename, partial, folder)
