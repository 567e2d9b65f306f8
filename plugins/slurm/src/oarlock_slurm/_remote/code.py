"""Snapshots on the cluster: each is kept under its digest, and unpacked once for a job."""

import base64
import contextlib
import hashlib
import os
import shutil
import subprocess
from typing import Any

from . import outputs, records
from .slurm import RefusedError

# Beside a job's `code`: the sizes and times of its files as they were unpacked; and a sign that
# some of those have been removed since.
_MANIFEST, _THINNED = ".unpacked", ".thinned"


def archive(root: str, digest: str) -> str:
    return f"{root}/snapshots/{digest}.tar.gz"


def upload(root: str, digest: str, token: str, data: str, last: bool) -> None:
    """Append a piece. `token` keeps two uploads of the same snapshot apart."""
    path = archive(root, digest)
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with open(f"{path}.{token}", "ab") as file:
        file.write(base64.b64decode(data))
    if last:
        found = hashlib.sha256()
        with open(f"{path}.{token}", "rb") as whole:
            for block in iter(lambda: whole.read(1 << 20), b""):
                found.update(block)
        if found.hexdigest() != digest:
            os.unlink(f"{path}.{token}")
            raise OSError("the snapshot was damaged on its way")
        os.rename(f"{path}.{token}", path)
        records.remove_unused(os.path.dirname(path))


def provide(root: str, digest: str, plan: "dict[str, Any]") -> bool:
    """False if it must be uploaded. For a job that may wait long, the agent does the unpacking."""
    if _is_whole(os.path.dirname(plan["folder"])):
        return True
    path, own = archive(root, digest), f"{plan['folder']}/code.tar.gz"
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    if not plan["unpack_later"]:
        unpack(path, plan)
    elif not os.path.lexists(own):
        try:
            os.link(path, own)  # which outlasts the removal of unused snapshots
        except OSError:
            os.symlink(path, own)
    return True


def _is_whole(job: str) -> bool:
    present = records.names(job)
    return "code" in present and _THINNED not in present


def unpack(path: str, plan: "dict[str, Any]") -> None:
    """Into the job's `code`, unless an earlier allocation has it."""
    job = os.path.dirname(plan["folder"])
    if _is_whole(job):
        return
    partial = f"{job}/code.{os.urandom(4).hex()}"
    os.mkdir(partial)
    try:
        # With the files' own times, a site's purge of old files could take them at once.
        words = ["tar", "-xmzf", path, "-C", partial]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if done.returncode:
            raise RefusedError(f"cannot unpack its code: {os.fsdecode(done.stderr)[-300:].strip()}")
        if os.path.isdir(f"{job}/code"):
            records.write(f"{job}/{_MANIFEST}", _stamps(partial))
            _fill_in(partial, f"{job}/code")
        else:
            # Dated back, so that a change shows even where times have only whole seconds.
            for name, (_, time) in _stamps(partial).items():
                os.utime(f"{partial}/{name}", ns=(time, time - 2 * 10**9), follow_symlinks=False)
            records.write(f"{job}/{_MANIFEST}", _stamps(partial))
            outputs.restore(plan, partial)
            os.rename(partial, f"{job}/code")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{job}/{_THINNED}")
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _fill_in(source: str, target: str) -> None:
    for entry in list(os.scandir(source)):
        there = f"{target}/{entry.name}"
        if not os.path.lexists(there):
            os.rename(entry.path, there)
        elif entry.is_dir(follow_symlinks=False) and os.path.isdir(there):
            _fill_in(entry.path, there)


def written(job: str, kept: "list[str]") -> "list[str]":
    """The files that the job wrote beside its code, other than those of its outputs."""
    manifest = _manifest(job)
    found = _stamps(f"{job}/code").items() if manifest is not None else ()
    changed = (name for name, stamp in found if stamp != (manifest or {}).get(name))
    prefixes = tuple(f"{name}/" for name in kept)
    return sorted(name for name in changed if not f"{name}/".startswith(prefixes))


def thin_out(job: str) -> None:
    """Remove the files that are as they were unpacked. What the job wrote may be the only copy."""
    manifest, code = _manifest(job), f"{job}/code"
    if manifest is None:
        return
    with contextlib.suppress(OSError):
        open(f"{job}/{_THINNED}", "wb").close()
        for name, stamp in _stamps(code).items():
            if stamp == manifest.get(name):
                with contextlib.suppress(OSError):
                    os.unlink(f"{code}/{name}")
        for parent, _, names in os.walk(code, topdown=False):
            with contextlib.suppress(OSError):
                for name in names:
                    if _is_compiled(f"{parent}/{name}"):
                        os.unlink(f"{parent}/{name}")
                os.rmdir(parent)


def forget(job: str) -> None:
    """Once no allocation will need the code again, or none of it is left."""
    for name in (_MANIFEST, _THINNED):
        with contextlib.suppress(OSError):
            os.unlink(f"{job}/{name}")


def _manifest(job: str) -> "dict[str, list[int]] | None":
    found = records.read(f"{job}/{_MANIFEST}")
    return found if isinstance(found, dict) else None


def _is_compiled(path: str) -> bool:
    return os.path.basename(os.path.dirname(path)) == "__pycache__"


def _stamps(folder: str) -> "dict[str, list[int]]":
    stamps = {}
    for parent, folders, files in os.walk(folder):
        links = (name for name in folders if os.path.islink(f"{parent}/{name}"))
        for path in (f"{parent}/{name}" for name in (*files, *links)):
            if not _is_compiled(path):
                stamps[path[len(folder) + 1 :]] = _stamp(path)
    return stamps


def _stamp(path: str) -> "list[int]":
    try:
        status = os.lstat(path)
    except OSError:  # so it counts as written, and stays
        return [-1, 0]
    return [status.st_size, status.st_mtime_ns]
