"""Finds the processes that train, among the launchers and helpers of a replica."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from oarlock_inspect._stacks import Process

_LAUNCHERS = re.compile(
    r"torch/distributed/(run|launch)\.py|torch/multiprocessing/spawn\.py:(join|start_processes)"
    r"|accelerate/commands/|deepspeed/launcher/|paddle/distributed/(launch/|spawn\.py:join)"
    r"|fabric/cli\.py|start_ranks\.py"
)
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


def ranks_of(processes: Sequence[Process]) -> list[Process]:
    """Of one replica. A process counts with its parent, unless it has a rank of its own."""
    children: dict[int, list[Process]] = defaultdict(list)
    pids, shown = {one.pid for one in processes}, {one.pid for one in visible(processes)}
    for process in processes:
        children[process.parent if process.parent in pids else 0].append(process)

    def walk(process: Process, above: Process | None) -> Iterator[Process]:
        new = above is None or _identity(process) not in (_identity(above), (None, None))
        trains = new and process.python and process.pid in shown and not _only_serves(process)
        if trains:
            yield process
        for child in children[process.pid]:
            yield from walk(child, process if trains else above)

    found = [rank for root in children[0] for rank in walk(root, None)]
    # Beside numbered ranks, a Python with no number is something else, such as a log's reader.
    return [rank for rank in found if rank.rank is not None] or found


def _identity(process: Process) -> tuple[int | None, int | None]:
    return process.rank, process.local_rank


def _only_serves(process: Process) -> bool:
    places = [f"{frame.file}:{frame.function}" for frame in process.stack]
    # A forked rank still has its launcher's frames below its own.
    started = any(place.endswith("multiprocessing/process.py:_bootstrap") for place in places)
    return not started and bool(
        any(map(_LAUNCHERS.search, places)) or _HELPERS.search(process.command)
    )
