"""Start-up code for each Python of a replica. It acts only in a rank that imports mpi4py.

mpi4py calls MPI_Finalize however Python ends. After an error, that waits for ever for the ranks
that are waiting for this one, so the rank is made to exit without it.
"""

from typing import Any


def _watch_mpi4py() -> None:
    import atexit
    import os
    import sys

    size = os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE")
    if not size:
        return
    codes: list[Any] = []
    owner: list[int] = []

    def note_exit_codes() -> None:
        """Python tells no exit handler its code, but reads it from SystemExit with no frame."""
        import ctypes
        import gc

        (attributes,) = gc.get_referents(vars(SystemExit))
        member = attributes["code"]

        def read(error: SystemExit) -> Any:
            if not sys._getframe().f_back:
                codes.append(member.__get__(error))
            return member.__get__(error)

        def exit(status: Any = None) -> None:
            raise SystemExit(status)  # before 3.12, the real one may make no instance

        attributes["code"] = property(read, member.__set__)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
        sys.exit = exit  # type: ignore[assignment]

    def skip_finalize_after_an_error() -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if owner != [os.getpid()] or not mpi or not mpi.Is_initialized() or mpi.Is_finalized():
            return
        # A test runner leaves a traceback there too, but of a frame that has a caller.
        last = getattr(sys, "last_traceback", None)
        raised = last and not last.tb_frame.f_back and not hasattr(sys, "ps1")
        code = codes[-1] if codes else int(bool(raised))
        if code not in (None, 0):
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os._exit(code if isinstance(code, int) else 1)

    def imported(mpi: Any) -> None:
        import contextlib

        owner[:] = [os.getpid()]
        with contextlib.suppress(Exception):
            note_exit_codes()
        if mpi.Is_initialized() and size != "1" and mpi.COMM_WORLD.Get_size() == 1:
            raise SystemExit(
                f"oarlock: mpi4py sees 1 rank and not {size}, since it uses {mpi.get_vendor()[0]} "
                "and mpirun belongs to another MPI; put the matching mpirun first on the PATH"
            )

    class Finder:
        def find_spec(self, name: str, *arguments: Any) -> Any:
            if name != "mpi4py.MPI" or owner:
                return None
            others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
            spec: Any = next(filter(None, (f.find_spec(name, *arguments) for f in others)), None)
            if spec and hasattr(spec.loader, "exec_module"):
                execute = spec.loader.exec_module

                def exec_module(module: Any) -> None:
                    execute(module)
                    imported(module)

                spec.loader.exec_module = exec_module
            return spec

    sys.meta_path.insert(0, Finder())
    atexit.register(skip_finalize_after_an_error)  # first, so that it runs last
