"""A replica's own cgroup, of version 1 or 2, which holds it to its memory request."""

import os

from .files import insist_on_record

_RECORD = "cgroup"


class Cgroup:
    """The supervisor stays outside it, so that it is never the one that the kernel kills."""

    def __init__(self, path: str) -> None:
        self._path = path

    @classmethod
    def recorded(cls, folder: str) -> "Cgroup | None":
        try:
            with open(f"{folder}/{_RECORD}", "rb") as file:
                return cls(os.fsdecode(file.read()))
        except OSError:
            return None

    def create(self, limit: int, folder: str) -> None:
        insist_on_record(f"{folder}/{_RECORD}", self._path)
        os.makedirs(self._path, exist_ok=True)
        # Without swap, or a leak would slow the whole machine down instead of ending.
        if self._has("memory.max"):
            self._write("memory.max", limit)
            optional = {"memory.swap.max": 0, "memory.oom.group": 1}
        else:
            self._write("memory.limit_in_bytes", limit)
            optional = {"memory.memsw.limit_in_bytes": limit, "memory.swappiness": 0}
        for name in filter(self._has, optional):
            self._write(name, optional[name])

    def add(self, pid: int) -> None:
        self._write("cgroup.procs", pid)

    def ran_out(self) -> bool:
        """Whether the kernel has killed any of its processes for lack of memory."""
        name = "memory.events" if self._has("memory.events") else "memory.oom_control"
        try:
            with open(f"{self._path}/{name}", "rb") as file:
                counts = dict(line.split() for line in file)
        except OSError:
            return False
        return counts.get(b"oom_kill", b"0") != b"0"

    def remove(self) -> None:
        try:
            os.rmdir(self._path)
        except OSError:
            pass  # it has gone, or a last process is still leaving it

    def _has(self, name: str) -> bool:
        return os.path.exists(f"{self._path}/{name}")

    def _write(self, name: str, value: int) -> None:
        with open(f"{self._path}/{name}", "r+b", buffering=0) as file:
            file.write(b"%d" % value)


def remove_recorded(folder: str) -> None:
    cgroup = Cgroup.recorded(folder)
    if cgroup:
        cgroup.remove()
