"""Submits an allocation, stops it and removes it. Each can be repeated."""

import base64
import contextlib
import os
import re
import shutil
import threading
import time
from typing import Any

from . import code, records, slurm, verdicts

_HOLD_SECONDS = 30
# Defaults that people keep in their shell's start-up files. They would outrank the script's.
_DEFAULTS = ("account", "constraint", "partition", "qos", "reservation")
_QUEUE_SECONDS = 10
# A job that has just been released may still count against the site's limit.
_COMPLETING_SECONDS = 3
_SBATCH_SECONDS = 0.1
_times = {"full_until": 0.0, "released": 0.0, "sbatch": 0.0}
_pacing = threading.Lock()
# By digest, so that they cross the link once for all jobs.
_programs: "dict[str, dict[str, str]]" = {}
_queue: "dict[str, Any]" = {"until": 0.0}


def submit(folder: str, root: str, request: "dict[str, Any]") -> "dict[str, Any]":
    """The Slurm job's `id`, and what was decided here; or what it `lacks`, to be sent first."""
    present, job = records.names(folder), os.path.dirname(folder)
    if "submitted" in present:
        return dict(records.read(f"{folder}/submitted"))
    if time.monotonic() < _times["full_until"]:
        raise slurm.NoAnswerError("you have as many jobs in Slurm as the site allows")
    if "asked" in present and _adopt(folder):
        return dict(records.read(f"{folder}/submitted"))
    os.makedirs(job, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)
    if request["name"] in records.names(f"{root}/cancelled"):
        release(folder)
        raise slurm.RefusedError("it has been stopped")
    plan = request["plan"]
    os.makedirs(plan["output"], exist_ok=True)
    lacking = _lacking(root, request)
    if lacking:
        return {"lacks": lacking}
    env = environment(request)
    decided = {"warnings": [], **_time_limit(request, env)}
    plan = {**plan, **decided}
    decided["warnings"] += _choose_containers(plan) + _choose_folder(plan, job)
    for name, data in _programs[request["programs"]].items():
        records.write_bytes(f"{folder}/{name}", base64.b64decode(data))
    records.write_bytes(f"{folder}/job.sh", os.fsencode(request["script"]))
    records.write(f"{folder}/plan.json", plan)
    verdicts.open_for(plan)
    awaited = verdicts.awaited(plan)
    held_by = {
        kind: [one["slurm_id"] for one in awaited if one["any_verdict"] == (kind == "afterany")]
        for kind in ("afterok", "afterany")
    }
    decided["repeated"] = "asked" in present
    records.write(f"{folder}/asked", {**decided, "afterok": held_by["afterok"]})
    flags = [f"--time={int(decided['limit'] // 60)}"] if decided["limit"] else []
    flags += _dependency_flags(request, held_by)
    _pace()
    try:
        said = slurm.run("sbatch", "--parsable", *flags, "job.sh", env=env, cwd=folder)
    except slurm.RefusedError as error:
        if not decided["repeated"]:
            os.unlink(f"{folder}/asked")
        if awaited and "dependency problem" in str(error):  # the host will soon know why
            raise slurm.NoAnswerError("Slurm no longer knows a job that it waits for") from None
        raise _explained(error) from None
    # A site's wrapper may print more than the id.
    ids = re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+)?$", said)
    if not ids:
        raise slurm.NoAnswerError(f"sbatch gave no job id: {said.strip()[-200:]}")
    records.write(f"{folder}/submitted", {**decided, "id": ids[-1]})
    return {**decided, "id": ids[-1]}


def _lacking(root: str, request: "dict[str, Any]") -> str:
    plan = request["plan"]
    if "files" in request:
        _programs[request["programs"]] = request["files"]
    if request["programs"] not in _programs:
        return "programs"
    if request["sends_input"] and not os.path.isdir(plan["input"]):
        return "input"
    if request["snapshot"] and not code.provide(root, request["snapshot"], plan):
        return "snapshot"
    return ""


def _dependency_flags(request: "dict[str, Any]", ids: "dict[str, list[str]]") -> "list[str]":
    """They replace the script's, so they repeat the user's own."""
    terms = [":".join([kind, *ids[kind]]) for kind in ids if ids[kind]]
    terms += ["singleton"] * request["singleton"]
    if not terms:
        return []
    own = [term for term in request["own_dependency"].split(",") if term and term not in terms]
    return [f"--dependency={','.join(own + terms)}", "--kill-on-invalid-dep=yes"]


def _pace() -> None:
    with _pacing:
        time.sleep(max(0.0, _times["sbatch"] + _SBATCH_SECONDS - time.monotonic()))
        _times["sbatch"] = time.monotonic()


def _adopt(folder: str) -> bool:
    """Find the job of an sbatch whose answer was lost. If it is missed, the claim keeps to one."""
    found = records.claimant(folder)
    if not found:
        if time.monotonic() > _queue["until"]:  # one query serves all jobs of an outage
            _queue.update(rows=slurm.queue(), until=time.monotonic() + _QUEUE_SECONDS)
        found = next(iter(slurm.ids_in(_queue["rows"], folder)), None)
    if found:
        records.write(f"{folder}/submitted", {**records.read(f"{folder}/asked"), "id": found})
    return bool(found)


