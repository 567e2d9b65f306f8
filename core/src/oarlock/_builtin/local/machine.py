"""What this machine has."""

import contextlib
import math
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from oarlock._model.errors import UnavailableError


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


def detect_gpus() -> list[str]:
    """Device names for CUDA_VISIBLE_DEVICES."""
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    command = [program, "--query-gpu=index", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        message = f"cannot count GPUs ({error}); set the runtime's capacity.gpu instead"
        raise UnavailableError(message) from None
    return [line.strip() for line in result.stdout.splitlines() if line.strip().isdigit()]


def visible_gpus(devices: Sequence[str], mask: str | None) -> Sequence[str]:
    """Those that a shell's own CUDA_VISIBLE_DEVICES allows."""
    if mask is None or not devices:
        return devices
    names = dict.fromkeys(name.strip() for name in mask.split(","))
    return [name for name in names if name in devices or name.startswith(("GPU-", "MIG-"))]


def process_settings() -> str:
    """This process's umask, niceness and CPUs, for its job to have instead of the driver's."""
    umask = os.umask(0o077)
    os.umask(umask)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return " ".join(map(str, [umask, os.nice(0), *cpus]))
