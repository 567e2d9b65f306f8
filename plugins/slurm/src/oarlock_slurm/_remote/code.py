"""Snapshots on the cluster: each is kept under its digest, and unpacked once for a job."""

import base64
import contextlib
import hashlib
import os
import shutil
import subprocess
import time

from . import records
from .slurm import RefusedError

_KEPT_SECONDS = 14 * 86400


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
        remove_unused(os.path.dirname(path))


def remove_unused(folder: str) -> None:
    for name in records.names(folder):
        with contextlib.suppress(OSError):
            if os.stat(f"{folder}/{name}").st_mtime < time.time() - _KEPT_SECONDS:
                os.unlink(f"{folder}/{name}")


def unpack(root: str, digest: str, job: str) -> bool:
    """Into the job's `code`, unless an earlier allocation has it. False if it must be uploaded."""
    if "code" in records.names(job):
        return True
    try:
        os.utime(archive(root, digest))
    except FileNotFoundError:
        return False
    partial = f"{job}/code.{os.urandom(4).hex()}"
    os.mkdir(partial)
    try:
        # With the files' own times, a site's purge of old files could take them at once.
        words = ["tar", "-xmzf", archive(root, digest), "-C", partial]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if done.returncode:
            raise RefusedError(f"cannot unpack its code: {os.fsdecode(done.stderr)[-300:].strip()}")
        records.write(f"{job}/.unpacked", _fingerprint(partial))
        os.rename(partial, f"{job}/code")
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return True


def remove_if_unchanged(job: str) -> None:
    """What a job wrote beside its code may be the only copy, so then all of it stays."""
    if records.read(f"{job}/.unpacked") == _fingerprint(f"{job}/code"):
        # Renamed first, so that a later allocation never finds half of it.
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{job}/code", f"{job}/.removed")
        shutil.rmtree(f"{job}/.removed", ignore_errors=True)
        os.unlink(f"{job}/.unpacked")


def _fingerprint(folder: str) -> str:
    digest = hashlib.sha256()
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(files):
            status = os.lstat(f"{parent}/{name}")
            path = os.path.relpath(f"{parent}/{name}", folder)
            digest.update(records.encode([path, status.st_size, status.st_mtime_ns]))
    return digest.hexdigest()
