"""Sweeps: 200 no-op points against `xargs -P2`, and 10,000 waiting points against fewer.

The 200 go through one `run`, with their snapshot. The waiting points are held by `max_parallel`
behind one that sleeps, so a controller is running while `list` and `status` are measured.
"""

import sys
from collections.abc import Iterator
from functools import partial

from harness import BIN, Bench, Result, Scratch, Stopwatch, require
from subjects._xargs import NOOP, baseline

_POINTS = 200
_MANY = 10_000
# Through a small parent, since a child's peak starts at its parent's size.
_PEAK = """
import os, subprocess, sys
process = subprocess.Popen(sys.argv[1:])
print(os.wait4(process.pid, 0)[2].ru_maxrss)
"""


def measure(bench: Bench) -> Iterator[Result]:
    yield throughput(bench)
    yield from submission(bench)
    yield from reading(bench)


def throughput(bench: Bench) -> Result:
    scratch = bench.scratch()
    xargs = baseline(scratch, _POINTS)

    def ours() -> float:
        with Stopwatch() as watch:
            scratch.oarlock("run", "--grid", f"n=1..{_POINTS}", "--max-parallel", 2, *NOOP, "{n}")
        counts = scratch.json("status")["counts"]
        require(counts == {"succeeded": _POINTS}, f"the sweep ended with {counts}")
        scratch.settle()
        return watch.seconds

    return Result(f"{_POINTS} no-op points, 2 slots", *bench.medians(ours, xargs), "xargs -P2", 2)


def submit(scratch: Scratch, points: int) -> float:
    """The command's peak memory, in MiB."""
    flags = ["--name", "tune", "--grid", f"n=1..{points}", "--max-parallel", 1]
    command = [BIN / "oarlock", "submit", *flags, "sleep", "600", "{n}"]
    *ids, peak = scratch.run(sys.executable, "-c", _PEAK, *command).split()
    require(len(set(ids)) == points, "not every point was stored")
    return int(peak) / 1024


def submission(bench: Bench) -> Iterator[Result]:
    peaks = {}

    def sample(points: int) -> float:
        scratch = bench.scratch()
        with Stopwatch() as watch:
            peaks[points] = submit(scratch, points)
        scratch.kill()
        return watch.seconds

    many, few = bench.medians(partial(sample, _MANY), partial(sample, _MANY // 10))
    what, against = f"Submitting {_MANY:,} points", f"{_MANY // 10:,} points"
    yield Result(what, many, few, against, 12)
    yield Result(f"{what}: peak memory", peaks[_MANY], peaks[_MANY // 10], against, 12, "MiB")


def reading(bench: Bench) -> Iterator[Result]:
    full, idle = bench.scratch(), bench.scratch()
    submit(full, _MANY)
    idle.oarlock("run", "--name", "tune", "true")
    idle.settle()

    def sample(scratch: Scratch, *command: str) -> float:
        with Stopwatch() as watch:
            output = scratch.oarlock(*command)
        require(("queued" if scratch is full else "succeeded") in output, output)
        return watch.seconds

    for what, ours, theirs in (
        ("`list`", ["list"], ["list"]),
        ("`status` of the sweep", ["status", "tune"], ["status", "tune"]),
        ("`status` of its last point", ["status", f"tune-{_MANY - 1}"], ["status", "tune"]),
    ):
        times = bench.medians(partial(sample, full, *ours), partial(sample, idle, *theirs))
        yield Result(f"{what} while {_MANY:,} points wait", *times, "an idle home", 1.5)
