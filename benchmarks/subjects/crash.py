"""From one of 8 ranks crashing to the launcher's exit, against torchrun."""

import random
import signal
import time
from collections.abc import Iterator

from harness import Bench, Result, Stopwatch, require
from subjects._launchers import Launcher, oarlock, torchrun, waiting_ranks


def measure(bench: Bench) -> Iterator[Result]:
    scratch, chance = bench.scratch(), random.Random(0)

    def sample(launcher: Launcher) -> float:
        with waiting_ranks(scratch, launcher) as (command, ranks):
            # Both launchers poll: let them slow to their idle pace, and crash at any phase of it.
            time.sleep(chance.uniform(2, 3))
            victim = chance.choice(ranks)
            with Stopwatch() as watch:
                victim.send_signal(signal.SIGUSR1)
                command.finish(status=1)
            require(not any(rank.is_running() for rank in ranks), "a rank outlived its launcher")
        return watch.seconds

    ours, theirs = bench.medians(lambda: sample(oarlock), lambda: sample(torchrun))
    yield Result("A rank's crash to exit", ours, theirs, "torchrun", at_most=1)
