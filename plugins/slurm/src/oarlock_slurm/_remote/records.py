"""JSON in files and on pipes."""

import contextlib
import json
import os
import time
from typing import Any

# Shell start-up files and Slurm's prologs print to the same pipes.
MARK = b"oarlock-message:"
CANCELLED = "cancelled"


def encode(value: object) -> bytes:
    """Text keeps its bytes, since Python 3.6 with no locale takes paths to be ASCII."""
    return os.fsencode(json.dumps(value, ensure_ascii=False))


def decode(data: bytes) -> Any:
    return json.loads(os.fsdecode(data))


def message(value: object) -> bytes:
    return MARK + encode(value) + b"\n"


def read_messages(fd: int, pending: bytearray) -> "list[Any] | None":
    """Those that one read completes, or None at the end. `pending` keeps an unfinished line."""
    data = os.read(fd, 1 << 20)
    pending += data
    if b"\n" not in data:
        return [] if data else None
    *lines, pending[:] = bytes(pending).split(b"\n")
    return [decode(line.partition(MARK)[2]) for line in lines if MARK in line]


def read(path: str) -> Any:
    """None if there is none yet."""
    with contextlib.suppress(FileNotFoundError, ValueError), open(path, "rb") as file:
        return decode(file.read())
    return None


def write_bytes(path: str, data: bytes) -> None:
    partial = f"{path}.{os.urandom(4).hex()}"
    with open(partial, "wb") as file:
        file.write(data)
    os.rename(partial, path)


def write(path: str, value: object) -> None:
    write_bytes(path, encode(value))


def names(folder: str) -> "list[str]":
    """Listing a folder also makes NFS look again for files that it has seen missing."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def remove_unused(folder: str, seconds: float = 14 * 86400) -> None:
    for name in names(folder):
        with contextlib.suppress(OSError):
            if os.stat(f"{folder}/{name}").st_mtime < time.time() - seconds:
                os.unlink(f"{folder}/{name}")


def claim(folder: str, owner: str) -> bool:
    """True for only one caller, ever. A link is made whole or not at all, even on NFS."""
    with contextlib.suppress(FileExistsError):
        os.symlink(owner, f"{folder}/claim")
        return True
    return False


def claimant(folder: str) -> "str | None":
    try:
        return os.readlink(f"{folder}/claim")
    except FileNotFoundError:
        return None
