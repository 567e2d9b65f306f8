"""The files of a backup.

The store is copied first, and decides which files belong. It is written last, without the jobs
that were deleted meanwhile. So nothing has to wait for a backup, except that no job expires.
"""

import contextlib
import fcntl
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from oarlock._files.locks import folder_lock
from oarlock._files.unpacking import unpack
from oarlock._files.walking import TreeEntry, walk
from oarlock._host.backup import records
from oarlock._host.host import Host
from oarlock._host.store.copies import copy_database, job_ids
from oarlock._host.store.record import JobRecord
from oarlock._host.store.store import Store
from oarlock._model.errors import OarlockError

# Locks, what is half written, and the ports and GPUs of attempts, none of which the copy has.
_PASSING = re.compile(
    r"machine|expiry|driver\.limits|(.*[/.])?(lock|partial)|runtimes/[^/]+/allotments\.db(-\w+)?"
)
# These are in the name of a job's or a sweep's folder, after its id.
_PASSING_IN_JOB = re.compile(r"fetching|[^/]*\.partial|attempt-\d+/(secret|[^/]+/(lock|environ))")
_OUTPUTS = re.compile(r"output|output-copy|outputs-\d+|code")
_ATTEMPT = re.compile(r"attempt-(\d+)")
_PAGE = 512
_EXTERNAL_CONFIG = "external-config.toml"


