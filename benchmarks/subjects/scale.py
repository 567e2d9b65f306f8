"""Time and memory at ten times the usual size, against the usual size. Linear growth is 10.

Replicas sleep. Time runs from the command until all run, and then from `stop` until all are gone.
Memory is the PSS of the controller, supervisors and replicas while they run. One round each.
"""

import contextlib
from collections.abc import Iterator

import psutil
from harness import Bench, Result, Scratch, Stopwatch, until

from oarlock import Client

_LINEAR = 12


def measure(bench: Bench) -> Iterator[Result]:
    for what, usual, large, small in (
        ("256 local replicas", "26 replicas", (1, 256), (1, 26)),
        ("1,000 live jobs", "100 jobs", (1000, 1), (100, 1)),
    ):
        ours, theirs = sample(bench.scratch(), *large), sample(bench.scratch(), *small)
        for (aspect, unit), value in ours.items():
            yield Result(f"{what}: {aspect}", value, theirs[aspect, unit], usual, _LINEAR, unit)


def sample(scratch: Scratch, jobs: int, replicas: int) -> dict[tuple[str, str], float]:
    role = f'[roles.worker]\ncommand = ["sleep", "900"]\nreplicas = {replicas}\n'
    (scratch.folder / "job.toml").write_text(role)
    with Client(scratch.home) as client:
        with Stopwatch() as starting:
            ids = scratch.oarlock("submit", *["job.toml"] * jobs).split()
            until(lambda: not client.list(statuses=["queued", "pending"], limit=1), "all to run")
        memory = pss(scratch)
        with Stopwatch() as stopping:
            scratch.oarlock("stop", *ids)
    scratch.settle()
    return {
        ("start", "s"): starting.seconds,
        ("stop", "s"): stopping.seconds,
        ("memory", "MiB"): memory,
    }


def pss(scratch: Scratch) -> float:
    total = 0
    for process in scratch.processes():
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / (1 << 20)
