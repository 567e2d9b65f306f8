"""Off Slurm: makes the replicas the nodes of an allocation."""

import getpass
import os
import signal
import socket
import sys
from typing import TYPE_CHECKING, Any

from . import hosts, output

if TYPE_CHECKING:
    from oarlock_mpi import rsh
else:
    import oarlock_rsh as rsh

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_MPI_FOLDERS = (
    *("OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"),
    *("OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory"),
)
# An mpirun in the script starts its daemons with srun.
_FOR_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # Each node would bind its first rank to the first core that it sees.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
_MPI_ON_LOOPBACK = {f"OMPI_MCA_{part}_tcp_if_include": "127.0.0.0/8" for part in ("btl", "oob")}


def serve(about: Any, ready: "int | None" = None) -> int:
    _number_gpus(about)
    described: dict[str, object] = {
        "names": list(os.environ),
        "gpus": _gpu_lists() if about["gpus"] else {},
    }
    described["own"] = _mpi_folders()
    server = rsh.Server(requests={"describe": lambda: described})
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    if ready is not None:
        os.write(ready, b".")
    return server.wait()


def serve_in_background(about: Any) -> None:
    """Returns once every node serves, as Slurm starts a script only when it has them all."""
    _number_gpus(about)
    heard, ready = os.pipe()
    if output.detach():
        sys.exit(serve(about, ready))
    os.close(ready)
    if not os.read(heard, 1):
        sys.exit("oarlock: cannot start the script, as its node cannot serve srun")
    for replica in rsh.servers():
        rsh.ask(replica, "describe", patience=float("inf"))


def _mpi_folders() -> "dict[str, str]":
    """Open MPI names its files after the machine, which these nodes may share."""
    folder = os.environ.get("OARLOCK_TEMP_DIR")
    if not folder:
        return {}
    os.makedirs(folder, 0o700, exist_ok=True)
    return dict.fromkeys(_MPI_FOLDERS, folder)


def _gpu_lists() -> "dict[str, list[str]]":
    return {name: os.environ[name].split(",") for name in GPU_VARIABLES if os.environ.get(name)}


def _number_gpus(about: Any) -> None:
    """A pod has only its own GPUs and so no list of them, but scripts read the one Slurm gives."""
    if about["gpus"] and not _gpu_lists():
        os.environ[GPU_VARIABLES[0]] = ",".join(map(str, range(about["gpus"])))


def variables(about: Any) -> "dict[str, str]":
    """Those that only a replica can know. The framework has given the rest."""
    nodes = hosts.nodes()
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    for_mpi = {**_FOR_MPI, **(_MPI_ON_LOOPBACK if nodes[0] == "127.0.0.1" else {})}
    return {
        **{name: value for name, value in for_mpi.items() if name not in os.environ},
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), ",".join(nodes)),
        **dict.fromkeys(("SLURMD_NODENAME", "HOSTNAME"), nodes[0]),
        "SLURM_TASKS_PER_NODE": hosts.counts(about["tasks"]),
        "SLURM_JOB_CPUS_PER_NODE": hosts.counts(about["cpus"]),
        "SLURM_JOB_USER": user,
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        "SLURM_TASK_PID": str(os.getpid()),
    }
