"""8 no-op ranks from command to exit, with no controller running, against torchrun."""

from collections.abc import Iterator

from harness import Bench, Result, Stopwatch, require
from subjects._launchers import RANKS, Launcher, oarlock, torchrun

# One byte each, to show that every rank ran.
_RANK = "with open('ran', 'a') as file: file.write('.')\n"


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

    ours, theirs = bench.medians(lambda: sample(oarlock), lambda: sample(torchrun))
    yield Result(f"{RANKS} no-op ranks, command to exit", ours, theirs, "torchrun", at_most=1 / 3.5)
