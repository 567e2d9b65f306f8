"""How other processes find, wake and replace the controller."""

import fcntl
import os
import time

from oarlock._host.home import Home
from oarlock._supervisor.standalone.files import send

_SEIZE_SECONDS = 10.0


def wake(home: Home) -> bool:
    """Have the controller look at the store. False if none is listening."""
    return send(str(home.controller_fifo), b"\n")


def listening(home: Home) -> bool:
    return send(str(home.controller_fifo), b"")


def seize(home: Home) -> int | None:
    """Have a detached controller exit, as it does for a server, and take its lock."""
    paths = (home.server_lock, home.controller_lock)
    claim, lock = (os.open(path, os.O_RDWR | os.O_CREAT, 0o600) for path in paths)
    try:
        deadline = time.monotonic() + (_SEIZE_SECONDS if try_lock(claim) else 0)
        while time.monotonic() < deadline:
            if try_lock(lock):
                return lock
            wake(home)
            time.sleep(0.01)
        os.close(lock)
        return None
    finally:
        os.close(claim)


def write_pid(lock: int) -> None:
    """For people; liveness is the lock."""
    os.ftruncate(lock, 0)
    os.pwrite(lock, f"{os.getpid()}\n".encode(), 0)


def try_lock(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
