"""Imports the modules, refuses what a fork would break, and notes what each rank must redo."""

import _socket
import ctypes
import fcntl
import os
import random
import stat
import sys
import time
from typing import Any

from oarlock_inspect._preload.ending import mapped_libraries, spare_torch_teardown
from oarlock_inspect._preload.messages import say, tell

_O_PATH = getattr(os, "O_PATH", 0)
_FIX = "do that in a function, or take the module out of preload"


class UnforkableError(Exception):
    pass


class _Arguments(list):  # type: ignore[type-arg]
    """Parsing these would quietly give every rank the defaults."""

    parsed = False

    def __getitem__(self, index: Any) -> Any:
        parser = sys._getframe(1).f_globals.get("__name__") in ("argparse", "optparse")
        self.parsed |= parser and isinstance(index, slice)
        return super().__getitem__(index)


class Imports:
    """Its methods run in the parent, except for `renew`."""

    def __init__(self) -> None:
        self.arguments = sys.argv = _Arguments([""])
        self._seeded = False
        self._random_state = random.getstate()
        self._times: dict[str, int] = {}
        self._files: dict[int, int] = {}

    def load(self, modules: "list[str]", stub: _socket.socket) -> str:
        """Returns the last line for the stub. See `Stub._await_imports`."""
        seed = random.seed

        def noting_seed(a: Any = None, version: int = 2) -> None:
            self._seeded = a is not None
            seed(a, version)

        random.seed = noting_seed
        for name in modules:
            tell(stub, f"{name}\n".encode())
            try:
                __import__(name)
                self._check()
            except UnforkableError as error:
                return f"!cannot preload {name}: importing it {error}; {_FIX}"
            except BaseException as error:
                absent = isinstance(error, ModuleNotFoundError) and error.name
                if f"{name}.".startswith(f"{absent}."):
                    return f"?cannot preload {name}: {sys.executable} has no module {absent}"
                self._print(error)
                return f"!cannot preload {name}: {type(error).__name__}: {error}".replace("\n", " ")
            if name == modules[0] == "torch":
                spare_torch_teardown()
        random.seed = seed
        self._random_state = random.getstate()
        self._times = {path: _changed_at(path) for path in _editable_paths()}
        self._files = _files_being_read()
        _end_openmp_threads()
        return "+"

    def _print(self, error: BaseException) -> None:
        import traceback

        frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, frames)

    def _check(self) -> None:
        if _uses_gpus():
            raise UnforkableError("has initialised CUDA, which a forked process cannot use")
        if _ask("mpi4py.MPI", "Is_initialized") or _ask("torch.distributed", "is_initialized"):
            raise UnforkableError("has joined a group of processes, which each rank must do itself")
        if self.arguments.parsed:
            raise UnforkableError("parses the command line, which is each rank's own")
        main = _ask("threading", "main_thread")
        for thread in _ask("threading", "enumerate") or ():
            if thread is not main and type(thread).__name__ not in ("_DummyThread", "TMonitor"):
                thread.join(1)
                if thread.is_alive():
                    raise UnforkableError(f"starts the thread {thread.name}, which forks lack")

    def warn_of_threads(self) -> None:
        """Pools such as OpenBLAS's end at a fork and start again when needed, so look after one."""
        if len(os.listdir("/proc/self/task")) == 1:
            return
        pid = os.fork()
        if not pid:
            os._exit(0)
        os.waitpid(pid, 0)
        time.sleep(0.01)
        others = len(os.listdir("/proc/self/task")) - 1
        if others:
            say(f"oarlock: the preload modules have started {others} threads, which ranks lack")

    def is_stale(self) -> bool:
        return any(_changed_at(path) != time for path, time in self._times.items())

    def renew(self) -> None:
        """In a rank that has its variables: make its own what a fresh import would have."""
        for fd, position in self._files.items():
            _reopen(fd, position)
        # A module that set a seed has set it for every rank.
        if self._seeded:
            random.setstate(self._random_state)
        else:
            random.seed()
        numpy = sys.modules.get("numpy.random.mtrand")
        fresh = numpy and getattr(getattr(numpy._rand, "_bit_generator", None), "_seed_seq", True)
        if numpy and (fresh or numpy.get_state()[1][0] == 1 << 31):  # as `seed()` leaves it
            numpy.seed()
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        if generator and generator.initial_seed() >> 32:  # people choose smaller ones
            generator.seed()
        # Older releases remember how many GPUs they saw.
        count = getattr(sys.modules.get("torch.cuda"), "device_count", None)
        getattr(count, "cache_clear", int)()
        for package in ("lightning.fabric", "lightning_fabric"):
            module = sys.modules.get(f"{package}.utilities.rank_zero")
            if module and hasattr(module, "_get_rank"):  # or every rank would take itself for 0
                module.rank_zero_only.rank = module._get_rank() or 0


def _ask(module: str, function: str) -> Any:
    return getattr(sys.modules.get(module), function, lambda: None)()


def _libraries(prefix: str) -> "list[ctypes.CDLL]":
    """Those that are loaded already."""
    found = [path for path in mapped_libraries() if os.path.basename(path).startswith(prefix)]
    return [ctypes.CDLL(path) for path in found if os.path.exists(path)]


def _open_files() -> "dict[int, str]":
    links = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            links[fd] = os.readlink(f"/proc/self/fd/{fd}")
        except OSError:
            pass
    return links


def _uses_gpus() -> bool:
    """/dev/kfd is AMD's. NVIDIA's devices say little: NVML opens them, and is safe to fork."""
    if _ask("torch.cuda", "is_initialized") or "/dev/kfd" in _open_files().values():
        return True
    # This fails until cuInit has been called.
    context = ctypes.byref(ctypes.c_void_p())
    return any(driver.cuCtxGetCurrent(context) == 0 for driver in _libraries("libcuda.so"))


def _end_openmp_threads() -> None:
    """Or a rank's first parallel operation would wait for ever for the parent's pool."""
    for library in _libraries("libgomp"):
        if hasattr(library, "omp_pause_resource_all"):
            library.omp_pause_resource_all(1)


def _editable_paths() -> "list[str]":
    """The project's own modules, and the folders that change when a package is installed."""
    installed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    fixed = tuple(f"{path}/" for path in (*installed, os.path.dirname(os.__file__)))
    # Not getattr, which would make a lazy module load.
    modules = (one for one in [*sys.modules.values()] if issubclass(type(one), type(sys)))
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    return [*installed, *(f for f in files if isinstance(f, str) and not f.startswith(fixed))]


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


def _files_being_read() -> "dict[int, int]":
    """With their positions, which forks would otherwise share."""
    return {
        fd: os.lseek(fd, 0, os.SEEK_CUR)
        for fd in _open_files()
        if stat.S_ISREG(os.fstat(fd).st_mode)
        and fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_WRONLY | _O_PATH) == 0
        and fd > 2
    }


def _reopen(fd: int, position: int) -> None:
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_RDWR | os.O_APPEND)
    try:
        own = os.open(f"/proc/self/fd/{fd}", flags)
    except OSError:
        return
    os.lseek(own, position, os.SEEK_SET)
    os.dup2(own, fd, os.get_inheritable(fd))
    os.close(own)
