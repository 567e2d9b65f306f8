"""`status` and `list` in a home with 100,000 finished jobs, against one with none.

Each home also has the job that `status` asks about. It is the oldest, and is asked for by name.
"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from harness import BIN, Bench, Result, Scratch, Stopwatch, require

from oarlock._host.home import Home
from oarlock._host.store.store import Store

_FINISHED = 100_000
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(bench: Bench) -> Iterator[Result]:
    full, empty = bench.scratch(), bench.scratch()
    for scratch in (full, empty):
        scratch.oarlock("run", "--name", "probe", "--", "true")
        scratch.settle()
    add_history(Home(full.home))
    require(full.json("list")[0]["name"] == f"old-{_FINISHED}", "the history is not listed")
    for command in (["status", "probe"], ["list"]):
        ours, theirs = bench.medians(
            partial(sample, full, command), partial(sample, empty, command)
        )
        what = f"`{command[0]}` with {_FINISHED:,} finished jobs"
        yield Result(what, ours, theirs, "with none", at_most=1.5)
    what = f"`list` with {_FINISHED:,} finished jobs: peak memory"
    yield Result(what, peak(full), peak(empty), "with none", 1.5, "MiB")


def peak(scratch: Scratch) -> float:
    """Through a small parent, since a child's peak starts at its parent's size."""
    return int(scratch.run(sys.executable, "-c", _PEAK, BIN / "oarlock", "list")) / 1024


def sample(scratch: Scratch, command: list[str]) -> float:
    with Stopwatch() as watch:
        output = scratch.oarlock(*command)
    require("succeeded" in output, f"unexpected output: {output}")
    return watch.seconds


def add_history(home: Home) -> None:
    """Copies of a job that really ran: its record, attempt and events, and an empty folder."""
    with contextlib.closing(Store(home.database)) as store, store.transaction():
        store.query("PRAGMA cache_size = -1000000")  # so the one transaction stays in memory
        job = store.find("probe")
        attempt, events = store.attempt(job.id, 1), store.events.read(job=job.id)
        require(attempt and events, "the probe left no attempt or no events")
        for number in range(1, _FINISHED + 1):
            name = f"old-{number}"
            spec = job.spec.model_copy(update={"name": name})
            copy = store.insert(replace(job, id=f"{name}-id", spec=spec), {})
            store.add_attempt(copy.id, attempt)
            for event in events:
                store.events.add(replace(event, job=copy.id))
            home.job_folder(copy.id).mkdir()
        store.query("DELETE FROM environments")  # finished jobs have none
