"""`list` with 50 more small plugins installed, against the first-party ones alone.

Both homes hold one finished job. The plugins are real distributions on PYTHONPATH.
"""

from collections.abc import Iterator
from functools import partial

from harness import Bench, Result, Scratch, Stopwatch, require

_PLUGINS = 50
_SOURCE = """
import oarlock

class Small(oarlock.ReplicatedJob):
    framework = "{name}"
    roles = {{"worker": oarlock.Role(ports=["rpc"])}}

oarlock_jobs = oarlock.hookimpl(lambda: [Small])
"""


def measure(bench: Bench) -> Iterator[Result]:
    crowded, plain = bench.scratch(), bench.scratch()
    site = crowded.folder / "site"
    for name in (f"small{number}" for number in range(_PLUGINS)):
        (info := site / f"{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[oarlock]\n{name} = {name}\n")
        (site / f"{name}.py").write_text(_SOURCE.format(name=name))
    crowded.env["PYTHONPATH"] = str(site)
    loaded = [sum(not p["error"] for p in s.json("plugins")) for s in (crowded, plain)]
    require(loaded[0] == loaded[1] + _PLUGINS, "the plugins did not load")
    for scratch in (crowded, plain):
        scratch.oarlock("run", "--", "true")
        scratch.settle()
    ours, theirs = bench.medians(partial(sample, crowded), partial(sample, plain))
    yield Result(f"`list` with {_PLUGINS} more plugins", ours, theirs, "first-party alone", 1.3)


def sample(scratch: Scratch) -> float:
    with Stopwatch() as watch:
        scratch.oarlock("list")
    return watch.seconds
