"""A step's input and output."""

import contextlib
import os
import re
import select
import threading
from collections.abc import Callable

from . import output
from .arguments import Arguments

_LONGEST_LINE = 1 << 16
# Open MPI 5 says this, and goes on with each task as a job of one rank.
_SINGLETONS = b"singletons will be started"


def write(fd: int, data: bytes) -> None:
    while data:
        select.select([], [fd], [])
        with contextlib.suppress(BlockingIOError):
            data = data[os.write(fd, data) :]


class Streams:
    """Calls `on_broken_pipe` if the output has no reader, as after `srun hostname | head -1`.

    SIGPIPE cannot tell that: it also follows a write to the connection of a task that has ended.
    """

    def __init__(
        self, arguments: Arguments, size: int, on_broken_pipe: "Callable[[], None]"
    ) -> None:
        self._arguments, self._width = arguments, len(str(size - 1))
        self._on_broken_pipe = on_broken_pipe
        self._files: dict[str, int] = {}
        self._pipes: list[int] = []
        self._lock = threading.Lock()

    def input_of(self, env: "dict[str, str]") -> "int | None":
        source = self._arguments.values.get("input", "all")
        if source.isdigit() or source.lower() == "none":
            return 0 if source == env["SLURM_PROCID"] else None
        if source.lower() != "all":
            return os.open(output.file_name(source, env), os.O_RDONLY)
        with contextlib.suppress(OSError):
            if not os.path.samestat(os.fstat(0), os.stat(os.devnull)):
                theirs, ours = os.pipe()
                self._pipes.append(ours)
                return theirs
        return None

    def broadcast(self) -> None:
        """Every task gets all of our input, at its own pace."""
        if self._pipes:
            threading.Thread(target=self._broadcast, daemon=True).start()

    def _broadcast(self) -> None:
        waiting, reading = dict.fromkeys(self._pipes, b""), True
        for fd in waiting:
            os.set_blocking(fd, False)
        while waiting:
            hungry = [0] if reading and not all(waiting.values()) else []
            readable, writable, _ = select.select(hungry, [fd for fd in waiting if waiting[fd]], [])
            data = os.read(0, 1 << 16) if readable else b""
            reading = reading and bool(data or not readable)
            for fd in list(waiting):
                sent = os.write(fd, waiting[fd]) if fd in writable else 0
                waiting[fd] = waiting[fd][sent:] + data
                if not (reading or waiting[fd]):
                    os.close(fd)
                    del waiting[fd]

    def printer_of(self, env: "dict[str, str]") -> "Printer":
        values = self._arguments.values
        patterns = values.get("output"), values.get("error", values.get("output"))
        targets = {fd: self._target(pattern, fd, env) for fd, pattern in enumerate(patterns, 1)}
        label = f"{env['SLURM_PROCID']:>{self._width}}: " * self._arguments.is_on("label")
        return Printer(targets, label.encode(), self._write)

    def _write(self, fd: int, data: bytes) -> None:
        try:
            with self._lock:
                write(fd, data)
        except BrokenPipeError:
            self._on_broken_pipe()

    def _target(self, pattern: "str | None", own: int, env: "dict[str, str]") -> int:
        if pattern in (None, "all", env["SLURM_PROCID"]):
            return own
        assert pattern is not None
        silent = pattern == "none" or pattern.isdigit()
        path = os.devnull if silent else output.file_name(pattern, env)
        if path not in self._files:
            append = self._arguments.values.get("open-mode", "").startswith("a")
            self._files[path] = output.open_file(path, append=append)
        return self._files[path]


class Printer:
    """Passes one task's output on in whole lines, so that those of two tasks never mix."""

    def __init__(
        self, targets: "dict[int, int]", label: bytes, write: "Callable[[int, bytes], None]"
    ) -> None:
        self._targets, self._label, self._write = targets, label, write
        self._pending = dict.fromkeys(targets, b"")
        self.saw_singletons = False

    def __call__(self, stream: int, data: bytes) -> None:
        data = self._pending[stream] + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        end = len(data) if len(data) - end > _LONGEST_LINE else end
        self._pending[stream] = data[end:]
        self.saw_singletons = self.saw_singletons or _SINGLETONS in data
        self._print(stream, data[:end])

    def flush(self) -> None:
        for stream, data in self._pending.items():
            self._print(stream, data + b"\n" if data and self._label else data)

    def _print(self, stream: int, data: bytes) -> None:
        if self._label:
            data = re.sub(rb"(?m)^(?!\Z)", self._label, data)
        self._write(self._targets[stream], data)
