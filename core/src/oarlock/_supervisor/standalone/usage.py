"""Measures a replica's CPU time and peak memory."""

import os
import resource
import sys
import time

from . import processes
from .files import try_record

_FIRST_SECONDS = 1.0
_MIN_SECONDS = 2.0
_CPU_SHARE = 0.0025  # of a core, for all of a job's replicas on this machine
_SCAN_SECONDS = 3e-5  # for each process of the machine, and each that may be scanning too


class Meter:
    """The kernel knows each process's peak. That of several together has to be sampled."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._sampled_at = time.monotonic()
        self._peak = 0
        self.due = self._sampled_at + _FIRST_SECONDS if sys.platform == "linux" else float("inf")

    def sample(self) -> None:
        now, began = time.monotonic(), time.process_time()
        if not processes.lists_children():
            self.due = self._sampled_at + len(os.listdir("/proc")) ** 2 * _SCAN_SECONDS
            if now < self.due:
                return
        tree = processes.descendants()
        if len(tree) > 1:
            self._peak = max(self._peak, sum(map(_memory, tree)))
        cost = (time.process_time() - began) * self._replicas
        self._sampled_at, self.due = now, now + max(_MIN_SECONDS, cost / _CPU_SHARE)

    def record(self, folder: str, adopted_seconds: float, adopted_peak: int) -> None:
        """Once the whole tree has been waited for."""
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        largest = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds = used.ru_utime + used.ru_stime + adopted_seconds
        try_record(f"{folder}/usage", f"{seconds:.3f}", max(self._peak, largest, adopted_peak))


def _memory(pid: int) -> int:
    """A page that several processes share is divided among them."""
    found = processes.read_proc(f"{pid}/smaps_rollup").partition(b"\nPss:")[2].split()[:1]
    return int(found[0]) * 1024 if found else 0
