"""Calls Slurm's commands, and reads their answers."""

import os
import re
import shutil
import subprocess
import time
from typing import Any

_TIMEOUT = 45
_HOLD_SECONDS = 10
# These would narrow an answer, or give a job the settings of the one that submits it.
_SETTINGS = re.compile(r"(SLURMD?|SBATCH|SRUN|SALLOC|SQUEUE|SINFO|SCANCEL|SACCT|PMIX?)_.*")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_NO_ANSWER = re.compile(
    r"(?i)unable to contact|socket timed out|zero bytes|temporarily (unable|unavailable)"
    r"|connection (refused|reset|timed out)|communication \w+ failure|standby mode"
    r"|protocol authentication|authentication credential|unexpected message|rate limit"
    r"|configuration source|transport endpoint|no route to host|should slow down"
)
_silent_until = {"time": 0.0}
_partitions: "dict[str, Any]" = {}


class NoAnswerError(Exception):
    """Asking again may help."""


class RefusedError(Exception):
    """Asking again will not."""


def without_settings(env: "dict[str, str]") -> "dict[str, str]":
    return {k: v for k, v in env.items() if k in _KEPT or not _SETTINGS.fullmatch(k)}


def run(*words: str, env: "dict[str, str] | None" = None, cwd: "str | None" = None) -> str:
    if env is None:
        env = {**without_settings(dict(os.environ)), "SLURM_TIME_FORMAT": "%s"}
    program = shutil.which(words[0]) or shutil.which(words[0], path=env.get("PATH"))
    if not program:
        raise RefusedError(
            f"{words[0]} is not on the PATH of {os.uname()[1]}, which is {env.get('PATH')}"
        )
    if time.monotonic() < _silent_until["time"]:
        raise NoAnswerError("Slurm's controller does not answer")
    pipes: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    try:
        done = subprocess.run(
            [program, *words[1:]],
            stdin=subprocess.DEVNULL,
            env=env,
            cwd=cwd,
            timeout=_TIMEOUT,
            **pipes,
        )
    except subprocess.TimeoutExpired:
        said = "timed out"
    else:
        if not done.returncode:
            return os.fsdecode(done.stdout)
        lines = os.fsdecode(done.stderr).splitlines()[-5:]
        said = "; ".join(re.sub(r"^\w+: (error: )?", "", line) for line in lines if line.strip())
        query = words[0] in ("squeue", "sinfo")  # which cannot be wrong, so may work later
        if done.returncode > 0 and not (query or _NO_ANSWER.search(said)):
            raise RefusedError(said or f"{words[0]} exited with code {done.returncode}")
    _silent_until["time"] = time.monotonic() + _HOLD_SECONDS
    raise NoAnswerError(f"Slurm's controller does not answer ({words[0]}: {said or 'killed'})")


def parse_rows(text: str, *keys: str) -> "list[dict[str, str]]":
    lines = (line.split("|", len(keys) - 1) for line in text.splitlines())
    return [dict(zip(keys, map(str.strip, line))) for line in lines if len(line) == len(keys)]


def queue() -> "list[dict[str, str]]":
    """This user's jobs, until Slurm forgets them soon after their end."""
    flags = ("--noheader", "--all", "--states=all", f"--user={os.getuid()}")
    text = run("squeue", *flags, "--format=%i|%T|%S|%e|%r|%Z")
    return parse_rows(text, "id", "state", "start", "end", "reason", "folder")


def ids_in(rows: "list[dict[str, str]]", folder: str) -> "list[str]":
    """Those that were submitted from an allocation's folder. Names are shared, and can change."""
    own = folder.split("/")[-2:]  # the rest may lead through a link
    return [row["id"] for row in rows if row["folder"].split("/")[-2:] == own]


def accounts(ids: "list[str]") -> "list[dict[str, str]]":
    """What accounting knows of jobs. Nothing, on a site without it."""
    try:
        text = run("sacct", "-nXP", "--format=JobIDRaw,End,State", f"--jobs={','.join(ids)}")
    except RefusedError:
        return []
    return parse_rows(text, "id", "end", "state")


def nodes() -> "list[dict[str, str]]":
    """A row for each node in each of its partitions."""
    keys = ("NodeList", "Partition", "StateLong", "CPUsState", "Memory", "AllocMem", "Gres")
    keys += ("GresUsed", "Features", "Reason")  # type: ignore[assignment]
    text = run("sinfo", "--Node", "--noheader", "--Format=" + ":|,".join(keys) + ":200")
    return parse_rows(text, *keys)


def time_limits() -> "dict[str, float | None]":
    """By partition, in seconds. The default partition is also under the empty name."""
    if time.monotonic() > _partitions.get("until", 0):
        limits = {}
        for row in parse_rows(
            run("sinfo", "--noheader", "--all", "--format=%P|%l"), "name", "limit"
        ):
            limits[row["name"].rstrip("*")] = seconds(row["limit"])
            if row["name"].endswith("*"):
                limits[""] = seconds(row["limit"])
        _partitions.update(limits=limits, until=time.monotonic() + 600)
    return dict(_partitions["limits"])


def seconds(text: str) -> "float | None":
    """Of a time limit as Slurm spells it, rounded up to minutes as Slurm does. None is no limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not match:
        return None
    days, parts = match.group(1), [int(part) for part in match.group(2).split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    total = int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units))
    return -(-total // 60) * 60 or None


def cancel(folder: str, slurm_id: "str | None" = None, *, force: bool = False) -> None:
    """Without an id, every job of that allocation's folder."""
    ids = [slurm_id] if slurm_id else ids_in(queue(), folder)
    if ids:
        run("scancel", "--quiet", *(["--signal=KILL", "--full"] if force else []), *ids)


def container_tools() -> "list[str]":
    found = [tool for tool in ("apptainer", "singularity") if shutil.which(tool)]
    return found + ["pyxis"] * ("--container-image" in run("srun", "--help"))
