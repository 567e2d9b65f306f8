"""Writes a home's entries as a tar file, which appears whole or not at all."""

import contextlib
import errno
import gzip
import os
import signal
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from oarlock import Administration, InputError, OarlockError
from oarlock_admin._archive import Archive

_OTHER_FORMATS = (".zip", ".bz2", ".xz", ".zst", ".7z")


def write_backup(
    home: Administration, file: str, *, outputs: bool, warn: Callable[[str], None]
) -> int:
    """Returns its size."""
    target = _checked(file, home.home)
    try:
        with (
            _exit_on_term(),
            tempfile.TemporaryDirectory(".partial", ".oarlock-backup-", target.parent) as folder,
        ):
            partial, scratch = Path(folder, "archive"), Path(folder, "scratch")
            scratch.mkdir()
            partial.touch(0o600)
            with (
                _writing(partial, compress=target.suffix.lower() in (".gz", ".tgz")) as tar,
                contextlib.closing(home.backup_entries(scratch, outputs=outputs)) as entries,
            ):
                archive = Archive(tar, warn)
                for entry in entries:
                    archive.add(entry.name, entry.path, entry.dir_fd, entry.status)
            _publish(partial, target)
        return target.stat().st_size
    except OSError as error:
        cause = error.strerror or error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"the disk is full ({cause}); free some space, or add --no-outputs"
        raise OarlockError(f"{file} was not written: {cause}") from None


def _checked(file: str, home: Path) -> Path:
    target = Path(os.path.expanduser(file))
    if file == "-" or file.endswith("/") or os.path.isdir(target):
        raise InputError("name the file to write, such as oarlock.tar", source=file)
    if os.path.lexists(target):
        raise InputError("exists already; remove it, or choose another name", source=file)
    if not os.path.isdir(target.parent):
        raise InputError(f"there is no folder {target.parent}", source=file)
    if target.parent.resolve().is_relative_to(home.resolve()):
        raise InputError(f"is inside the home, {home}; choose a place outside it", source=file)
    if target.suffix.lower() in _OTHER_FORMATS:
        raise InputError("a backup is a tar file; end its name in .tar or .tar.gz", source=file)
    return target


@contextlib.contextmanager
def _exit_on_term() -> Iterator[None]:
    """So that a backup which is stopped removes what it has written."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _writing(path: Path, *, compress: bool) -> Iterator[tarfile.TarFile]:
    with path.open("wb") as raw:
        # Checkpoints hardly compress, so a higher level would mostly cost time.
        zipped = gzip.GzipFile("", "wb", 1, raw) if compress else contextlib.nullcontext(raw)
        with zipped as stream, tarfile.TarFile(None, "w", stream, copybufsize=1 << 20) as tar:
            yield tar
        raw.flush()
        os.fsync(raw.fileno())


def _publish(partial: Path, target: Path) -> None:
    """A link, unlike a rename, never replaces a file that has appeared meanwhile."""
    try:
        os.link(partial, target)
    except OSError:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "another program has made it meanwhile") from None
        partial.rename(target)  # this file system has no hard links
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, folder := os.open(target.parent, os.O_RDONLY))
        os.fsync(folder)
