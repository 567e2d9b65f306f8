"""200 no-op jobs through a queue with 2 slots, submission included, against `xargs -P2`."""

import json
import sys
from collections.abc import Iterator

from harness import Bench, Result, Stopwatch, require
from subjects._xargs import NOOP, baseline

_JOBS = 200
_CONFIG = """
runtimes.local.capacity = { cpu = 64 }
queues.two.max = { cpu = 2 }
"""
_CLIENT = f"""
import oarlock
with oarlock.Client() as client:
    for job in [client.submit("noop.json") for _ in range({_JOBS})]:
        print(client.wait(job.id).status)
"""


def measure(bench: Bench) -> Iterator[Result]:
    scratch = bench.scratch(_CONFIG)
    job = {"queue": "two", "roles": {"worker": {"command": NOOP, "resources": {"cpu": 1}}}}
    (scratch.folder / "noop.json").write_text(json.dumps(job))
    xargs = baseline(scratch, _JOBS)

    def command_line() -> float:
        with Stopwatch() as watch:
            ids = scratch.oarlock("submit", *["noop.json"] * _JOBS).split()
            scratch.oarlock("wait", *ids)
        require(len(set(ids)) == _JOBS, "not every job was stored")
        scratch.settle()
        return watch.seconds

    def python_client() -> float:
        with Stopwatch() as watch:
            verdicts = scratch.run(sys.executable, "-c", _CLIENT).split()
        require(verdicts == ["succeeded"] * _JOBS, "not every job succeeded")
        scratch.settle()
        return watch.seconds

    at_once, one_by_one, theirs = bench.medians(command_line, python_client, xargs)
    for how, ours in (("one `submit`", at_once), ("`Client.submit` each", one_by_one)):
        yield Result(f"{_JOBS} no-op jobs, 2 slots, {how}", ours, theirs, "xargs -P2", at_most=4)
