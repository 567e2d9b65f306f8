"""200 small calls through `Executor.map`, 2 at once, against submitit's `LocalExecutor`."""

import sys
from collections.abc import Iterator

from harness import Bench, Result, Stopwatch, require

_CALLS = 200
_OURS = f"""
from oarlock_experiments import Executor
with Executor(max_parallel=2) as executor:
    print(sum(executor.map(lambda n: n * n, range({_CALLS}))))
"""
# LocalExecutor has no limit of its own, so two threads each keep one call going. Its `result()`
# looks once a second, and `submit` keeps calls 0.2 s apart. Neither pause is measured here.
_THEIRS = f"""
import concurrent.futures, submitit
def call(n):
    executor = submitit.LocalExecutor("submitit")
    executor._throttling = 0
    job = executor.submit(lambda n: n * n, n)
    job._process.wait()
    return job.result()
with concurrent.futures.ThreadPoolExecutor(2) as threads:
    print(sum(threads.map(call, range({_CALLS}))))
"""


def measure(bench: Bench) -> Iterator[Result]:
    scratch = bench.scratch()

    def timed(program: str) -> float:
        with Stopwatch() as watch:
            total = int(scratch.run(sys.executable, "-c", program))
        require(total == sum(n * n for n in range(_CALLS)), "the results are wrong")
        scratch.settle()
        return watch.seconds

    ours, theirs = bench.medians(lambda: timed(_OURS), lambda: timed(_THEIRS))
    what = f"{_CALLS} small calls, 2 at once, `Executor.map`"
    yield Result(what, ours, theirs, "submitit's LocalExecutor", at_most=0.5)
