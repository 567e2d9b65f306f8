"""Broken guarantees on Slurm, after 2,000 kills of our processes at both ends, and of connections.

Set CHAOS_SEED for another round.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from harness import Bench, Result
from subjects.chaos import KILLS, SEED, enter_home, result


def measure(bench: Bench) -> Iterator[Result]:
    from chaos_slurm import SlurmRound  # on the path that `chaos` adds
    from slurm_lab import SlurmLab

    tempfile.tempdir = os.environ["LAB_HOME"]  # where the nodes see the round's folder
    oarlock = enter_home(bench)
    oarlock.folder.parent.chmod(0o755)
    with contextlib.closing(SlurmLab(oarlock)) as lab:
        chaos = SlurmRound(oarlock, SEED, lab)
        yield result("Slurm", chaos, chaos.run(kills=KILLS))
