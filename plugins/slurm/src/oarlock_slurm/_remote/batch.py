"""For a batch script, which runs once and starts its own steps on the allocation's nodes."""

import contextlib
import os
import re
import time
from typing import Any

from . import slurm


class HeldNode:
    """A replica that is only a node for the script's steps. It has `Replica`'s methods."""

    pid, pause = 0, None

    def __init__(self, name: str, node: "str | None") -> None:
        self.name = name
        self._ended = False
        self._news: list[dict[str, Any]] = [
            {"status": "running", "started": time.time(), "reason": "", "node": node}
        ]

    def advance(self) -> "list[dict[str, Any]]":
        news, self._news = self._news, []
        return news

    def warn(self) -> None:
        """The script's srun passes the signal on."""

    def stop(self, **_how: bool) -> None:
        if not self._ended:
            self._ended = True
            blank: dict[str, Any] = {"code": None, "reason": "", "disrupted": False, "files": {}}
            self._news.append({**blank, "status": "terminated", "finished": time.time()})


def held_nodes(names: "list[str]") -> "list[HeldNode]":
    """Where Slurm chose the number of nodes, it may have given fewer or more."""
    nodes: list[str] = []
    with contextlib.suppress(slurm.NoAnswerError, slurm.RefusedError):
        if names:
            nodes = slurm.run("scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]).split()
    others = iter(node for node in nodes if node != os.getenv("SLURMD_NODENAME"))
    return [HeldNode(name, next(others, None)) for name in names]


def cancel_steps() -> None:
    """Those of an srun that was killed would run on, and hold what the next attempt needs."""
    with contextlib.suppress(slurm.NoAnswerError, slurm.RefusedError):
        job = f"--jobs={os.environ['SLURM_JOB_ID']}"
        listed = slurm.run("squeue", "--noheader", "--steps", job, "--format=%i")
        steps = re.findall(r"(?m)^\d+\.\d+$", listed)
        if steps:
            slurm.run("scancel", "--quiet", "--signal=KILL", *steps)
