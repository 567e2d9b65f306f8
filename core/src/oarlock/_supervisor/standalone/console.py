"""The standard input of a replica under `run -i`: a FIFO, or a terminal that it feeds."""

import fcntl
import os
import select
import sys
import termios

_END_OF_FILE = b"\x04"


class Console:
    """`keys` is the FIFO's reading end. With a terminal, `output` is where its screen is read."""

    def __init__(self, folder: str, *, terminal: bool) -> None:
        self._folder = folder
        os.mkfifo(f"{folder}/input", 0o600)
        self.keys = os.open(f"{folder}/input", os.O_RDONLY | os.O_NONBLOCK)
        self.output, self.device = os.openpty() if terminal else (-1, -1)
        self.typed = b""

    def adopt(self) -> None:
        """In the command's process, which leads its own session."""
        if self.device < 0:
            os.set_blocking(self.keys, True)
            os.dup2(self.keys, 0)
        else:
            fcntl.ioctl(self.device, termios.TIOCSCTTY, 0)
            os.dup2(self.device, 0)

    def report_if_cut_short(self, *, attached: bool) -> None:
        """A `run` that is killed closes the FIFO too, but does not write `input-ended` first."""
        hung_up = select.poll()
        hung_up.register(self.keys, 0)
        gone = hung_up.poll(0) or not attached
        if self.device < 0 and gone and not os.path.exists(f"{self._folder}/input-ended"):
            try:
                with open(f"{self._folder}/report", "ab") as report:
                    report.write(b"input cut short\n")
            except OSError:
                pass

    def resize(self) -> None:
        try:
            with open(f"{self._folder}/size", "rb") as file:
                size = b"".join(int(n).to_bytes(2, sys.byteorder) for n in file.read().split())
            fcntl.ioctl(self.output, termios.TIOCSWINSZ, size + bytes(4))
        except OSError:
            pass

    def read_keys(self) -> bool:
        """False once `run` has gone. A shell or debugger is then told so, and does not linger."""
        try:
            keys = os.read(self.keys, 4096)
        except BlockingIOError:
            return True
        self.typed += keys or _END_OF_FILE
        return bool(keys)

    def type_keys(self) -> None:
        try:
            self.typed = self.typed[os.write(self.output, self.typed) :]
        except BlockingIOError:
            pass
        except OSError:
            self.typed = b""
