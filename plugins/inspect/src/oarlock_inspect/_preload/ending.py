"""Freezes what ranks share, in such a way that each still ends as a Python should."""

import atexit
import ctypes
import gc
import os
import sys
from typing import Any

_preloaded: "dict[str, Any]" = {}
_last_steps: "list[Any]" = []


def prepare_exit() -> None:
    """Before the imports. Unclosed files must still be written, though frozen objects stay."""
    _last_steps.append(_tie_modules)
    atexit.register(lambda: [step() for step in _last_steps])


def freeze() -> None:
    """Or each rank's collector would write to every page that it shares."""
    if not hasattr(gc, "freeze"):
        return
    main = sys.modules["__main__"]
    _preloaded.update(sys.modules)
    del _preloaded["__main__"]
    # Python empties the modules that outlast its last collection, so these must.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_preloaded))
    gc.freeze()
    for one in filter(gc.is_tracked, (main, vars(main))):  # this thaws them
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(one))
        ctypes.pythonapi.PyObject_GC_Track(ctypes.py_object(one))


def _tie_modules() -> None:
    """If a frozen object holds a module's globals, the module then lasts too, and is emptied."""
    for name, module in [*sys.modules.items()] if _preloaded else ():
        if name not in _preloaded and type(module) is type(sys):
            vars(module)["__oarlock_module__"] = module


def mapped_libraries() -> "set[str]":
    with open("/proc/self/maps", "rb") as maps:
        return {os.fsdecode(line.split(None, 5)[-1].strip()) for line in maps if b".so" in line}


def spare_torch_teardown() -> None:
    """Just after importing torch, and nothing else.

    At exit, torch unregisters its operators one by one. In a fork that copies most of the shared
    pages, and takes several times as long as all the rest. Its C++ destructors can be skipped only
    with every other library's, so this is done only where there is no other.
    """
    import weakref

    known, libc = mapped_libraries(), ctypes.CDLL(None)
    if not hasattr(libc, "on_exit") or os.environ.get("LD_PRELOAD"):
        return
    standard = os.path.realpath(os.path.dirname(os.__file__)) + "/lib-dynload/"
    # A process group that is left open must still be closed.
    modules = [n for n in sys.modules if n.startswith("torch.") and ".distributed" not in n]
    unregistering = []
    for finalizer in [*getattr(weakref.finalize, "_registry", ())]:
        call = finalizer.peek()
        if call and finalizer.atexit and getattr(call[1], "__name__", "") == "_del_library":
            finalizer.atexit = False
            unregistering.append(finalizer)

    def finish() -> None:
        if not all(path.startswith(standard) for path in mapped_libraries() - known):
            calls = (finalizer.detach() for finalizer in reversed(unregistering))
            for _, function, args, keywords in filter(None, calls):
                function(*args, **keywords)
            return
        gc.collect()  # so that no finalizer misses a module
        for name in modules:  # Python empties only those that are listed
            sys.modules.pop(name, None)
        libc.on_exit(libc._exit, None)  # it is given the status
        libc["__cxa_atexit"](libc.fflush, None, None)  # the last comes first

    _last_steps.append(finish)
