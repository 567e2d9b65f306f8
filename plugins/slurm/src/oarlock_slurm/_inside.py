"""The ways into an attempt's running replicas. `folder` is its allocation's."""

import os
import time
from collections.abc import Sequence

from oarlock import Job, OarlockError, PodProcess, ReplicaSupervisor, UnavailableError
from oarlock_slurm._login_node import LoginNode
from oarlock_slurm._remote.scripts import MARGIN_SECONDS, NOT_RUNNING, unpacked

# A call to the login node must return well within its time limit.
_CALL_SECONDS = 40.0
# For the agent to find the request, and for its answer to show.
_AGENT_SECONDS = 5.0


def enter(
    login: LoginNode,
    job: Job,
    folder: str,
    replica: str,
    command: Sequence[str],
    terminal: tuple[int, int] | None,
) -> PodProcess:
    """Without a command, it feeds the replica's input."""
    where = {"folder": folder, "number": job.attempt, "replica": replica}
    way = login.call("way_in", **where, for_input=not command)
    words = [*way["prefix"], *command] if command else []
    return ReplicaSupervisor.connect(login.python(*way["arguments"]), words, terminal)


def run_script(
    login: LoginNode, job: Job, folder: str, replicas: Sequence[str], script: str, timeout: float
) -> dict[str, str | OarlockError]:
    request: dict[str, object] = {
        "attempt": job.attempt,
        "replicas": [*replicas],
        "script": script,
        "timeout": timeout,
    }
    where, answers = {"folder": folder, "token": os.urandom(8).hex()}, None
    until = time.monotonic() + timeout + MARGIN_SECONDS + _AGENT_SECONDS
    while answers is None:
        if (left := until - time.monotonic()) <= 0:
            raise UnavailableError("the allocation's agent, on its first node, does not answer")
        answers = login.call("run_script", **where, request=request, wait=min(left, _CALL_SECONDS))
        request = {}
    return {name: _outcome(answers.get(name, {})) for name in replicas}


def _outcome(answer: dict[str, str]) -> str | OarlockError:
    if "printed" in answer:
        return unpacked(answer["printed"])
    return UnavailableError(unpacked(answer["problem"]) if answer else NOT_RUNNING)
