"""Finds the processes that train, among the launchers and helpers of a replica."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from oarlock_inspect import _places
from oarlock_inspect._stacks import Process

_LAUNCHERS = re.compile(
    r"torch/distributed/(run|launch)\.py|torch/multiprocessing/spawn\.py:(join|start_processes)"
    r"|accelerate/commands/|deepspeed/launcher/|paddle/distributed/(launch/|spawn\.py:join)"
    r"|fabric/cli\.py|start_ranks\.py"
)
_WAITS = re.compile(r"/subprocess\.py:(wait|communicate)$|/multiprocessing/process\.py:join$")
_HELPERS = re.compile(r"multiprocessing[./](resource_tracker|forkserver)|_inductor/compile_worker")


def visible(processes: Sequence[Process]) -> list[Process]:
    """Without Oarlock's own, and those that ignore its start-up code only to start others."""
    parents = {process.parent for process in processes if process.python}
    return [
        process
        for process in processes
        if not process.name.startswith("oarlock")
        and "start_ranks.py" not in process.command
        and (process.samples or process.ready or process.pid not in parents)
    ]


def ranks_of(processes: Sequence[Process], scripts: Collection[str]) -> list[Process]:
    """Of one replica. A process counts with its parent, unless it has a rank of its own.

    `scripts` are those that are known to train, since some process waits in a collective there.
    """
    children: dict[int, list[Process]] = defaultdict(list)
    pids, shown = {one.pid for one in processes}, {one.pid for one in visible(processes)}
    for process in processes:
        children[process.parent if process.parent in pids else 0].append(process)

    def walk(process: Process, above: Process | None) -> list[Process]:
        def below(parent: Process | None) -> list[Process]:
            return [rank for child in children[process.pid] for rank in walk(child, parent)]

        new = above is None or identity(process) not in (identity(above), (None, None))
        if not (new and process.python and process.pid in shown) or _only_serves(process):
            return below(above)
        started = below(None) if _waits_for_a_child(process) else []
        if any(_places.collective(one.stack) or script(one) in scripts for one in started):
            return started
        return [process, *below(process)]

    found = [rank for root in children[0] for rank in walk(root, None)]
    # A Python beside the ranks, such as TensorBoard, has no number, or has only inherited one.
    found = [rank for rank in found if rank.rank is not None] or found
    training = {identity(rank) for rank in found if script(rank) in scripts}
    return [rank for rank in found if script(rank) in scripts or identity(rank) not in training]


def identity(process: Process) -> tuple[int | None, int | None]:
    return process.rank, process.local_rank


def script(process: Process) -> str:
    files = (frame.file for frame in reversed(process.stack))
    return next((file for file in files if "runpy" not in file), "")


def _waits_for_a_child(process: Process) -> bool:
    return any(_WAITS.search(f"{frame.file}:{frame.function}") for frame in process.stack[:6])


def _only_serves(process: Process) -> bool:
    places = [f"{frame.file}:{frame.function}" for frame in process.stack]
    # A forked rank still has its launcher's frames below its own.
    started = any(place.endswith("multiprocessing/process.py:_bootstrap") for place in places)
    return not started and bool(
        any(map(_LAUNCHERS.search, places)) or _HELPERS.search(process.command)
    )
