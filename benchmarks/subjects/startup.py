"""8 no-op ranks from command to exit, with no controller running, against torchrun."""

import sys
from collections.abc import Iterator

from harness import BIN, Bench, Result, Stopwatch, require
from subjects._launchers import RANKS, Launcher, oarlock, torchrun

# One byte each, to show that every rank ran.
_RANK = "with open('ran', 'a') as file: file.write('.')\n"


def _one_replica(script: str) -> list[object]:
    return [BIN / "oarlock", "run", "--processes", RANKS, "--", sys.executable, script]


def measure(bench: Bench) -> Iterator[Result]:
    scratch = bench.scratch()
    (scratch.folder / "noop.py").write_text(_RANK)
    ran = scratch.folder / "ran"

    def sample(launcher: Launcher) -> float:
        command = launcher("noop.py")
        with Stopwatch() as watch:
            scratch.run(*command)
        require(ran.stat().st_size == RANKS, "not every rank ran once")
        ran.unlink()
        scratch.settle()
        return watch.seconds

    *ours, theirs = bench.medians(
        lambda: sample(oarlock), lambda: sample(_one_replica), lambda: sample(torchrun)
    )
    for flag, seconds in zip(("-n", "--processes"), ours, strict=True):
        name = f"{RANKS} no-op ranks with {flag}, command to exit"
        yield Result(name, seconds, theirs, "torchrun", at_most=1 / 5)
