"""A pdb that `oarlock attach` reaches through two pipes. It runs in the job's Python, from 3.7."""

import contextlib
import os
import pdb
import sys
from typing import Any


class Debugger(pdb.Pdb):
    def __init__(self, make_file: Any) -> None:
        super().__init__(stdout=sys.stdout, nosigint=True)
        self.use_rawinput = False  # or newer Pythons would read the job's own standard input
        self._make_file = make_file
        self._held: list[Any] = []

    def interaction(self, frame: Any, traceback: Any) -> None:
        self.open(frame)
        super().interaction(frame, traceback)

    def open(self, frame: Any) -> None:
        if self._held:
            return
        # Both ends of each stay open here, so the debugger outlasts whoever attaches.
        commands, replies = os.pipe(), os.pipe()
        sign = self._make_file(f"debugger-{os.getpid()}-{commands[1]}-{replies[0]}")
        self.stdin = os.fdopen(commands[0], "r", encoding="utf-8", errors="replace")
        self.stdout = os.fdopen(replies[1], "w", 1, encoding="utf-8", errors="replace")
        others = (os.fdopen(sign, "w"), os.fdopen(commands[1], "w"), os.fdopen(replies[0]))
        self._held = [self.stdout, *others, self.stdin]
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        job = os.environ.get("OARLOCK_JOB_ID")
        note = f"oarlock: waiting in breakpoint() at {place}; `oarlock attach {job}` joins it\n"
        os.write(2, note.encode("utf-8", "replace"))

    def _close(self) -> None:
        if self._held:  # tells `attach` the end, as a forked process may keep the pipe open
            with contextlib.suppress(OSError, ValueError):
                self.stdout.flush()
                os.write(self.stdout.fileno(), b"\xff")
        for file in self._held:
            with contextlib.suppress(OSError):
                file.close()
        self._held, self.stdout = [], sys.stdout

    def set_continue(self) -> None:
        if not self.breaks:
            self._close()
        super().set_continue()

    def set_quit(self) -> None:
        self._close()
        super().set_quit()


_debuggers: "dict[int, Debugger]" = {}


def stop_at(frame: Any, make_file: Any) -> None:
    if os.getpid() not in _debuggers:
        _debuggers[os.getpid()] = Debugger(make_file)
    _debuggers[os.getpid()].open(frame)
    _debuggers[os.getpid()].set_trace(frame)
