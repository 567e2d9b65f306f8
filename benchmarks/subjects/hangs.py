"""Wrong verdicts on 20 hangs and 20 healthy but quiet runs, of 4 ranks that all-reduce over gloo.

Each is ended by `stall_timeout`. The kinds take turns, with random ranks, as replicas and as
the processes of one replica. A verdict is right if it blames the hung rank alone, or nobody.
"""

import itertools
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import BIN, Bench, Result, require

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import hanging_ranks

_RUNS = 20
_RANKS = 4


def measure(bench: Bench) -> Iterator[Result]:
    scratch, chance = bench.scratch(), random.Random(0)

    def is_wrong(kind: str, flag: str) -> bool:
        odd = chance.randrange(_RANKS)
        flags = ("-f", "pytorch", flag, _RANKS, "--stall-timeout", "5s", "--grace-period", "1s")
        scratch.start(BIN / "oarlock", "run", *flags, hanging_ranks.__file__, kind, odd).finish(1)
        job = scratch.json("status")
        report = scratch.json("stack", job["id"])
        require(report["verdict"] and report["verdict"] in job["reason"], job["reason"])
        print(f"{kind} {odd}: {report['verdict']}", file=sys.stderr)
        name = f"worker-{odd}" if flag == "-n" else f"rank {odd} of worker-0"
        return report["blamed"] != [name] * (kind in hanging_ranks.HANGS)

    for what, kinds in (("hangs", hanging_ranks.HANGS), ("quiet runs", hanging_ranks.HEALTHY)):
        cases = itertools.cycle(itertools.product(("-n", "--processes"), kinds))
        wrong = sum(is_wrong(kind, flag) for flag, kind in itertools.islice(cases, _RUNS))
        yield Result(f"Wrong verdicts on {what}", wrong, _RUNS, "runs", at_most=0, unit="")
