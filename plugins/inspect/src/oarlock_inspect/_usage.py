"""Samples what replicas use now: cores, bytes and GPUs."""

import contextlib
import re
import shlex
from collections.abc import Sequence
from typing import Any

from oarlock import Job, ReplicaState, RuntimeClient
from oarlock_inspect import _scripts

_SECONDS = 20.0
_TICKS = 100  # Linux fixes this for /proc


def sample(
    runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState], *, only_gpus: bool = False
) -> list[dict[str, Any]]:
    """A figure that is not known is None, and `problem` then says why."""
    counts = {one.name: job.spec.roles[one.role].resources.gpu for one in replicas}
    script = _scripts.USAGE * (not only_gpus) + _scripts.GPUS * any(counts.values())
    # A sample may outlast its replica by a moment, and must not pass for a process of the job.
    script = (
        f"unset OARLOCK_JOB_ID OARLOCK_ROLE OARLOCK_INDEX; exec /bin/sh -c {shlex.quote(script)}"
    )
    printed = runtime.run_in_pods(job, [*counts], script, _SECONDS)
    rows = []
    for replica in replicas:
        text = printed[replica.name]
        row = {"role": replica.role, "index": replica.index, "cpu": None, "memory": None}
        if not isinstance(text, str):
            rows.append({**row, "gpus": [], "problem": str(text)})
            continue
        gpus = _gpus(text) if counts[replica.name] else []
        blind = "nvidia-smi does not show its GPUs" if counts[replica.name] and not gpus else ""
        rows.append({**row, **_processes(text), "gpus": gpus, "problem": blind})
    return rows


def _values(text: str, key: str) -> list[str]:
    return re.findall(rf"^@{key} (.*)$", text, re.MULTILINE)


def _processes(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):
        (began, before), (ended, after) = map(_ticks, text.split("@time ")[1:])
        memory = sum(map(int, _values(text, "memory"))) * 1024
        cores = (after - before) / _TICKS / (ended - began)
        # A process that ended meanwhile took its figures with it, which is not the same as no use.
        if memory:
            return {"cpu": round(cores, 2) if cores >= 0 else None, "memory": memory}
    return {}


def _ticks(text: str) -> tuple[float, int]:
    """With those of children that have ended, so that short-lived ones count too."""
    stats = (line.rpartition(") ")[2].split() for line in _values(text, "process"))
    return float(text.split()[0]), sum(int(ticks) for stat in stats for ticks in stat[11:15])


def _gpus(text: str) -> list[dict[str, Any]]:
    """Those that the replica may use. nvidia-smi itself ignores CUDA_VISIBLE_DEVICES."""
    rows = [[cell.strip() for cell in line.split(",")] for line in _values(text, "gpu")]
    rows = [row for row in rows if len(row) == 5 and row[0].isdigit()]
    wanted = [word.strip() for word in "".join(_values(text, "visible")).split(",")]
    if wanted != ["all"]:
        rows = [row for word in wanted for row in rows if _is_named(row, word)]
    return [
        {
            "index": int(index),
            "utilization": int(busy) if busy.isdigit() else None,
            "memory": int(used) << 20 if used.isdigit() else None,
            "memory_total": int(total) << 20 if total.isdigit() else None,
        }
        for index, _, busy, used, total in rows
    ]


def _is_named(row: Sequence[str], word: str) -> bool:
    return word == row[0] or (word.startswith("GPU-") and row[1].startswith(word))
