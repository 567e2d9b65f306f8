"""PSS of all the processes that look after 8 ranks, against torchrun's. Linux only."""

import time
from collections.abc import Iterator

from harness import Bench, Result, require
from subjects._launchers import RANKS, Launcher, oarlock, torchrun, waiting_ranks


def measure(bench: Bench) -> Iterator[Result]:
    scratch = bench.scratch()

    def sample(launcher: Launcher) -> float:
        with waiting_ranks(scratch, launcher) as (command, ranks):
            time.sleep(3)  # past start-up, and past the controller's first resync
            overhead = [process for process in scratch.processes() if process not in ranks]
            expected = {command.process.pid, *(rank.ppid() for rank in ranks)}
            if launcher is oarlock:
                expected.add(int((scratch.home / "driver.lock").read_text()))
            require(expected <= {process.pid for process in overhead}, "a process went uncounted")
            return sum(process.memory_full_info().pss for process in overhead) / 2**20

    ours, theirs = bench.medians(lambda: sample(oarlock), lambda: sample(torchrun))
    what = f"PSS of `run`, controller and supervisors, {RANKS} ranks"
    yield Result(what, ours, theirs, "torchrun", at_most=0.6, unit="MiB")