def _explained(error: Exception) -> Exception:
    if "MaxSubmit" in str(error) or "GrpSubmit" in str(error):
        soon = time.monotonic() < _times["released"] + 2 * _COMPLETING_SECONDS
        _times["full_until"] = time.monotonic() + (_COMPLETING_SECONDS if soon else _HOLD_SECONDS)
        return slurm.NoAnswerError("you have as many jobs in Slurm as the site allows")
    hint = ""
    if re.search(r"(?i)invalid partition|no partition", str(error)):
        with contextlib.suppress(slurm.NoAnswerError, slurm.RefusedError):
            hint = f" (partitions: {', '.join(sorted(filter(None, slurm.time_limits())))})"
    elif "node configuration" in str(error):
        hint = "; no nodes can hold its replicas, and `oarlock nodes` lists what they have"
    return slurm.RefusedError(f"Slurm refused it: {error}{hint}")


def environment(request: "dict[str, Any]") -> "dict[str, str]":
    given = request["env"] or dict(os.environ)
    basic = {k: os.environ[k] for k in ("PATH", "HOME", "USER", "SLURM_CONF") if k in os.environ}
    env = slurm.without_settings({**basic, **given})
    for option in _DEFAULTS:
        name = f"SBATCH_{option.upper()}"
        if name in given and option not in request["flags"]:
            env[name] = given[name]
    return env


def _time_limit(request: "dict[str, Any]", env: "dict[str, str]") -> "dict[str, Any]":
    """The allocation's `limit` in seconds, and whether the job `continues` in another after it."""
    flags, left = request["flags"], request["plan"]["time_left"]
    limit = slurm.seconds(flags.get("time", ""))
    if limit and not request["own_time"]:
        limits = slurm.time_limits()
        names = flags.get("partition", env.get("SBATCH_PARTITION", "")).split(",")
        limit = min(limit, *(limits.get(name) or limit for name in names))
    return {"limit": limit, "continues": bool(limit and left and left > limit)}


def _choose_containers(plan: "dict[str, Any]") -> "list[str]":
    images = {replica["image"] for replica in plan["replicas"].values()}
    if images == {None}:
        return []
    named = sorted(filter(None, images))
    # A site may offer the tool only as a module.
    loaded = re.findall(r"(?i)apptainer|singularity", plan["setup"] or "")
    tools = [tool.lower() for tool in loaded] + slurm.container_tools()
    if any(image.endswith(".sif") for image in named):
        tools = [tool for tool in tools if tool != "pyxis"]
    elif any(image.endswith(".sqsh") for image in named):
        tools = [tool for tool in tools if tool == "pyxis"]
    if not tools:
        return [f"image: {named[0]} is ignored, as this cluster has no Apptainer or Pyxis for it"]
    if tools[0] == "pyxis" and len(images) > 1:
        raise slurm.RefusedError("with Pyxis, all roles must have the same image")
    plan["container"] = tools[0]
    return []


def _choose_folder(plan: "dict[str, Any]", job: str) -> "list[str]":
    if not plan["in_place"] or os.path.isdir(plan["cwd"]):
        return []
    missing, plan["cwd"] = plan["cwd"], job
    return [f"working_dir: the cluster has no {missing}, so the job runs in {job}"]


def stop(folder: str, name: str, slurm_id: str, request: "dict[str, Any]", cancel: bool) -> bool:
    """Leave a request for the agent, or else cancel its Slurm job. True if it was cancelled."""
    if not slurm_id:  # a `submit` from a lost connection may be yet to make the folder
        _remember_cancelled(folder.rsplit("/", 3)[0], name)
    present = records.names(folder)
    if "end.json" in present:
        return False
    try:
        if present and request["final"]:
            records.claim(folder, records.CANCELLED)
        if records.claimant(folder) == records.CANCELLED:  # so it will never start
            if "asked" in present:
                slurm.cancel(folder, slurm_id)
            records.write(f"{folder}/end.json", {"attempt": None})
            return False
        if present and records.read(f"{folder}/stop") != request:
            records.write(f"{folder}/stop", request)
    except OSError:  # as when the user's quota is full
        cancel = True
    if cancel:
        slurm.cancel(folder, slurm_id, force=request["force"] and bool(records.claimant(folder)))
    return cancel


def _remember_cancelled(root: str, name: str) -> None:
    with contextlib.suppress(OSError):  # where nothing can be written, nothing is submitted
        os.makedirs(f"{root}/cancelled", exist_ok=True)
        records.write(f"{root}/cancelled/{name}", None)
        records.remove_unused(f"{root}/cancelled")


def release(
    folder: str,
    requeued: "str | None" = None,
    ran: bool = False,
    last: "dict[str, Any] | None" = None,
) -> None:
    """Only what the job wrote stays. `last` is given if the job has ended."""
    if requeued:
        slurm.cancel(folder, requeued)
    if (records.read(f"{folder}/asked") or {}).get("repeated"):
        slurm.cancel(folder)
    shutil.rmtree(folder, ignore_errors=True)
    job = os.path.dirname(folder)
    if (last and last["is_point"]) or not code.written(job, last["outputs"] if last else []):
        code.thin_out(job)
    if last or not os.path.exists(f"{job}/code"):
        code.forget(job)
    # Even an empty output folder may be the input of a job that runs.
    for empty in [job] if ran else [f"{job}/output", job]:
        with contextlib.suppress(OSError):
            os.rmdir(empty)
    root, _, name = job.rsplit("/", 2)
    if last and last["status"] and not verdicts.read(root, name):
        verdicts.write(root, name, last["status"], last["duration"])
    _times["released"] = time.monotonic()
    _times["full_until"] = min(_times["full_until"], _times["released"] + _COMPLETING_SECONDS)