class Backup:
    """`scratch` is an empty folder outside the home, for the copies of databases."""

    def __init__(
        self, host: Host, scratch: Path, *, outputs: bool, warn: Callable[[str], None]
    ) -> None:
        self._host, self._root, self._scratch = host, host.home.root, scratch
        self._outputs, self._warn = outputs, warn
        self._outside: list[str] = []

    def entries(self) -> Iterator[TreeEntry]:
        host, home = self._host, self._host.home
        for folder in (home.jobs, self._root / "sweeps"):
            if folder.is_symlink():
                raise OarlockError(f"{folder} is a link, which a backup never follows; mount it")
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # the home's disk is full
                home.expiry_lock.mkdir(exist_ok=True)
                stack.enter_context(folder_lock(home.expiry_lock, fcntl.LOCK_SH))
            # Before the store, so that plugins know of no event that it lacks.
            yield from self._own_files()
            # These may hold the outputs of deleted jobs. Later ones belong to later jobs.
            folders = {f"{top}/{name}" for top in ("jobs", "sweeps") for name in self._list(top)}
            path = self._scratch / home.database.name
            copy_database(home.database, path)
            now = host.clock()
            store = stack.enter_context(contextlib.closing(Store(path, durable=False)))
            copy = Host(home, store, host.config_path, host.config_text, clock=lambda: now)
            for job in filter(None, map(store.get, job_ids(store, live=True))):
                records.let_go(copy, job)
            ids = job_ids(store)
            yield from self._job_files(copy, ids, folders)
            records.forget(copy, [job_id for job_id in ids if self._deleted(job_id)])
            store.close()
            yield from walk(path, path.name, _refuse)
        if self._outside:
            more = f" and {len(self._outside) - 1:,} more" * (len(self._outside) > 1)
            self._warn(
                f"the folders that jobs have outside the home are not in the backup: "
                f"{self._outside[0]}{more}"
            )

    def _own_files(self) -> Iterator[TreeEntry]:
        """All but the store, and the folders of jobs and sweeps."""
        databases = {self._host.home.database.name}

        def skip(name: str) -> bool:
            of_database = re.sub(r"-(wal|shm|journal)$", "", name) in databases
            return of_database or name in ("jobs", "sweeps") or bool(_PASSING.fullmatch(name))

        config, copy = self._host.config_path, self._scratch / "copy"
        if config.parent != self._root or config.is_symlink():
            self._warn(f"{config} is outside the home; the backup has it as {_EXTERNAL_CONFIG}")
            copy.write_text(self._host.config_text, "utf-8")
            yield from walk(copy, _EXTERNAL_CONFIG, _refuse)
            databases.add(_EXTERNAL_CONFIG)
        for top in self._list("."):
            for entry in walk(self._root / top, top, _refuse, skip):
                mode, size = entry.status.st_mode, entry.status.st_size
                if stat.S_ISLNK(mode):
                    self._warn(f"{entry.name} is a link; what it leads to is not copied")
                copy.unlink(missing_ok=True)
                in_pages = stat.S_ISREG(mode) and size and not size % _PAGE
                if in_pages and copy_database(self._root / entry.name, copy):
                    databases.add(entry.name)
                    yield from walk(copy, entry.name, _refuse)
                else:
                    yield entry

    def _job_files(self, copy: Host, ids: list[str], folders: set[str]) -> Iterator[TreeEntry]:
        store, needed = copy.store, _needed_outputs(copy.store)
        for job_id in ids:
            job = store.get(job_id, peek=True)
            assert job
            folders.discard(f"jobs/{job_id}")
            folders |= {f"sweeps/{job.point.sweep}"} if job.point else set()
            if job.deleting != "all":
                yield from self._folder(f"jobs/{job_id}", job, needed)
            self._note_outside(job)
        for name in sorted(folders):
            # What was gathered from a sweep that had yet to end is of runs that the copy lacks.
            live = name.startswith("sweeps/") and store.sweeps.is_live(name.partition("/")[2])
            yield from self._folder(name, None, needed, outputs=not live)

    def _folder(
        self, name: str, job: JobRecord | None, needed: Collection[str], *, outputs: bool = True
    ) -> Iterator[TreeEntry]:
        outputs = outputs and (self._outputs or name.partition("/")[2] in needed)
        live = job is not None and not job.status.final

        def skip(path: str) -> bool:
            inside = path[len(name) + 1 :]
            if job and live:  # the original may have gone on with it since
                attempt = _ATTEMPT.fullmatch(inside)
                if inside == "output-copy" or (attempt and int(attempt[1]) > job.attempt):
                    return True
                if not job.attempt and inside not in ("", "code.tar.gz"):
                    return True
            unwanted = not outputs and _OUTPUTS.fullmatch(inside)
            return bool(unwanted or _PASSING_IN_JOB.fullmatch(inside))

        def unreadable(path: str, error: OSError) -> None:
            self._warn(f"{path} is left out: {error.strerror}")

        seen = set()
        for entry in walk(self._root / name, name, unreadable, skip):
            seen |= {entry.name} if live else set()
            yield entry
        if job and job.point and f"{name}/code" in seen:
            yield from self._missing_code(job, f"{name}/code", seen)

    def _missing_code(self, job: JobRecord, name: str, seen: set[str]) -> Iterator[TreeEntry]:
        """When a sweep's point ends, its unchanged code is removed; perhaps as it was copied."""
        now = self._host.store.get(job.id, peek=True)
        if now and now.status.final and not now.deleting:
            code = self._scratch / "code"
            try:
                unpack(self._host.snapshot(job), code)
            except (OSError, OarlockError):
                if not self._deleted(job.id):
                    raise
            yield from (entry for entry in walk(code, name, _refuse) if entry.name not in seen)
            shutil.rmtree(code, ignore_errors=True)

    def _note_outside(self, job: JobRecord) -> None:
        place = self._host.output_location(job)
        if job.attempt and job.binding.account:
            self._outside.append(str(self._host.work_folder(job)))
        elif job.attempt and place and not place.startswith(f"{self._root}/"):
            self._outside.append(place)

    def _deleted(self, job_id: str) -> bool:
        """A job is marked before any of its files is removed."""
        job = self._host.store.get(job_id, peek=True)
        return job is None or job.deleting is not None

    def _list(self, name: str) -> list[str]:
        try:
            return sorted(os.listdir(self._root / name))
        except FileNotFoundError:
            return []


def _needed_outputs(store: Store) -> set[str]:
    """The jobs and sweeps in whose folders unfinished jobs have checkpoints or inputs."""
    needed, dependencies = set[str](), store.live_dependencies()
    for dependency in {row[2] for row in dependencies}:
        needed |= {dependency, *store.sweeps.points(dependency)}
    needed |= set(job_ids(store, live=True))
    jobs = [store.get(job_id, peek=True) for job_id in needed]
    return needed | {job.output_of for job in jobs if job and job.output_of}


def _refuse(name: str, error: OSError) -> None:
    raise OarlockError(f"cannot read {name} in the home: {error.strerror}")
