"""Lists one folder of a job's output. Every command imports this."""

import posixpath
import stat
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from oarlock import InputError, NotFoundError, Options, Text, UnavailableError, Verb, VerbContext

if TYPE_CHECKING:
    from oarlock import FileEntry

MAX_ENTRIES = 1000
_MAX_SECONDS = 5.0


class _Arguments(Options):
    job: Text
    path: Text = "."


class Files(Verb):
    """A folder's `entries`, folders first. If it is `cut`, the folder has or may have more."""

    name, access = "files", "owner"
    arguments_model = _Arguments

    def run(self, context: VerbContext, arguments: _Arguments) -> object:
        path = posixpath.normpath(arguments.path)
        if path.partition("/")[0] in ("", "..") or "\0" in path:
            raise InputError("leads out of the output folder", field="path")
        runtime, job = context.attempt(arguments.job)
        try:
            if not (job.attempt or job.output_of):
                raise NotFoundError(f"{job.id} has no files: it never started")
            entries, cut = runtime.list_files(job, path, MAX_ENTRIES + 1), False
            if entries is None:
                entries, cut = names_in(context.client.read_files(job.id, path), path)
        except NotFoundError:
            if path != ".":
                raise
            entries, cut = [], False
        ordered = sorted(map(_as_text, entries), key=lambda one: (one.kind != "folder", one.name))
        return {"entries": ordered[:MAX_ENTRIES], "cut": cut or len(ordered) > MAX_ENTRIES}


def _as_text(entry: "FileEntry") -> "FileEntry":
    """A name that is not UTF-8 can be shown, but not asked for again."""
    name = entry.name.encode(errors="replace").decode()
    return entry if name == entry.name else replace(entry, name=name, kind="other")


class _TooSlowError(Exception):
    pass


def names_in(chunks: Iterator[bytes], path: str) -> "tuple[list[FileEntry], bool]":
    """For a runtime that cannot list: what its tar shows in a few seconds, and if that is cut."""
    import tarfile

    from oarlock import FileEntry

    deadline = time.monotonic() + _MAX_SECONDS

    class Source:
        def read(self, _size: int) -> bytes:
            if time.monotonic() > deadline:
                raise _TooSlowError
            if not (chunk := next(filter(None, chunks), b"")):
                raise tarfile.ReadError  # tarfile would take it for the end
            return chunk  # tarfile keeps what it did not ask for

    modes = {tarfile.REGTYPE: stat.S_IFREG, tarfile.DIRTYPE: stat.S_IFDIR}
    entries: list[FileEntry] = []
    try:
        with tarfile.open(fileobj=Source(), mode="r|") as tar:  # type: ignore[call-overload]
            if not (top := tar.next()) or not top.isdir():
                raise NotFoundError(f"there is no folder {path!r}")
            while len(entries) <= MAX_ENTRIES and (member := tar.next()):
                if (name := member.name.partition("/")[2]) and "/" not in name:
                    mode = modes.get(member.type, stat.S_IFLNK)
                    entries.append(FileEntry.from_mode(name, mode, member.size, member.mtime))
    except _TooSlowError:
        return entries, True
    except tarfile.TarError:
        raise UnavailableError("the list was cut short on its way; try again") from None
    return entries, False
