"""Broken guarantees among processes, after 2,000 kills of commands, controllers and supervisors.

It is the round of tests/support/chaos.py, and takes minutes. Set CHAOS_SEED for another round.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from harness import Bench, Result, require

sys.path.append(str(Path(__file__).parents[2] / "tests/support"))

from chaos import Round
from scratch import Scratch

SEED = int(os.environ.get("CHAOS_SEED", "0"))
KILLS = 2000


def measure(bench: Bench) -> Iterator[Result]:
    with contextlib.closing(enter_home(bench)) as oarlock:
        chaos = Round(oarlock, SEED)
        yield result("processes", chaos, chaos.run(kills=KILLS))


def enter_home(bench: Bench) -> Scratch:
    """The round's own client starts controllers, so this process takes the home's environment."""
    warnings.simplefilter("ignore")
    home = bench.scratch()
    os.environ.clear()
    os.environ.update(home.env)
    oarlock = Scratch(home.folder)
    bench.enter_context(contextlib.chdir(oarlock.folder))
    return oarlock


def result(among: str, chaos: Round, violations: list[str]) -> Result:
    counts = f"{len(chaos.jobs)} jobs, {chaos.audit.starts} replicas, kills {dict(chaos.kills)}"
    print(f"\n{among}: {counts}", *violations, sep="\n", file=sys.stderr)
    print_events(chaos, violations)
    require(chaos.audit.shortfalls and chaos.audit.refusals, "no job waited, or none was refused")
    return Result(
        f"Broken guarantees, {among}", len(violations), chaos.kills.total(), "kills", 0, ""
    )


def print_events(chaos: Round, violations: list[str]) -> None:
    """Of the jobs that they name, since the home is about to go and a round cannot be replayed."""
    for job in chaos.jobs:
        if any(job.id in violation for violation in violations):
            print(f"\nEvents of {job.id}:", file=sys.stderr)
            for event in chaos.oarlock.client.events(job.id):
                line = f"{event.time:.2f} attempt {event.attempt} {event.type} {event.message}"
                print(line, file=sys.stderr)
