"""Connects this command's standard streams to a command in a replica."""

import contextlib
import errno
import os
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator

from oarlock import OarlockError, PodProcess

_BLOCK = 256 << 10


def size() -> tuple[int, int] | None:
    """Rows and columns, if both input and output are a terminal."""
    if not (os.isatty(0) and os.isatty(1)):
        return None
    columns, rows = os.get_terminal_size(1)
    return rows, columns


def relay(process: PodProcess, *, terminal: bool) -> int:
    """Returns its exit code."""
    problems: list[OarlockError] = []

    def feed() -> None:
        try:
            while data := _read_input():
                process.write(data)
            process.close_input()
        except OarlockError as error:  # it must not take part of its input for all
            problems.append(error)
            process.close()

    def resize(*_: object) -> None:
        # On a thread, as the interrupted code may hold the client's lock.
        threading.Thread(target=process.resize, args=size() or (0, 0), daemon=True).start()

    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the terminal is put back
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if terminal:
        signal.signal(signal.SIGWINCH, resize)
    with contextlib.closing(process), _raw_mode() if terminal else contextlib.nullcontext():
        threading.Thread(target=feed, daemon=True).start()
        try:
            while found := process.read():
                stream = sys.stdout if found[0] == 1 else sys.stderr
                stream.buffer.write(found[1])
                stream.buffer.flush()
        except OarlockError as error:
            raise (problems or [error])[0] from None
    assert process.exit_code is not None
    return process.exit_code


def _read_input() -> bytes:
    try:
        select.select([0], [], [])  # it may have been made non-blocking
        return os.read(0, _BLOCK)
    except OSError as error:
        if error.errno == errno.EBADF:  # as under nohup
            return b""
        raise OarlockError(f"cannot read standard input: {error.strerror}") from None


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # it may have been closed
            termios.tcsetattr(0, termios.TCSADRAIN, before)
