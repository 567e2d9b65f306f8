"""CPU time of the commands that only read, against a Python that imports click and sqlite3.

The home has a configuration and 20 finished jobs. A sample is five runs, by the kernel's count.
"""

import resource
import sys
from collections.abc import Iterator
from functools import partial

from harness import BIN, Bench, Result, Scratch, require

_JOBS = 20
_RUNS = 5
# With a word that each must print.
_COMMANDS = {"--version": "oarlock", "list": "succeeded", "status": "succeeded", "logs": "hello"}


def measure(bench: Bench) -> Iterator[Result]:
    scratch = bench.scratch("[queues.capped]\nmax = { jobs = 2 }\n")
    for _ in range(_JOBS):
        scratch.oarlock("run", "--", "echo", "hello")
    scratch.settle()
    baseline, *ours = bench.medians(
        partial(sample, scratch, [sys.executable, "-c", "import click, sqlite3"], ""),
        *(partial(sample, scratch, [BIN / "oarlock", c], word) for c, word in _COMMANDS.items()),
    )
    for command, milliseconds in zip(_COMMANDS, ours, strict=True):
        yield Result(f"`{command}`: CPU time", milliseconds, baseline, "click and sqlite3", 2, "ms")


def sample(scratch: Scratch, command: list[object], word: str) -> float:
    before = _children_cpu()
    for _ in range(_RUNS):
        require(word in scratch.run(*command), f"{command[-1]} did not print {word}")
    return (_children_cpu() - before) * 1000 / _RUNS


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
