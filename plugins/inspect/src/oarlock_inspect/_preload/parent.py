"""The process that has the modules, and forks a reaper for each stub that connects.

It starts with a socket to the stub that started it as its input, that stub's outputs, and the
listening socket as descriptor 3.
"""

import _imp
import _socket
import ctypes
import faulthandler
import fcntl
import gc
import marshal
import os
import select
import sys
import time
from typing import Any

from oarlock_inspect._preload.ending import freeze, prepare_exit
from oarlock_inspect._preload.imports import Imports
from oarlock_inspect._preload.messages import (
    PARENT_VARIABLE,
    STACK_SIGNAL,
    as_socket,
    is_own_user,
    name_process,
    tell,
)
from oarlock_inspect._preload.rank import run_program, run_startup, take_over
from oarlock_inspect._preload.reaper import (
    EVERY_SIGNAL,
    SET_CHILD_SUBREAPER,
    children,
    fork_rank,
    kill_children,
    libc,
    wait_for,
    wake_on_children,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

_PYTHON_IGNORES = (signal.SIGPIPE, signal.SIGXFSZ)


class Handlers:
    """Takes away the signal handlers that the modules have set, for each rank to put back."""

    def __init__(self) -> None:
        self._on_child = signal.getsignal(signal.SIGCHLD)
        self._wakeup = signal.set_wakeup_fd(-1)
        self._actions = {number: ctypes.create_string_buffer(256) for number in EVERY_SIGNAL}
        signal.pthread_sigmask(signal.SIG_SETMASK, EVERY_SIGNAL - {signal.SIGTERM})
        for number, action in self._actions.items():
            libc.sigaction(number, bytes(256), action)  # all zeros is the default action

    def restore(self, request: "dict[str, Any]") -> None:
        signal.set_wakeup_fd(self._wakeup)
        signal.signal(signal.SIGCHLD, self._on_child or signal.SIG_DFL)
        for number, action in self._actions.items():
            libc.sigaction(number, action, None)
        for number in request["ignored"]:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, signal.SIG_IGN)


def _take_descriptors(reserved: "list[int]") -> "list[_socket.socket]":
    """The stub and the listener. The numbers that ranks inherit are kept from the modules."""
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(4, reserved[-1] + 1)) for fd in (0, 3)]
    os.close(3)
    _point_at_null([0, *reserved[3:]])
    os.dup2(2, 1)  # a shell may be capturing the stub's output
    return [*map(as_socket, moved)]


def _point_at_null(fds: "list[int]") -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd)
    if null not in fds:
        os.close(null)


def _import(settings: "dict[str, Any]", stub: _socket.socket) -> Imports:
    """If the stub goes meanwhile, so do we: an import that hangs must not be kept."""
    for number in EVERY_SIGNAL.difference(_PYTHON_IGNORES):
        if signal.getsignal(number) == signal.SIG_IGN:
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, default)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    faulthandler.register(STACK_SIGNAL, 2, False, True)
    _watch(stub)
    tell(stub, f"{os.getpid()}\n".encode())
    imports = Imports()
    sys.path[:0] = settings["path"]
    result = imports.load(settings["modules"], stub)
    if result == "+":
        imports.warn_of_threads()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream:
            stream.flush()
    libc.fflush(None)
    fcntl.fcntl(stub.fileno(), fcntl.F_SETFL, 0)
    faulthandler.unregister(STACK_SIGNAL)
    tell(stub, f"{result}\n".encode("utf-8", "backslashreplace"))
    if result != "+":
        os._exit(1)
    stub.close()
    _point_at_null([1, 2])
    return imports


def _watch(stub: _socket.socket) -> None:
    """Die of SIGIO once it has gone, even in native code."""
    fcntl.fcntl(stub.fileno(), fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(stub.fileno(), fcntl.F_SETFL, os.O_ASYNC)
    if select.select([stub], [], [], 0)[0]:
        os._exit(1)


def _serve(
    listener: _socket.socket, settings: "dict[str, Any]", imports: Imports, spare: int
) -> "tuple[dict[str, Any], list[int]]":
    """Returns only in a rank."""
    wakeups, modules_own = wake_on_children(), children()
    if settings["shared"]:  # no replica would end what a reaper leaves when it is killed
        libc.prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    reapers: set[int] = set()
    busy_at, import_seconds, fresh = time.monotonic(), time.process_time(), True
    while reapers or time.monotonic() < busy_at + settings["idle_seconds"]:
        if wait_for(listener, wakeups, settings["idle_seconds"]):
            stub = as_socket(listener._accept()[0])  # type: ignore[attr-defined]
            stub.setblocking(True)  # a module may have set a default timeout
            if not fresh and imports.is_stale():
                break  # the stub starts another
            if is_own_user(stub):
                pid = os.fork()
                if not pid:
                    listener.close()
                    signal.set_wakeup_fd(-1)
                    for fd in wakeups:
                        os.close(fd)
                    return fork_rank(stub, spare, import_seconds)
                reapers.add(pid)
                import_seconds, fresh = 0.0, False
            stub.close()
        busy_at = time.monotonic() if reapers else busy_at
        try:
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                reapers.discard(pid)
                if status:
                    kill_children(spare=reapers | modules_own)
        except ChildProcessError:
            pass
    os._exit(0)


def main() -> None:
    frame: Any = sys._getframe()
    while frame:  # so that `oarlock stack` knows these frames for ours
        _imp._fix_co_filename(frame.f_code, "<oarlock>")  # type: ignore[attr-defined]
        frame = frame.f_back
    name_process(b"oarlock-preload")
    settings = marshal.loads(bytes.fromhex(os.environ.pop(PARENT_VARIABLE)))
    os.environ.pop("OARLOCK_REPLICA_ID", None)
    with open("/proc/self/environ", "rb") as file:
        spare = len(file.read().split(b"\0")[-2]) + 1  # the variable that had this code
    cpus = os.sched_getaffinity(0)
    stub, listener = _take_descriptors(settings["fds"])
    # Collecting would only slow the imports, and leave holes that every rank then writes to.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    prepare_exit()
    imports = _import(settings, stub)
    freeze()
    if not gc.get_threshold()[0]:
        gc.set_threshold(*thresholds)
    handlers = Handlers()
    request, fds = _serve(listener, settings, imports, spare)

    handlers.restore(request)
    take_over(request, fds, cpus)
    imports.arguments[:] = sys.argv = [*sys.argv]
    imports.renew()
    run_startup(request["startup"])
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    run_program(request["kind"], request["target"])
