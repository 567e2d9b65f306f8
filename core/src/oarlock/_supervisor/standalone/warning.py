"""Sends a job's `warn_signal` to the processes that can use it."""

import signal
import sys

from . import processes

_FORKED_WITHOUT_EXEC = 0x40


class WarningSignal:
    """It would kill a process with no handler, such as a shell or a launcher, so those get none."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._number = getattr(signal, f"SIG{name}")
        self._warned: set[int] = set()

    def send(self, command: int) -> bool:
        """To each process once. False while none has had it."""
        for pid in processes.descendants() if sys.platform == "linux" else [command]:
            if pid not in self._warned and (sys.platform != "linux" or self._wants_it(pid)):
                self._warned.add(pid)
                processes.send_signal(pid, self._number)
        return bool(self._warned)

    def _wants_it(self, pid: int) -> bool:
        fields = processes.stat(pid)
        if not (fields and self._handles(pid)):
            return False
        # A data loader's worker has only inherited its handler, and must not save a checkpoint too.
        return not (int(fields[6]) & _FORKED_WITHOUT_EXEC and self._handles(int(fields[1])))

    def _handles(self, pid: int) -> bool:
        # With a trap on EXIT, bash catches every signal, only to die of it.
        if processes.is_shell(pid) and processes.in_signal_set(pid, b"SigCgt", signal.SIGVTALRM):
            return False
        return processes.in_signal_set(pid, b"SigCgt", self._number)
