"""What a held job must know of those that it waits for. Slurm's own dependency is not enough.

An allocation can end, even with code 0, while its job has not: it was suspended, or goes on in
another. So the folder `verdicts` has a record for each job that has certainly ended, and for each
place in a sweep the id of the job that now has it.
"""

import contextlib
import os
import time
from typing import Any

from . import records

_KEPT_SECONDS = 90 * 86400
_tidy_at = {"time": 0.0}


def read(root: str, job: str) -> "dict[str, Any]":
    return records.read(f"{root}/verdicts/{job}") or {}


def write(root: str, job: str, status: str, duration: "float | None", slurm_id: str = "") -> None:
    """`slurm_id` is given by its agent. Without a record, held jobs only wait for the host."""
    with contextlib.suppress(OSError):
        os.makedirs(f"{root}/verdicts", exist_ok=True)
        verdict = {"status": status, "duration": duration, "slurm_id": slurm_id}
        records.write(f"{root}/verdicts/{job}", verdict)


def open_for(plan: "dict[str, Any]") -> None:
    """The job is about to be submitted, so neither it nor its sweep has ended."""
    folder = f"{plan['root']}/verdicts"
    os.makedirs(folder, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{folder}/{plan['job']}")
    if plan["place"]:
        records.write(f"{folder}/{plan['place']}", plan["job"])
    if time.monotonic() > _tidy_at["time"]:
        _tidy_at["time"] = time.monotonic() + 86400
        records.remove_unused(folder, _KEPT_SECONDS)


def awaited(plan: "dict[str, Any]") -> "list[dict[str, Any]]":
    """The jobs that it waits for which are not known to have ended as it needs."""
    needed = {True: ("succeeded", "failed", "terminated"), False: ("succeeded",)}
    return [
        one
        for one in plan["awaited"]
        if read(plan["root"], one["id"]).get("status") not in needed[one["any_verdict"]]
    ]


def obstacle(plan: "dict[str, Any]") -> str:
    """Why the job may not run yet, if that is so."""
    folder = f"{plan['root']}/verdicts"
    names = records.names(folder) if plan["awaited"] or plan["sweeps"] else []
    for one in awaited(plan)[:1]:
        return f"{one['id']} had not {'ended' if one['any_verdict'] else 'succeeded'} yet"
    for sweep, points in plan["sweeps"].items():
        places = (name for name in names if name.rpartition("@")[0] == sweep and "." not in name)
        if not {records.read(f"{folder}/{name}") for name in places}.issubset(points):
            return f"the points of {sweep} had changed"
    return ""


def was_dropped(folder: str) -> bool:
    """Whether Slurm had cause to cancel it: a job did not succeed in the awaited allocation."""
    plan = records.read(f"{folder}/plan.json") or {}
    ids = (records.read(f"{folder}/asked") or {}).get("afterok", ())
    held_by = [one for one in plan.get("awaited", ()) if one["slurm_id"] in set(ids)]
    found = ((one, read(plan["root"], one["id"])) for one in held_by)
    return any(
        (verdict.get("status"), verdict.get("slurm_id")) != ("succeeded", one["slurm_id"])
        for one, verdict in found
    )
