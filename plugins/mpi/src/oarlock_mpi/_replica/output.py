"""Copies a rank's output in whole lines, so that those of several ranks do not mix."""

import contextlib
import os
import select
from collections.abc import Sequence

from oarlock_mpi.rsh._client import print_output
from oarlock_mpi.rsh._wire import CHUNK, write_all

_TAIL_BYTES = 8 << 10
_UNFINISHED_LINE_MS = 1000
_MAX_LAST_READS = 256  # something that the rank left behind may still be writing


class Output:
    """One stream. With a `tag`, each line begins with that rank."""

    def __init__(self, source: int, target: int, tag: "int | None" = None) -> None:
        self.source, self._target = source, target
        self._tag = b"" if tag is None else b"[rank %d] " % tag
        self.held = self._tail = b""
        self._at_line_start = True
        os.set_blocking(source, False)

    def take(self) -> bool:
        """False if there was nothing to read."""
        try:
            data = os.read(self.source, CHUNK)
        except OSError:  # also how a terminal ends
            return False
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        self.held += data
        whole = max(self.held.rfind(b"\n"), self.held.rfind(b"\r")) + 1
        self._write(len(self.held) if len(self.held) > CHUNK else whole)
        return bool(data)

    def flush(self) -> None:
        self._write(len(self.held))

    def drain(self) -> None:
        for _ in range(_MAX_LAST_READS):
            if not self.take():
                break
        self.flush()

    def tail(self) -> "list[str]":
        lines = self._tail.decode("utf-8", "replace").replace("\r\n", "\n").split("\n")
        return [line.rpartition("\r")[2] for line in lines if line.strip()]

    def _write(self, size: int) -> None:
        data, self.held = self.held[:size], self.held[size:]
        if data and self._tag:
            tagged = data[:-1].replace(b"\n", b"\n" + self._tag) + data[-1:]
            data = self._tag * self._at_line_start + tagged
            self._at_line_start = data.endswith(b"\n")
        with contextlib.suppress(OSError):
            if self._target == 1:  # the replica's log, which other ranks write to as well
                print_output(1, data)
            else:
                write_all(self._target, data)


def copy_outputs(outputs: "Sequence[Output]", until: int) -> None:
    """Until there is something to read from that file descriptor."""
    poll = select.poll()
    for fd in (until, *(output.source for output in outputs)):
        poll.register(fd, select.POLLIN)
    while True:
        holding = any(output.held for output in outputs)
        ready = dict(poll.poll(_UNFINISHED_LINE_MS if holding else None))
        if until in ready:
            return
        for output in outputs:
            if not ready:
                output.flush()
            elif output.source in ready and not output.take():
                poll.unregister(output.source)
