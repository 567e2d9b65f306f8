"""Chooses a step's nodes and GPUs, beside the steps that are running."""

import contextlib
import fcntl
import os
import re
import time
from typing import Any

from . import hosts, job
from .arguments import Arguments
from .job import RefusedError

_UNAVAILABLE = "Unable to create step: Requested node configuration is not available"
# In the file of locks, each node has a stretch for its CPUs and one for its GPUs.
_STRETCH = 1 << 20


class Share:
    """A step's part of one node: the numbers of its `tasks`, and the indexes of its `gpus`."""

    def __init__(self, index: int, gpus: "list[int]") -> None:
        self.index, self.gpus = index, gpus
        self.tasks: list[int] = []


class Layout:
    """The step holds its CPUs, and the GPUs that it asked for, until this process ends."""

    def __init__(self, arguments: Arguments, about: Any) -> None:
        self._arguments, self._about = arguments, about
        self.names = hosts.nodes()
        self._choose_size()
        self._choose_gpus()
        self._locks = os.open(job.state_file("steps"), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        told = False
        while not self._try_to_place():
            if not (told or "quiet" in arguments.given):
                job.say("srun: step creation temporarily disabled, retrying (nodes are busy)")
            told = True
            time.sleep(0.2)

    def _indexes(self, option: str) -> "list[int]":
        text = self._arguments.values.get(option, "")
        if "/" in text:
            with open(text) as file:
                text = file.read()
        named = hosts.expand(text)
        known = {
            name.partition(".")[0]: n for n, name in enumerate(self.names) if name[0].isalpha()
        }
        known.update({name: n for n, name in enumerate(self.names)})  # Open MPI drops the domain
        unknown = [name for name in named if name not in known]
        if unknown and option == "nodelist":
            raise RefusedError(f"{_UNAVAILABLE}: this job has no node {unknown[0]}")
        return sorted({known[name] for name in named if name in known})

    def _choose_size(self) -> None:
        arguments, given = self._arguments, self._arguments.given
        self._required, excluded = self._indexes("nodelist"), self._indexes("exclude")
        first = arguments.number("relative", least=0) or 0
        self._usable = [n for n in range(first, len(self.names)) if n not in excluded]
        count = arguments.number("nodes") or len(self.names)
        if "nodes" not in given:
            count = min(count, len(self._usable))
        count = max(count, len(self._required))
        tasks, each = arguments.number("ntasks"), arguments.number("ntasks-per-node")
        if "ntasks-per-gpu" in given and "ntasks" not in given:
            each, tasks = (arguments.number("ntasks-per-gpu") or 1) * self._about["gpus"], None
        if "ntasks-per-node" in given and "ntasks" not in given:
            tasks = None
        self.size = tasks or count * (each or 1)
        if "ntasks-per-node" in given and each and "nodes" not in given:
            count = min(count, max(-(-self.size // each), len(self._required)))
        self._count = min(count, self.size)
        if not 0 < self._count <= len(self._usable) or not set(self._required) <= set(self._usable):
            raise RefusedError(f"{_UNAVAILABLE}: it has {len(self._usable)} nodes to choose from")
        if self._count < len(self._required):
            raise RefusedError(f"{_UNAVAILABLE}: it has fewer tasks than --nodelist has nodes")

    def _choose_gpus(self) -> None:
        """`_gpus` is what it asks of a node; None if it shares all of them."""
        arguments, given = self._arguments, self._arguments.given
        self._gpus = arguments.number("gpus-per-node", least=0)
        total = arguments.number("gpus", least=0)
        gres = re.search(r"\bgpu(?::[a-z][\w.-]*)?(?::(\d+))?(,|$)|^none$", given.get("gres", ""))
        if gres:
            self._gpus = int(gres.group(1) or gres.group() != "none")
        elif total is not None:
            self._gpus = -(-total // self._count)
        self.gpus_per_task = arguments.number("gpus-per-task", least=0) or 0
        if not self._about["gpus"]:
            if self._gpus or self.gpus_per_task:
                job.warn("srun asked for GPUs and runs without, as the job has none")
            self._gpus, self.gpus_per_task = None, 0
        elif self._gpus == 0:
            self.gpus_per_task = 0

    def _try_to_place(self) -> bool:
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1)  # one step chooses at a time
        order = [*self._required, *(n for n in self._usable if n not in self._required)]
        self.shares: list[Share] = []
        sizes, rest = {}, self.size
        for index in order:
            left = self._count - len(self.shares)
            if not left:
                break
            tasks = -(-rest // left)
            share = self._take(index, tasks)
            if share:
                self.shares.append(share)
                sizes[index], rest = tasks, rest - tasks
            elif index in self._required:
                break
        if rest:
            fcntl.lockf(self._locks, fcntl.LOCK_UN)
            return False
        self.step = os.fstat(self._locks).st_size
        os.write(self._locks, b".")
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1)
        self.shares.sort(key=lambda share: share.index)
        self._number_tasks(sizes)
        return True

    def _take(self, index: int, tasks: int) -> "Share | None":
        arguments, cpus, gpus = self._arguments, self._about["cpus"][index], self._about["gpus"]
        wanted = max(self._gpus or 0, self.gpus_per_task * tasks)
        if wanted > gpus:
            raise RefusedError(f"{_UNAVAILABLE}: it needs {wanted} GPUs of a node that has {gpus}")
        shared = list(range(gpus if self._gpus is None and not wanted else wanted))
        if arguments.is_on("overlap"):
            return Share(index, shared)
        # A job that asked for whole nodes counts on more CPUs than it has named.
        needed = min(cpus, tasks * (arguments.number("cpus-per-task") or 1))
        needed *= not {"overcommit", "oversubscribe"} & set(arguments.given)
        start = (2 * index + 1) * _STRETCH
        held = self._lock(start + _STRETCH, gpus, wanted)
        if len(held) == wanted and len(self._lock(start, cpus, needed)) == needed:
            return Share(index, held or shared)
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 2 * _STRETCH, start)
        return None

    def _lock(self, start: int, count: int, wanted: int) -> "list[int]":
        held: list[int] = []
        for number in range(count):
            with contextlib.suppress(BlockingIOError, PermissionError):
                if len(held) < wanted:
                    fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, start + number)
                    held.append(number)
        return held

    def _number_tasks(self, sizes: "dict[int, int]") -> None:
        how = re.split("[:,]", self._arguments.values.get("distribution", "block"))[0]
        if how not in ("block", "cyclic", "*"):
            raise RefusedError(f"--distribution={how} works only on Slurm")
        places = [(share, n) for share in self.shares for n in range(sizes[share.index])]
        if how == "cyclic":
            places.sort(key=lambda place: place[1])
        for number, (share, _) in enumerate(places):
            share.tasks.append(number)

    def gpus_of(self, share: Share, local: int) -> "list[int]":
        """As Slurm binds them: all of the node's, unless the task has its own."""
        bind = re.sub(r"^verbose,?", "", self._arguments.values.get("gpu-bind", ""))
        kind, _, value = bind.partition(":")
        each = int(value) if kind == "per_task" and value.isdigit() else self.gpus_per_task
        sharing = self._arguments.number("ntasks-per-gpu")
        sharing = int(value) if kind == "single" and value.isdigit() else sharing
        if kind == "none" or not share.gpus:
            return share.gpus
        if kind == "map_gpu" and re.fullmatch(r"\d+(,\d+)*", value):
            listed = value.split(",")
            return [share.gpus[int(listed[local % len(listed)]) % len(share.gpus)]]
        if kind not in ("", "per_task", "single", "closest"):
            raise RefusedError(f"--gpu-bind={bind} works only on Slurm")
        if sharing:
            return [share.gpus[local // sharing % len(share.gpus)]]
        return share.gpus[local * each : (local + 1) * each] if each else share.gpus
