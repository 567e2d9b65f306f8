"""Broken guarantees among pods, after 2,000 kills and a minute without the API server.

The kills include two of the three nodes, in turns. Placement is the gang scheduler.
Set CHAOS_SEED for another round.
"""

import contextlib
import os
import time
from collections.abc import Iterator

from harness import Bench, Result
from subjects.chaos import KILLS, SEED, Round, enter_home, result

_OUTAGE_SECONDS = 60


def measure(bench: Bench) -> Iterator[Result]:
    from lab import Lab, api_server_down  # on the path that `chaos` adds

    def outage() -> None:
        with api_server_down():
            time.sleep(_OUTAGE_SECONDS)

    oarlock = enter_home(bench)
    with contextlib.closing(Lab(oarlock, f"chaos-{os.getpid()}")) as lab:
        chaos = Round(oarlock, SEED, lab, failing=("lab2", "lab3"))
        yield result("pods", chaos, chaos.run(kills=KILLS, halfway=outage))
