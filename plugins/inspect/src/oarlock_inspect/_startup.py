"""The code with which each Python of a replica gets ready to show its stack.

The first signal has a handler in Python, which prints every thread's stack. A main thread that
is in native code cannot run that, so it gets the second, on which faulthandler prints its stack at
once. That would crash a thread which is running Python, as its frames are then half made.

Both go to a file that has no path, which `_scripts.STACKS` finds by name among the process's
open files. Every job's Pythons compile this, so it is text that even Python 2 can read.
"""

import functools
from pathlib import Path

from oarlock import JobSpec

# Real-time signals that nothing else is known to use.
IN_PYTHON, IN_NATIVE_CODE = 55, 56
RETURNED = "@returned"
RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PADDLE_TRAINER_ID")

_STACKS = f"""
def _oarlock_file(name):
    import os
    name = "oarlock-" + name
    try:
        made = os.memfd_create(name)
    except (AttributeError, OSError):
        name = "/dev/shm/%s.%s" % (name, os.urandom(8).hex())
        made = os.open(name, os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(name)
    try:
        return os.open("/proc/self/fd/%d" % made, os.O_WRONLY | os.O_APPEND)
    finally:
        os.close(made)


def _oarlock_stacks():
    import _signal, atexit, faulthandler, os, time
    held, looks, pause, sleep, write = [], [0], _signal.pause, time.sleep, os.write

    def register():
        try:
            if held and os.path.samestat(held[1], os.fstat(held[0])):
                os.close(held[0])
        except OSError:
            pass
        try:
            rank = next(filter(None, map(os.environ.get, {RANKS})), "")
            ranks = [rank, os.environ.get("LOCAL_RANK", "")]
            ranks = [word if word.isdigit() else "" for word in ranks]
            fd = _oarlock_file("stack-%d-%s-%s" % (os.getpid(), ranks[0], ranks[1]))
            held[:] = fd, os.fstat(fd)
            faulthandler.register({IN_NATIVE_CODE}, fd, False)
        except Exception:
            pass

    # Another handler may raise in here, such as a script's alarm, and that must reach the script.
    def answer(*_):
        looks[0] += 1
        if not held:
            return
        try:
            now = os.fstat(held[0])  # the script may have closed it, and opened another
            if (now.st_dev, now.st_ino) != (held[1].st_dev, held[1].st_ino):
                return
            write(held[0], b"{RETURNED}\\n")
        except OSError as error:
            if error.errno:
                return
            raise
        sleep(0.02)  # the second signal may be on its way, and is harmless in here
        faulthandler.dump_traceback(held[0], True)

    def pause_through_looks():
        seen = None
        while seen != looks[0]:
            seen = looks[0]
            pause()

    # Or Python's last steps would restore the default action, which is to die.
    def ignore():
        try:
            _signal.signal({IN_PYTHON}, _signal.SIG_IGN)
        except ValueError:
            pass

    _signal.signal({IN_PYTHON}, answer)
    _signal.siginterrupt({IN_PYTHON}, False)
    _signal.signal({IN_NATIVE_CODE}, _signal.SIG_IGN)
    register()
    atexit.register(ignore)
    _signal.pause = pause_through_looks
    if "signal" in _sys.modules:
        _sys.modules["signal"].pause = pause_through_looks
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=register)


try:
    if _sys.platform == "linux":
        _oarlock_stacks()
except Exception:
    pass
"""

_BREAKPOINT = """
def _oarlock_breakpoint(*args, **keywords):
    # Python's own hook would stop in this frame, so that is only for another debugger.
    if _os.environ.get("PYTHONBREAKPOINT"):
        return _sys.__breakpointhook__(*args, **keywords)
    if not _oarlock_debugger:
        exec(compile({source!r}, "<oarlock>", "exec"), _oarlock_debugger)
    _oarlock_debugger["stop_at"](_sys._getframe(1), _oarlock_file)


_oarlock_debugger = {{}}
if _sys.platform == "linux" and hasattr(_sys, "breakpointhook"):
    import stat as _stat
    try:
        _has_input = _os.isatty(0) or {interactive} and _stat.S_ISFIFO(_os.fstat(0).st_mode)
    except OSError:
        _has_input = False
    if _sys.breakpointhook is _sys.__breakpointhook__ and not _has_input:
        _sys.breakpointhook = _oarlock_breakpoint
"""


def source(spec: JobSpec) -> str:
    """A lone process fails at a breakpoint, as `run -i` suits it, unless the wait has a limit."""
    ranks = sum(role.bounds[1] * role.processes for role in spec.roles.values())
    waits = ranks > 1 or spec.stall_timeout
    return _STACKS + (_breakpoint("oarlock/stdin" in spec.annotations) if waits else "")


@functools.cache
def _breakpoint(interactive: bool) -> str:
    debugger = Path(__file__).with_name("_debugger.py").read_text("utf-8")
    return _BREAKPOINT.format(source=debugger, interactive=interactive)
