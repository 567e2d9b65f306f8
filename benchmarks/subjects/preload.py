"""8 ranks that import torch and all-reduce, with `preload`, against torchrun. Linux only.

For the crash, both may restart once, and all else is at its default, `restart_backoff` too.
"""

import shutil
import sys
import time
from collections.abc import Iterator

import psutil
from harness import BIN, Bench, Command, Result, Stopwatch, require, until
from subjects._launchers import RANKS, torchrun

_RANK = """\
import os, sys, time
import torch
import torch.distributed as dist

def note(name):
    with open(f"notes/.{os.getpid()}", "w") as file:
        file.write(f"{time.monotonic()} {os.getpid()}")
    os.rename(file.name, f"notes/{name}")

def all_reduce():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()

mode, restarts = sys.argv[1], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# torchrun keeps its store, and a restarted gang would find the last one's addresses there.
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(str(restarts), store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
all_reduce()
note(f"reduced-{restarts}-{rank}")
while mode == "wait" and not os.path.exists("notes/go"):
    time.sleep(0.1)
if mode == "crash" and not restarts:
    dist.barrier()
    if rank == 3:
        time.sleep(0.5)  # until the others wait for it, and then fail with connection errors
        note("crashed")
        os.kill(os.getpid(), 9)
    all_reduce()
dist.destroy_process_group()
"""


def _oarlock(*flags: object) -> list[object]:
    job = ["-f", "pytorch", "-n", RANKS, "--preload", "torch", *flags]
    return [BIN / "oarlock", "run", *job, "--", sys.executable, "rank.py"]


def _torchrun(*flags: object) -> list[object]:
    program, *rest = torchrun("rank.py")
    return [program, *flags, *rest]


def measure(bench: Bench) -> Iterator[Result]:
    scratch = bench.scratch()
    (scratch.folder / "rank.py").write_text(_RANK)
    notes = scratch.folder / "notes"

    def start(command: list[object], mode: str) -> Command:
        scratch.settle()
        shutil.rmtree(notes, ignore_errors=True)
        notes.mkdir()
        return scratch.start(*command, mode)

    def noted(pattern: str, count: int) -> list[list[str]]:
        found = [path.read_text().split() for path in notes.glob(pattern)]
        require(len(found) == count, f"{len(found)} ranks noted {pattern}, and not {count}")
        return found

    def to_exit(command: list[object]) -> float:
        scratch.settle()
        with Stopwatch() as watch:
            start(command, "exit").finish()
        noted("reduced-0-*", RANKS)
        return watch.seconds

    def memory(command: list[object]) -> float:
        running = start(command, "wait")
        until(
            lambda: len([*notes.glob("reduced-*")]) == RANKS or running.process.poll() is not None,
            "the first all-reduce",
        )
        time.sleep(1)
        processes = scratch.processes()
        ranks = [psutil.Process(int(pid)) for _, pid in noted("reduced-0-*", RANKS)]
        above = {one for rank in ranks for one in (rank, rank.parent(), rank.parent().parent())}
        require(above - {psutil.Process()} <= {*processes}, "a process went uncounted")
        total = sum(process.memory_full_info().pss for process in processes)
        (notes / "go").touch()
        running.finish()
        return total / 2**20

    def recovery(command: list[object]) -> float:
        start(command, "crash").finish()
        last = max(float(when) for when, _ in noted("reduced-1-*", RANKS))
        return last - float(noted("crashed", 1)[0][0])

    for what, sample, flags, at_most, unit in (
        ("command to exit", to_exit, (), 1 / 3, "s"),
        ("PSS of all processes", memory, (), 1 / 2, "MiB"),
        ("a crash to the next all-reduce", recovery, ("--max-restarts", 1), 1 / 3, "s"),
    ):
        ours, theirs = bench.medians(
            lambda sample=sample, flags=flags: sample(_oarlock(*flags)),
            lambda sample=sample, flags=flags: sample(_torchrun(*flags)),
        )
        name = f"{RANKS} ranks with torch preloaded, {what}"
        yield Result(name, ours, theirs, "torchrun", at_most=at_most, unit=unit)
