"""Starts the controller as a detached process. A surplus one exits before heavy imports."""

import atexit
import fcntl
import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from oarlock._controller.locks import try_lock, write_pid
from oarlock._host.home import Home

if TYPE_CHECKING:
    from oarlock._plugins.registry import Registry

_HANDOVER_SECONDS = 2.0
_HELD_LOCK = "OARLOCK_CONTROLLER_LOCK"


def spawn(home: Home, lock: int | None = None) -> None:
    """Start a detached controller from any program. It takes over the `lock` that `seize` gave."""
    import subprocess

    # The shell exits at once, so the controller is nobody's child and leaves no zombie.
    subprocess.run(
        ["/bin/sh", "-c", '"$@" >>"$0" 2>&1 &', home.controller_log, *home.controller_command()],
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
    """Start a controller that skips the imports. Only with one thread and no SQLite connection."""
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
            gc.set_threshold(700)  # Python's own, which the command line raised
            gc.freeze()  # the collector would otherwise copy, and close, what is the parent's
            os.closerange(3, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
            become_controller(home, registry)
    finally:
        os._exit(0)


def become_controller(home: Home, registry: "Registry | None" = None) -> NoReturn:
    """Run the home's jobs until no job is live, unless another process already does."""
    try:
        if home.database.exists():
            _detach(home)
            _control(home, registry)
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
    log = os.open(home.controller_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for source, target in ((null, 0), (log, 1), (log, 2)):
        os.dup2(source, target)


def _control(home: Home, registry: "Registry | None") -> None:
    held = os.environ.pop(_HELD_LOCK, "")
    lock = int(held) if held else os.open(home.controller_lock, os.O_RDWR | os.O_CREAT, 0o600)
    os.set_inheritable(lock, False)
    if home.served() or not try_lock(lock):
        return
    from oarlock._controller import limits, log_file

    log_file.open_log(home)
    limits.record(home)
    limits.allow_more_files()
    from oarlock._controller.controller import Controller
    from oarlock._host.store.store import Store

    store = Store(home.database, durable=False)
    controller = Controller(home, store, registry)
    while True:
        write_pid(lock)
        if controller.run():
            # The lock goes only with this process, whose workers may still be acting.
            controller.drain(_HANDOVER_SECONDS)
            if home.served():
                break
            controller.close()  # the server gave up meanwhile
            controller = Controller(home, store)
            continue
        # A submission that found the lock held is in the store by now.
        fcntl.flock(lock, fcntl.LOCK_UN)
        if not (home.database.exists() and store.any_active() and try_lock(lock)):
            break
    controller.close()
    store.close()
