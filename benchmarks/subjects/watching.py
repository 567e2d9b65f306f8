"""The CPU time of all that watches 8 ranks which hold GPUs and have helpers, against one core.

It counts the controller, the supervisors and the ranks, which import torch and then sleep. The
GPUs are sampled at the usual pace, from a stand-in for nvidia-smi.
"""

import time
from collections.abc import Iterator

from harness import Bench, Result, Stopwatch, require, until
from subjects.idle import cpu_seconds

_WINDOW_SECONDS = 130
_RANKS = 8
_RANK = """\
import os, time, torch
if os.fork():
    open(f"ready-{os.getpid()}", "x").close()
time.sleep(900)
"""
_TOOL = """\
#!/bin/sh
case $1 in *utilization*) touch {folder}/sampled; for n in 0 1 2 3 4 5 6 7; do
  echo "$n, GPU-$n, 0, 0, 81920"
done ;; esac
"""


def measure(bench: Bench) -> Iterator[Result]:
    scratch = bench.scratch(f"[runtimes.local]\ncapacity = {{ gpu = {_RANKS} }}")
    (scratch.folder / "rank.py").write_text(_RANK)
    (tool := scratch.folder / "nvidia-smi").write_text(_TOOL.format(folder=scratch.folder))
    tool.chmod(0o755)
    scratch.env["PATH"] = f"{scratch.folder}:{scratch.env['PATH']}"
    scratch.oarlock("submit", "-f", "pytorch", "-n", _RANKS, "--gpu", 1, "rank.py")
    until(lambda: len([*scratch.folder.glob("ready-*")]) == _RANKS, "the ranks to start")
    processes = scratch.processes()
    with Stopwatch() as watch:
        before = sum(map(cpu_seconds, processes))
        time.sleep(_WINDOW_SECONDS)
        used = sum(map(cpu_seconds, processes)) - before
    require((scratch.folder / "sampled").exists(), "the GPUs were not sampled")
    what = f"CPU time of watching {_RANKS} ranks"
    yield Result(what, used, watch.seconds, "one core", at_most=0.01)
