"""Removes finished jobs, on request or when their time to live is over."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from oarlock._files.as_account import HostFile, run_as
from oarlock._files.locks import folder_lock
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._host.store.store import StaleError
from oarlock._model.errors import OarlockError, UnavailableError

_MAX_LOCKS = 16
_T = TypeVar("_T")


def outputs(host: Host, job: JobRecord) -> list[Path]:
    """The job's folders on this machine that hold something it wrote."""
    archive = HostFile(path) if (path := host.snapshot(job)).exists() else None
    folders = host.output_folder(job), host.work_folder(job) / "code"
    return _as_its_account(job, _written, *folders, archive) or []


def _written(output: Path, code: Path, archive: HostFile | None) -> list[Path]:
    found = [output] if os.path.isdir(output) and _may_hold_files(output) else []
    if os.path.isdir(code):
        from oarlock._files.snapshot import changed_since

        if not archive or changed_since(archive, code):
            found.append(code)
    return found


def _may_hold_files(folder: Path) -> bool:
    try:
        return any(folder.iterdir())
    except PermissionError:
        return True


def remove_unchanged_code(host: Host, job: JobRecord) -> None:
    """Or a finished sweep would keep a copy of its code for each point."""
    code = host.work_folder(job) / "code"
    if job.binding.account or code.is_dir():
        from oarlock._files.snapshot import remove_unchanged

        with contextlib.suppress(OSError, OarlockError):
            _as_its_account(job, remove_unchanged, HostFile(host.snapshot(job)), code)


def remove_job(host: Host, job: JobRecord, *, keep_output: bool) -> None:
    """Files first and the record last, so that an interrupted removal is finished later."""
    folder, output = host.home.job_folder(job.id), host.output_folder(job)
    folder.parent.mkdir(exist_ok=True)
    with folder_lock(folder.parent):  # a client and the controller may both be at it
        if (current := host.store.get(job.id, peek=True)) is None:
            return
        spared = outputs(host, job) if keep_output else []
        spared += [output] if host.store.sharing_output(current) else []
        needed = host.store.readers_of(job.id)
        if needed and job.binding.account:
            from oarlock._host.inputs import note_output

            spared += [output, note_output(host, job), folder / "output-copy"]
        elif needed:
            spared += [path for path in (output, folder / "output-copy") if any(path.glob("*"))]
        _as_its_account(job, _clear, host.work_folder(job), spared, job.output_of and output)
        if job.binding.account:
            _clear(folder, spared, None)
        last = job.point and not host.store.sweeps.has_others(job.point.sweep, job.id)
        if job.point and last:
            _remove(host.home.sweep_folder(job.point.sweep))
            if job.binding.account:  # the input that its points shared
                _as_its_account(job, _remove, host.work_folder(job).with_name(job.point.sweep))
        with host.store.transaction():
            host.store.sweeps.note_removal(host.store.get(job.id, peek=True) or current)
            host.store.remove(job.id)


def _as_its_account(job: JobRecord, function: Callable[..., _T], *arguments: object) -> _T | None:
    """The folders of an account that has been removed are left alone."""
    if account := job.binding.account:
        from oarlock._files import accounts

        if not accounts.exists(account):
            return None
    return run_as(account, function, *arguments)


def _clear(folder: Path, spared: Sequence[Path], borrowed: Path | None) -> None:
    """`borrowed` is the output folder of an earlier job, which this one resumed in."""
    own = [path for path in spared if path.parent == folder]
    if own and folder.is_symlink():
        return
    if own and folder.exists() and not folder.stat().st_mode & 0o200:  # as after `chmod -R a-w`
        folder.chmod(0o700)
    # The archive goes last: without it, the unpacked code could not be told from output.
    for path in sorted(folder.glob("*"), key=os.path.isfile) if own else [folder]:
        if path not in spared:
            _remove(path)
    if borrowed and borrowed not in spared and not borrowed.parent.is_symlink():
        _remove(borrowed)
        with contextlib.suppress(OSError):
            borrowed.parent.rmdir()


@contextlib.contextmanager
def kept(host: Host, job_ids: Iterable[str]) -> Iterator[None]:
    """Stops the jobs from expiring meanwhile."""
    folders = [host.home.job_folder(job_id) for job_id in job_ids if _may_expire(host, job_id)]
    # Each is an open file, and a point that waits has no folder. Then one stands for all jobs.
    if len(folders) > _MAX_LOCKS or not all(map(Path.exists, folders)):
        folders = [host.home.expiry_lock]
        with contextlib.suppress(OSError):  # a full disk
            folders[0].mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        for folder in folders:
            with contextlib.suppress(OSError):  # already gone
                stack.enter_context(folder_lock(folder, fcntl.LOCK_SH))
        yield


def _may_expire(host: Host, job_id: str) -> bool:
    job = host.store.get(job_id, peek=True)
    return bool(job and (job.spec.ttl is not None or host.config.ttl is not None))


def remove_expired(host: Host) -> None:
    """Outputs are kept. A job that someone is following waits until they have its verdict."""
    with contextlib.suppress(UnavailableError):  # readers call this, and go on under a full disk
        host.clock_steps.follow()
        _remove_expired(host)


def _remove_expired(host: Host) -> None:
    for job in host.store.expired(host.clock()):
        folder = host.home.job_folder(job.id)
        with contextlib.suppress(BlockingIOError, StaleError), contextlib.ExitStack() as stack:
            for held in (host.home.expiry_lock, folder):
                with contextlib.suppress(FileNotFoundError):
                    stack.enter_context(folder_lock(held, fcntl.LOCK_EX | fcntl.LOCK_NB))
            job = host.store.save(replace(job, deleting="keep-output", expires_at=None))
            with contextlib.suppress(OarlockError, OSError):  # the controller tries, and says why
                remove_job(host, job, keep_output=True)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path, ignore_errors=True)
    except RecursionError:
        raise OarlockError(f"cannot remove {path}: its folders are nested too deeply") from None
    if path.exists():  # a job may leave folders without write permission
        with contextlib.suppress(OSError):
            for folder in (path, *path.rglob("*")):
                if not folder.is_symlink() and folder.is_dir():
                    folder.chmod(0o700)
        try:
            shutil.rmtree(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise OarlockError(f"cannot remove {error.filename}: {error.strerror}") from None
