"""Turns a fork into the Python that the stub would have been, and runs its program."""

import ctypes
import fcntl
import gc
import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

from oarlock_inspect._preload.messages import name_process


def take_over(request: "dict[str, Any]", fds: "list[int]", cpus: "set[int]") -> None:
    """`cpus` are those with which the parent started."""
    name_process(request["name"])
    if request["leads"][0]:
        os.setsid()
    elif request["leads"][1]:
        os.setpgrp()
    if request["cpus"] != cpus:
        os.sched_setaffinity(0, request["cpus"])
    # The parent has kept these numbers free.
    for fd, number in zip(fds, request["fds"]):
        os.dup2(fd, number)
        os.close(fd)
    _renew_streams()
    os.environb.update(request["variables"])
    first = request["kind"] or request["target"]
    sys.argv[:] = [first, *request["arguments"]]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = request["words"]


def _renew_streams() -> None:
    """Each remembers whether it can seek. Modules may hold the outputs, so those stay."""
    old = sys.__stdin__
    if old and sys.stdin is old and fcntl.fcntl(0, fcntl.F_GETFL) & os.O_WRONLY == 0:
        new: Any = open(0, encoding=old.encoding, errors=old.errors, newline="\n", closefd=False)  # noqa: SIM115
        new.buffer.raw.name = "<stdin>"
        sys.stdin = sys.__stdin__ = new  # type: ignore[misc]


def show_in_proc(request: "dict[str, Any]", spare: int) -> None:
    """Write the rank's command line and variables over the last `spare` bytes of the parent's."""
    with open("/proc/self/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()[45:49]
    if len(fields) < 4 or b"0" in fields:
        return
    start, end, _, env_end = map(int, fields)
    # The first of these is how the rank is found once its supervisor is lost.
    variables = sorted(request["variables"].items(), key=lambda pair: len(pair[1]))
    variables.sort(key=lambda pair: pair[0] != b"OARLOCK_REPLICA_ID")
    for address, size, words in (
        (start, end - start, map(os.fsencode, request["words"])),
        (env_end - spare, spare, map(b"=".join, variables)),
    ):
        ctypes.memmove(address, b"\0".join(words)[: size - 1].ljust(size, b"\0"), size)


class _NoOtherStartup:
    """The `sitecustomize` that ours hides has run in the parent."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "sitecustomize":
            raise ModuleNotFoundError(name, name=name)


def run_startup(path: str) -> None:
    """The replica's start-up code, as if it had come before the imports."""
    hidden, finder = sys.modules.get("sitecustomize"), _NoOtherStartup()
    module = sys.modules["sitecustomize"] = type(sys)("sitecustomize")
    vars(module).update(__file__=path, _oarlock_forked=True)
    sys.meta_path.insert(0, finder)
    try:
        SourceFileLoader("sitecustomize", path).exec_module(module)
    finally:
        sys.meta_path.remove(finder)
        sys.modules["sitecustomize"] = hidden or module
    # It wraps functions where they are defined, but other modules have imported them by now.
    function, wrappers = type(run_startup), {}
    for one in gc.get_objects():
        if type(one) is function and one.__globals__ is vars(module):
            original = vars(one).get("__wrapped__")
            if type(original) is function and "." not in one.__qualname__:
                wrappers[one.__name__] = (original, one)
    for other in [*sys.modules.values()] if wrappers else ():
        if issubclass(type(other), type(sys)):
            names = object.__getattribute__(other, "__dict__")
            for name, (original, wrapper) in wrappers.items():
                if names.get(name) is original:
                    names[name] = wrapper


def run_program(kind: str, target: str) -> None:
    """What it raises ends the interpreter in the usual way."""
    names = vars(sys.modules["__main__"])
    try:
        if kind == "-m":
            import runpy

            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif kind == "-c":
            exec(compile(target, "<string>", "exec", dont_inherit=True), names)
        else:
            path = os.path.join(os.getcwd(), target) if sys.hexversion >= 0x3090000 else target
            loader = SourceFileLoader("__main__", path)
            names.update(__file__=path, __loader__=loader)
            if sys.hexversion < 0x30F0000:
                names["__cached__"] = None
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), names)
    except SystemExit:
        raise
    except BaseException:
        _hide_own_frames()
        raise


def _hide_own_frames() -> None:
    hook = sys.excepthook

    def without_them(kind: Any, error: Any, frames: Any) -> None:
        while frames and frames.tb_frame.f_code.co_filename == "<oarlock>":
            frames = frames.tb_next
        sys.excepthook, sys.last_traceback = hook, frames
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = without_them
