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
        self._spared: set[int] = set()

    def send(self, command: int) -> bool:
        """To each process once. False while none has had it."""
        # All are judged first, as a parent may exit the moment that it is warned.
        linux = sys.platform == "linux"
        chosen = [*filter(self._wants_it, processes.descendants())] if linux else [command]
        for pid in {*chosen} - self._warned:
            self._warned.add(pid)
            processes.send_signal(pid, self._number)
        return bool(self._warned)

    def _wants_it(self, pid: int) -> bool:
        fields = processes.stat(pid)
        if not (fields and self._handles(pid)):
            return False
        # A data loader's worker has only inherited its handler, and must not save a checkpoint too.
        # Its trap would end its `wait`, and so the script, while the program is still saving.
        if processes.is_shell(pid) and any(map(self._handles, processes.descendants(pid))):
            self._spared.add(pid)
        if int(fields[6]) & _FORKED_WITHOUT_EXEC and self._handles(int(fields[1])):
            self._spared.add(pid)  # nor later, when its parent has gone
        return pid not in self._spared

    def _handles(self, pid: int) -> bool:
        # With a trap on EXIT, bash catches every signal, only to die of it.
        if processes.is_shell(pid) and processes.in_signal_set(pid, b"SigCgt", signal.SIGVTALRM):
            return False
        return processes.in_signal_set(pid, b"SigCgt", self._number)
