"""The launcher: reads each gang's plan from standard input, and forks its supervisors."""

import fcntl
import gc
import marshal
import os
import sys
import time

from .files import open_fifo, send, take_claim, was_read
from .processes import subreaper_switch
from .supervising import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any
else:
    import _signal as signal  # `signal` imports enum, which takes longer than all the rest


def main() -> None:
    import warnings  # noqa: F401  # or execvpe imports it again for every replica

    set_subreaper = subreaper_switch()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors are never waited for
    for size in iter(lambda: int.from_bytes(sys.stdin.buffer.read(8), "big"), 0):
        plan = marshal.loads(sys.stdin.buffer.read(size))
        if plan.get("shared_marker"):
            from . import sharing  # noqa: F401  # once, and not in every supervisor
        gc.freeze()  # or a collection in each supervisor would copy the whole gang's plan
        try:
            for replica in plan["replicas"]:
                held = lock_and_claim(replica["folder"], replica.get("control"))
                if held and not os.fork():
                    _become_supervisor(plan, replica, held, set_subreaper)
                for fd in held:
                    os.close(fd)
        except OSError as error:
            os.write(1, os.fsencode(str(error)))
            break
        os.write(1, b"ok")
    os._exit(0)


def lock_and_claim(folder: str, outer_control: "str | None") -> "list[int]":
    """The replica's lock and control FIFOs, unless it was ever started or cancelled."""
    os.makedirs(folder, exist_ok=True)
    lock = os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
    while not os.path.exists(f"{folder}/claim"):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.001)  # an observer's probe, or a rival launcher about to claim it
            continue
        except OSError:
            if outer_control:  # otherwise the claim is enough, as on Lustre without locks
                raise
        if outer_control and send(outer_control, b"R"):
            break  # it runs, and its folder was deleted
        controls = [open_fifo(path) for path in (f"{folder}/control", outer_control) if path]
        if take_claim(folder):
            return [lock, *controls]
        for control in controls:
            os.close(control)
    os.close(lock)
    return []


def _become_supervisor(
    plan: "dict[str, Any]",
    replica: "dict[str, Any]",
    held: "list[int]",
    set_subreaper: "Callable[[int], object]",
) -> None:
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)
        supervisor = Supervisor(plan, replica, held)
        set_subreaper(1)
        try:
            supervisor.run()
        finally:
            supervisor.close()
            heard = supervisor.notify() and was_read(plan["events"])
            if not heard and plan["driver_command"]:
                set_subreaper(0)
                os.execv(plan["driver_command"][0], plan["driver_command"])
    finally:
        os._exit(0)
