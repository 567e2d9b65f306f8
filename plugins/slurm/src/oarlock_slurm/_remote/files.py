"""Sends a job's files to the host and takes its input, each as a tar with one top name."""

import base64
import contextlib
import itertools
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import tempfile
from typing import TYPE_CHECKING, Any

from . import records
from .inputs import put_in_place
from .outputs import working_dir
from .slurm import NoAnswerError, RefusedError

if TYPE_CHECKING:
    from collections.abc import Iterator

_PIECE = 1 << 20
_SMALL_BYTES = 1 << 17


def _find(output: str, path: str, allocation: "str | None") -> "dict[str, str]":
    """The `real` path, or else a `fault`.

    With an `allocation`, the path is one of its `outputs`, which may not have been kept yet.
    """
    root = "/" if path.startswith("/") else output
    plan = allocation and records.claimant(allocation) and records.read(f"{allocation}/plan.json")
    if plan and "end.json" not in records.names(plan["folder"]):
        root = working_dir(plan) if os.path.exists(f"{working_dir(plan)}/{path}") else root
    real = os.path.realpath(os.path.join(root, path))
    if os.path.commonpath([real, os.path.realpath(root)]) != os.path.realpath(root):
        return {"fault": "outside"}
    with contextlib.suppress(OSError):  # so that NFS looks again
        os.close(os.open(os.path.dirname(real), os.O_RDONLY | os.O_DIRECTORY))
    try:
        mode = os.stat(real).st_mode
    except (FileNotFoundError, NotADirectoryError):
        mode = 0
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        return {"fault": "missing"}
    return {"real": real}


def look_up(output: str, path: str, allocation: "str | None") -> "dict[str, str]":
    """As `_find`, but the `data` of what is small."""
    found = _find(output, path, allocation)
    if "fault" in found:
        return found
    data = bytearray()
    for piece in _packed(found["real"]):
        data += piece
        if len(data) > _SMALL_BYTES:
            return found
    return {"data": base64.b64encode(data).decode()}


def list_folder(output: str, path: str, allocation: "str | None", limit: int) -> "dict[str, Any]":
    """A `fault`, or `entries`: each one's name, mode, size and time."""
    found = _find(output, path, allocation)
    if "fault" in found:
        return found
    if not os.path.isdir(found["real"]):
        return {"fault": "missing"}
    entries = []
    with os.scandir(found["real"]) as listed:
        for one in itertools.islice(listed, limit):
            with contextlib.suppress(FileNotFoundError):
                seen = one.stat(follow_symlinks=False)
                # As bytes, because the login node's locale may not be UTF-8.
                name = base64.b64encode(os.fsencode(one.name)).decode()
                entries.append([name, seen.st_mode, seen.st_size, seen.st_mtime])
    return {"entries": entries}


def send(real: str) -> None:
    pending = bytearray()
    for piece in _packed(real):
        pending += piece
        if len(pending) >= _PIECE // 2:
            _send_piece(pending)
    _send_piece(pending)


def _send_piece(data: bytearray) -> None:
    sys.stdout.buffer.write(records.message({"size": len(data)}))
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
    data.clear()


def _packed(real: str) -> "Iterator[bytes]":
    yield from _entry(real, "top")
    yield bytes(2 * tarfile.BLOCKSIZE)


def _entry(path: str, name: str) -> "Iterator[bytes]":
    member = tarfile.TarInfo(name)
    with contextlib.ExitStack() as stack:
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                member.type, entries = tarfile.DIRTYPE, stack.enter_context(os.scandir(path))
            elif stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                file = stack.enter_context(open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb"))
                status = os.fstat(file.fileno())
                member.size = status.st_size
            else:
                return
        except FileNotFoundError:  # a running job has removed it
            return
        member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
        yield member.tobuf(tarfile.GNU_FORMAT)  # which keeps a name's bytes
        for entry in entries if member.isdir() else ():
            yield from _entry(entry.path, f"{name}/{entry.name}")
        left = member.size
        while left:
            data = file.read(min(left, _PIECE))
            if not data:
                raise NoAnswerError(f"{path} shrank while it was being read; try again")
            left -= len(data)
            yield data
        yield bytes(-member.size % tarfile.BLOCKSIZE)


def receive(path: str) -> None:
    """The folder appears only once an empty piece has said that all of it has come."""
    partial = f"{path}.{os.urandom(4).hex()}"
    os.makedirs(partial)
    try:
        with tempfile.TemporaryFile() as errors:
            words = ["tar", "-xmif", "-", "-C", partial]
            tar = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=errors, stderr=errors)
            with contextlib.suppress(BrokenPipeError), tar:
                assert tar.stdin
                for piece in iter(_receive_piece, b""):
                    tar.stdin.write(piece)
            if tar.wait():
                errors.seek(0)
                said = os.fsdecode(errors.readline(300)).strip()
                raise RefusedError(f"cannot unpack its input in {path}: {said}")
        put_in_place(f"{partial}/top", path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _receive_piece() -> bytes:
    line = sys.stdin.buffer.readline()
    size = int(line) if line.endswith(b"\n") else -1
    data = sys.stdin.buffer.read(max(size, 0))
    if len(data) != size:
        raise NoAnswerError("its input was cut short on its way")
    return data
