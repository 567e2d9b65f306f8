"""Keeps a home on a network file system to one machine at a time.

Its locks and FIFOs mean nothing to another machine, which would start a second controller.
"""

import contextlib
import fcntl
import os
import threading
import time
from pathlib import Path

from oarlock._model.errors import OarlockError, UnavailableError

_MOUNTS = "/proc/self/mountinfo"
_NETWORK = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "glusterfs",
    "panfs",
    "wekafs",
    "cifs",
    "afs",
    "dvs",
    "smb",
)
_RENEW_SECONDS = 10.0
_EXPIRE_SECONDS = 60.0


def on_network(folder: Path) -> bool:
    device = folder.stat().st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}".encode()
    with contextlib.suppress(FileNotFoundError), open(_MOUNTS, "rb") as mounts:
        for fields in map(bytes.split, mounts):
            if fields[2] == wanted:
                kind = fields[fields.index(b"-") + 1].decode()
                return kind.removeprefix("fuse.").startswith(_NETWORK)
    return False


class Lease:
    """The file `machine` names the holder, whose processes touch it for as long as they run."""

    def __init__(self, home: Path) -> None:
        self._path = home / "machine"
        self._closed = threading.Event()
        self._renewed_at = 0.0
        self.renew()
        threading.Thread(target=self._keep, daemon=True).start()

    def check(self) -> None:
        """Before each use: this process may have been suspended for longer than the lease."""
        if time.time() - self._renewed_at > 2 * _RENEW_SECONDS:
            self.renew()

    def renew(self) -> None:
        own = os.uname().nodename
        # Opened, since NFS answers a bare stat from its cache.
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                message = f"{self._path.parent} is on a file system without locks ({error})"
                raise OarlockError(f"{message}; set OARLOCK_HOME to a folder on another") from None
            holder = os.fsdecode(file.read()).strip()
            age = time.time() - os.fstat(file.fileno()).st_mtime
            if holder not in ("", own) and age < _EXPIRE_SECONDS:
                raise UnavailableError(
                    f"{self._path.parent} is on a network file system, and in use on {holder}; "
                    f"run this on {holder}. It is free a minute after its last job and command end"
                )
            file.truncate(os.pwrite(file.fileno(), os.fsencode(own), 0))
        self._renewed_at = time.time()

    def _keep(self) -> None:
        while not self._closed.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError, OarlockError):  # `check` will raise it
                self.renew()

    def close(self) -> None:
        self._closed.set()
