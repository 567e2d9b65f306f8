"""The CPU time of a controller whose jobs all sleep, against one core."""

import time
from collections.abc import Iterator

import psutil
from harness import Bench, Result, Scratch, Stopwatch, require, until

# One window that spans several resyncs. A median of short ones would leave the resyncs out.
_WINDOW_SECONDS = 90
_JOB = '[roles.worker]\ncommand = ["sleep", "900"]\n'


def measure(bench: Bench) -> Iterator[Result]:
    homes = {count: bench.scratch() for count in (1, 100)}
    controllers = {count: start(scratch, count) for count, scratch in homes.items()}
    with Stopwatch() as watch:
        before = {count: cpu_seconds(controller) for count, controller in controllers.items()}
        time.sleep(_WINDOW_SECONDS)
        used = {
            count: cpu_seconds(controller) - before[count]
            for count, controller in controllers.items()
        }
    for count, scratch in homes.items():
        require(controllers[count].status() != psutil.STATUS_ZOMBIE, "the controller died")
        require(running(scratch) == count, "a job ended")
        what = f"Controller's CPU time, {count} sleeping job{'s' * (count > 1)}"
        yield Result(what, used[count], watch.seconds, "one core", at_most=0.01)


def start(scratch: Scratch, count: int) -> psutil.Process:
    """The controller, once `count` jobs run."""
    (scratch.folder / "sleep.toml").write_text(_JOB)
    scratch.oarlock("submit", *["sleep.toml"] * count)
    until(lambda: running(scratch) == count, f"{count} jobs to run")
    return psutil.Process(int((scratch.home / "driver.lock").read_text()))


def running(scratch: Scratch) -> int:
    return sum(job["status"] == "running" for job in scratch.json("list"))


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system
