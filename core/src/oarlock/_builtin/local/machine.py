"""What this machine has."""

import contextlib
import math
import os
from pathlib import Path


def _limit(*files: str) -> list[int]:
    """The numbers in a container's cgroup files; empty if there is no limit."""
    try:
        words = [
            word for file in files for word in Path("/sys/fs/cgroup", file).read_text().split()
        ]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def detect_cpus() -> int:
    cpus = os.cpu_count() or 1
    with contextlib.suppress(AttributeError, OSError):
        cpus = len(os.sched_getaffinity(1))  # the container's, not that of whoever asks
    quota = _limit("cpu.max") or _limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cpus, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cpus


def detect_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_limit("memory.max"), *_limit("memory/memory.limit_in_bytes")])
