"""Starts, wakes and guards the driver. Light, so a surplus driver exits before any import."""

import atexit
import fcntl
import os
import signal
import sys
import time
from typing import TYPE_CHECKING, NoReturn

from oarlock._builtin.local.supervisor.files import send
from oarlock._host.home import Home

if TYPE_CHECKING:
    from oarlock._plugins.registry import Registry

_LOG_LIMIT = 1 << 20
_HANDOVER_SECONDS = 2.0
_SEIZE_SECONDS = 10.0
_HELD_LOCK = "OARLOCK_DRIVER_LOCK"


def wake(home: Home) -> bool:
    """Have the driver look at the store. False if none is listening."""
    return send(str(home.driver_fifo), b"\n")


def listening(home: Home) -> bool:
    return send(str(home.driver_fifo), b"")


def seize(home: Home) -> int | None:
    """Have a transient driver exit, as it does for a server, and take its lock."""
    paths = (home.server_lock, home.driver_lock)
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


def spawn(home: Home, lock: int | None = None) -> None:
    """Start a detached driver from any program. It takes over the `lock` that `seize` gave."""
    import subprocess

    # The shell exits at once, so the driver is nobody's child and leaves no zombie.
    subprocess.run(
        ["/bin/sh", "-c", '"$@" >>"$0" 2>&1 &', home.driver_log, *home.driver_command()],
        pass_fds=() if lock is None else (lock,),
        env=None if lock is None else {**os.environ, _HELD_LOCK: str(lock)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=False,
    )
    if lock is not None:
        os.close(lock)


def fork(home: Home, registry: "Registry | None") -> None:
    """Start a driver that skips the imports. Only with one thread and no SQLite connection."""
    sys.stdout.flush()
    sys.stderr.flush()
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            import gc

            atexit._clear()  # they are the parent's
            gc.freeze()  # the collector would otherwise copy, and close, what is the parent's
            os.closerange(3, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
            become_driver(home, registry)
    finally:
        os._exit(0)


def become_driver(home: Home, registry: "Registry | None" = None) -> NoReturn:
    """Drive the home until no job is live, unless another process already does."""
    try:
        if home.database.exists():
            _detach(home)
            _drive(home, registry)
    except BaseException:
        import traceback

        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stderr.flush()
        os._exit(0)


def _detach(home: Home) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDONLY)
    log = os.open(home.driver_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for source, target in ((null, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    trim_log()


def trim_log() -> None:
    if os.fstat(2).st_size > _LOG_LIMIT:
        os.ftruncate(2, 0)


def _drive(home: Home, registry: "Registry | None") -> None:
    held = os.environ.pop(_HELD_LOCK, "")
    lock = int(held) if held else os.open(home.driver_lock, os.O_RDWR | os.O_CREAT, 0o600)
    os.set_inheritable(lock, False)
    if home.served() or not try_lock(lock):
        return
    from oarlock._driver import ceilings

    ceilings.record(home)
    ceilings.allow_more_files()
    from oarlock._driver.driver import Driver
    from oarlock._host.store import Store

    store = Store(home.database, durable=False)
    driver = Driver(home, store, registry)
    while True:
        sign(lock)
        if driver.run():
            # The lock goes only with this process, whose workers may still be acting.
            driver.drain(_HANDOVER_SECONDS)
            if home.served():
                break
            driver.close()  # the server gave up meanwhile
            driver = Driver(home, store)
            continue
        # A submission that found the lock held is in the store by now.
        fcntl.flock(lock, fcntl.LOCK_UN)
        if not (home.database.exists() and store.any_active() and try_lock(lock)):
            break
    driver.close()
    store.close()


def sign(lock: int) -> None:
    """For people; liveness is the lock."""
    os.ftruncate(lock, 0)
    os.pwrite(lock, f"{os.getpid()}\n".encode(), 0)


def try_lock(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
