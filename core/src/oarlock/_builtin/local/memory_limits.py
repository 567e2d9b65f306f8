"""Finds a cgroup in which each replica can have its own, with a memory limit."""

import contextlib
import os
import subprocess
from functools import cache
from pathlib import Path

from oarlock._model.errors import OarlockError

# Version 2 allows processes only in leaves, so those beside the replicas' cgroups go in this one.
_LEAF = "oarlock"
_TRIES = 5


def find_cgroup(configured: str | None) -> Path:
    """The `configured` one, or else this process's own. It changes nothing.

    Raises:
        OarlockError: This process could not limit memory there. The message says why.
    """
    folder = Path(configured) if configured else _own_cgroup()
    if not (folder / "cgroup.procs").exists():
        raise OarlockError(f"{folder} is not a cgroup")
    controllers = folder / "cgroup.controllers"
    version_2 = controllers.exists() and "memory" in controllers.read_text().split()
    if not (version_2 or (folder / "memory.limit_in_bytes").exists()):
        raise OarlockError(f"the cgroup {folder} lacks the memory controller")
    if not all(os.access(path, os.W_OK) for path in (folder, folder / "cgroup.procs")):
        raise OarlockError(f"the cgroup {folder} is not delegated to this account")
    return folder


def prepare_cgroup(configured: str | None) -> Path:
    """As `find_cgroup`, and its children then have the memory controller."""
    folder = find_cgroup(configured)
    control, error = folder / "cgroup.subtree_control", None
    for _ in range(_TRIES):  # a process may start there meanwhile
        if not control.exists() or "memory" in control.read_text().split():
            return folder
        try:
            if (folder / "cgroup.type").exists():  # the machine's root cgroup may keep its own
                _move_to_leaf(folder)
            control.write_text("+memory")
        except OSError as failure:
            error = failure.strerror
    raise OarlockError(f"cannot turn on the memory controller in {folder}: {error}")


def _move_to_leaf(folder: Path) -> None:
    for pid in (folder / "cgroup.procs").read_text().split():
        (folder / _LEAF).mkdir(exist_ok=True)
        with contextlib.suppress(ProcessLookupError):
            (folder / _LEAF / "cgroup.procs").write_text(pid)


def _own_cgroup() -> Path:
    try:
        entries = [
            line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()
        ]
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    except OSError:
        raise OarlockError("this machine has no cgroups") from None
    first = [path for _, controllers, path in entries if "memory" in controllers.split(",")]
    second = [path for _, controllers, path in entries if not controllers]
    for own in map(Path, first or second):
        for fields in mounts:
            root, place, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
            suits = kind == "cgroup" and "memory" in options if first else kind == "cgroup2"
            if suits and own.is_relative_to(root):
                folder = Path(place, own.relative_to(root))
                return folder if first else _ours_to_divide(folder)
    raise OarlockError("this process is in no cgroup that has the memory controller")


def _ours_to_divide(own: Path) -> Path:
    """In version 2. Dividing one of systemd's units without its leave would not last."""
    folder = own.parent if own.name == _LEAF else own
    if folder.suffix in (".scope", ".service") and not _is_delegated(folder):
        raise OarlockError(f"systemd has not delegated {folder.name}; give it Delegate=memory")
    if own.suffix == ".service":  # a restart would fail, as systemd could not put it back there
        fix = f"give it DelegateSubgroup={_LEAF}, or set the runtime's cgroup"
        raise OarlockError(f"{own.name} runs at the top of its cgroup; {fix}")
    return folder


@cache
def _is_delegated(unit: Path) -> bool:
    manager = "--user" if any(p.name.startswith("user@") for p in unit.parents) else "--system"
    command = ["systemctl", manager, "show", "--property=Delegate", "--", unit.name]
    try:
        said = subprocess.run(command, capture_output=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return said.strip() == b"Delegate=yes"
