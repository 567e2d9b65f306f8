"""What a task asks of its node: GPUs, ports, the kernel's count of memory kills, and processes."""

import contextlib
import os
import re
import signal
import socket
import time
from typing import Any

from . import slurm

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# The others describe srun's tasks, which Lightning, JAX and MPI would take for the job's ranks.
_KEPT = ("CLUSTER_NAME", "CPUS_PER_TASK", "JOB_ACCOUNT", "JOB_PARTITION", "JOB_QOS", "TMPDIR")
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36


def environment(gpus: int, task_gpus: int) -> "dict[str, str]":
    """For a replica with `gpus`, in a task that has `task_gpus` of the node's."""
    env = slurm.without_settings(dict(os.environ))
    env.update({k: v for k, v in os.environ.items() if k[:6] == "SLURM_" and k[6:] in _KEPT})
    env["OARLOCK_SLURM_JOB_ID"] = os.environ["SLURM_JOB_ID"]
    given = [name for name in _GPU_VARIABLES if name in env]
    if not gpus:
        return {**env, **dict.fromkeys(given if task_gpus else (), "")}
    first = int(os.environ["SLURM_LOCALID"]) * task_gpus
    for name in given or _GPU_VARIABLES[:1]:
        devices = [device for device in env.get(name, "").split(",") if device]
        if len(devices) < first + gpus:
            raise ValueError(f"Slurm gave its node too few GPUs: {name} is {env.get(name)!r}")
        env[name] = ",".join(devices[first : first + gpus])
    if "ROCR_VISIBLE_DEVICES" in env and os.path.exists("/dev/kfd"):
        for name in ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"):
            env.pop(name, None)  # ROCm would apply them to the devices that are left
    return env


def gpu_count() -> int:
    """Of the job's step, on this node."""
    lists = (os.environ.get(name, "").split(",") for name in _GPU_VARIABLES)
    return max(len([device for device in devices if device]) for devices in lists)


def is_taken(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return True
    return False


def accepts(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def memory_kills() -> int:
    """In this task's cgroup, of version 1 or 2. Slurm itself tells only when the step is over."""
    paths = []
    for _, controllers, path in (line.split(":", 2) for line in _lines("/proc/self/cgroup")):
        if "memory" in controllers.split(","):
            paths.append(f"/sys/fs/cgroup/memory{path}/memory.oom_control")
        elif not controllers:
            paths.append(f"/sys/fs/cgroup{path}/memory.events")
    counts = (re.fullmatch(r"oom_kill (\d+)", line) for path in paths for line in _lines(path))
    return sum(int(count.group(1)) for count in counts if count)


def _lines(path: str) -> "list[str]":
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read()).splitlines()
    return []


def _prctl(option: int, value: int) -> None:
    with contextlib.suppress(ImportError):  # a Python may be built without it
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """Not every site tracks a job's processes with cgroups."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def quit_with_parent(number: int = signal.SIGQUIT) -> None:
    _prctl(_SET_PDEATHSIG, number)


def join_namespaces(pid: int) -> None:
    """See the files that the process sees. A container that needs no root lets its owner in."""
    import ctypes

    setns = ctypes.CDLL(None, use_errno=True).setns
    paths = [f"ns/{kind}" for kind in ("user", "mnt")]
    other = [
        one for one in paths if not os.path.samefile(f"/proc/{pid}/{one}", f"/proc/self/{one}")
    ]
    if other:
        root, *namespaces = (os.open(f"/proc/{pid}/{one}", os.O_RDONLY) for one in ("root", *other))
        for namespace in namespaces:
            if setns(namespace, 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.fchdir(root)
        os.chroot(".")


def kill_descendants(spare: Any) -> None:
    """All but the children in `spare` and theirs. Each round makes orphans, which become ours."""
    while True:
        left = [pid for pid in children(os.getpid()) if pid not in spare]
        if not left:
            return
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)


def children(parent: int) -> "list[int]":
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    fields = {pid: "".join(_lines(f"/proc/{pid}/stat")).rpartition(")")[2].split() for pid in pids}
    return [pid for pid in pids if fields[pid][1:2] == [str(parent)]]
