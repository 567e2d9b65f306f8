"""Reports whether this process met another rank, and what it did if not."""

import os
from typing import Any

from oarlock_pytorch._startup.hooks import argument, count, note, on_import, settings, watch

# Libraries with their own ways for processes to meet.
_OTHER_TRANSPORTS = ("horovod", "jax", "mpi4py.MPI", "paddle", "ray", "xgboost", "zmq")
_launcher_pids: "list[int]" = []
_joining: "list[bool]" = []
own_groups: "list[bool]" = []
# While a library may still decide to ignore the group that it forms, a meeting goes in here.
held_meetings: "list[list[bool]]" = []
in_gang = "RANK" in os.environ and max(settings.replicas, count("WORLD_SIZE")) > 1
# Its torchrun knows nothing of the other replicas.
_standalone = settings.replicas > 1 and count("GROUP_WORLD_SIZE") == 1


def note_rank(fact: str) -> None:
    if in_gang and os.getpid() not in _launcher_pids:
        note(fact)


def once_per_machine(step: str) -> None:
    if settings.shares_machine:
        note("once " + step)


def _met() -> None:
    """Launchers meet each other whatever their ranks do."""
    if held_meetings:
        held_meetings[-1].append(True)
    elif os.getpid() not in _launcher_pids:
        note("met")


def _reaches_out(*_: Any) -> None:
    """What it starts or connects to may be the real rank, which reports nothing."""
    note_rank("reached out")


def _may_meet(*_: Any) -> None:
    note_rank("may have met")


def _ports() -> "list[str]":
    peers = [value for name, value in os.environ.items() if name.startswith("OARLOCK_PEERS_")]
    return [address.rpartition(":")[2] for address in ",".join(peers).split(",")]


def _pause_at_exit() -> None:
    """Gloo's threads need the GIL to free their last work, and abort a Python that is ending."""
    import atexit
    import time

    atexit.register(time.sleep, 0.05)


def _watch_groups(c10d: Any) -> None:
    def joins(args: "list[Any]", kwargs: "dict[str, Any]") -> Any:
        _joining.append(True)
        own_groups.append(True)
        note_rank("joining")
        method = argument(args, kwargs, 1, "init_method", None) or "env://"
        port = os.environ.get("MASTER_PORT") if method == "env://" else method.rpartition(":")[2]
        return lambda returned, _: joined(returned, port in _ports())

    def joined(returned: bool, on_our_port: bool) -> None:
        _joining.pop()
        if not returned:
            return
        _pause_at_exit()
        if _standalone and c10d.get_world_size() <= count("WORLD_SIZE"):
            note_rank("standalone")
        elif c10d.get_world_size() > 1 and (on_our_port or settings.replicas == 1 or held_meetings):
            _met()
        elif c10d.get_world_size() > 1:
            # If every replica has a rank 0, then each has met only its own processes.
            note("met elsewhere")
            if c10d.get_rank() == 0:
                note("leads")
        else:
            note_rank("group of one")

    def meets_if(test: Any) -> Any:
        def made(returned: bool, result: Any) -> None:
            if returned and not _joining:
                _met()

        return lambda args, kwargs: made if test(args, kwargs) else None

    watch(c10d, "init_process_group", joins)
    # RPC, and scripts that use a store or a backend directly.
    tests = {
        "TCPStore": lambda args, kwargs: not argument(args, kwargs, 4, "is_master", False),
        "FileStore": lambda args, kwargs: argument(args, kwargs, 2, "world_size", -1) > 1,
        "ProcessGroupGloo": lambda args, kwargs: argument(args, kwargs, 3, "size", 1) > 1,
        "ProcessGroupNCCL": lambda args, kwargs: argument(args, kwargs, 3, "size", 1) > 1,
    }
    native = c10d.torch._C._distributed_c10d
    for name, test in tests.items():
        if hasattr(native, name):
            watch(getattr(native, name), "__init__", meets_if(test))
    watch(native.FileStore, "__init__", _may_meet)


def _watch_sockets(module: Any) -> None:
    def connects(args: "list[Any]", kwargs: "dict[str, Any]") -> None:
        if isinstance(args[1], tuple) and str(args[1][1]) in [*_ports(), os.environ["MASTER_PORT"]]:
            _met()
        _reaches_out()

    def accepted(returned: bool, result: Any) -> None:
        if returned and isinstance(result[1], tuple):
            _may_meet()

    watch(module.socket, "connect", connects)
    watch(module.socket, "accept", lambda *_: accepted)


def _watch_optimizers(module: Any) -> None:
    watch(module.Optimizer, "__init__", lambda *_: note_rank("trained"))


on_import("torch.distributed.distributed_c10d", _watch_groups)
on_import(
    "torch.distributed.launcher.api",
    lambda api: watch(api, "launch_agent", lambda *_: _launcher_pids.append(os.getpid())),
)
if in_gang:
    if "LOCAL_RANK" in os.environ:
        note("rank")
    on_import("torch.optim.optimizer", _watch_optimizers)
    on_import("socket", _watch_sockets)
    on_import("subprocess", lambda module: watch(module.Popen, "__init__", _reaches_out))
    for _name in ("system", "execv", "execve", "posix_spawn", "posix_spawnp"):
        watch(os, _name, _reaches_out)
    for _name in _OTHER_TRANSPORTS:
        on_import(_name, _may_meet)
