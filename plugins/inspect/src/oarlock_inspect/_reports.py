"""Takes a job's stacks, and keeps those of a stall. A report is in JSON's types."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oarlock import Job, ReplicaState, RuntimeClient
from oarlock_inspect import _scripts, _verdicts
from oarlock_inspect._ranks import visible
from oarlock_inspect._stacks import Process, Stack, parse

_SECONDS = 30.0
_FILE = "stacks.json"


def look(
    runtime: RuntimeClient, job: Job, replicas: Sequence[str], *, stacks: bool
) -> dict[str, Sequence[Process] | str]:
    """Each replica's processes, or why they are not known."""
    script = f"deep={'yes' * stacks}\n{_scripts.STACKS}"
    printed = runtime.run_in_pods(job, replicas, script, _SECONDS)
    return {
        name: parse(name, text) if isinstance(text, str) else str(text)
        for name, text in printed.items()
    }


def take(runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState]) -> dict[str, Any]:
    running = [replica.name for replica in replicas if replica.status == "running"]
    seen = look(runtime, job, running, stacks=True)
    ranks = _verdicts.gang(job.spec, replicas, seen)
    verdict = _verdicts.judge(ranks)
    names = {id(rank.process): rank.name for rank in ranks}
    blamed = {id(rank.process) for rank in verdict.blamed}
    groups: dict[tuple[bool, Stack, str], list[Process]] = defaultdict(list)
    for processes in seen.values():
        for one in () if isinstance(processes, str) else visible(processes):
            if one.python:
                problem = "" if one.stack else _verdicts.no_stack(one)
                groups[id(one) in names, one.stack, problem].append(one)

    def order(key: tuple[bool, Stack, str]) -> tuple[bool, bool, int]:
        return blamed.isdisjoint(map(id, groups[key])), not key[0], len(groups[key])

    return {
        "job": job.id,
        "attempt": job.attempt,
        "time": time.time(),
        "verdict": verdict.text,
        "blamed": [rank.name for rank in verdict.blamed],
        "groups": [_group(groups[key], key[2], names) for key in sorted(groups, key=order)],
        "unreached": {name: why for name, why in seen.items() if isinstance(why, str)},
    }


def _group(processes: Sequence[Process], problem: str, names: dict[int, str]) -> dict[str, Any]:
    def frames(stack: Stack) -> list[dict[str, Any]]:
        return [frame._asdict() for frame in reversed(stack)]

    threads = dict.fromkeys(thread for process in processes for thread in process.threads)
    return {
        "processes": [
            {
                "name": names.get(id(one), f"a helper in {one.replica}"),
                **{key: getattr(one, key) for key in ("replica", "pid", "rank", "command")},
            }
            for one in processes
        ],
        "frames": frames(processes[0].stack),
        "threads": [*map(frames, threads)],
        "problem": problem,
    }


def keep(job: Job, report: dict[str, Any]) -> None:
    path = job.replica_folder(_FILE)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(report))
        path.with_suffix(".partial").rename(path)
    except OSError:
        pass  # on a full disk, the verdict is still worth having


def kept(job: Job) -> dict[str, Any] | None:
    try:
        return dict(json.loads(job.replica_folder(_FILE).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def stalls(job: Job) -> list[int]:
    attempts = (replace(job, attempt=number) for number in range(1, job.attempt + 1))
    return [one.attempt for one in attempts if one.replica_folder(_FILE).exists()]
