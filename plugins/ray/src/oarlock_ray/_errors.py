"""Finds the cause of a failure in a replica's log."""

import re
from collections.abc import Callable, Sequence

_OWN = "oarlock: ray: "  # as the shipped scripts begin their last line
_LAST_LINES = 10
_TASK_ERROR = re.compile(r"ray\.exceptions\.RayTaskError\((\w+)\): (ray::\S+)")
_LOST_A_NODE = re.compile(
    r"NodeDiedError|OwnerDiedError|ObjectLostError|ActorUnavailableError|ActorDiedError"
    r"|WorkerCrashedError|lost the head"
)


def find_error(
    lines: Sequence[str], last_exception: Callable[[Sequence[str]], str | None]
) -> str | None:
    for line in reversed(lines[-_LAST_LINES:]):
        if line.startswith(_OWN):
            return line.removeprefix(_OWN)
    error = last_exception(lines)
    if not (task := _TASK_ERROR.match(error or "")):
        return error
    # The task's own traceback comes between Ray's heading and the message.
    raised = re.compile(rf"([\w.]+\.)?{task[1]}(:|$)")
    cause = next((line for line in reversed(lines) if raised.match(line)), None)
    return f"{cause[:600]} (in {task[2]})" if cause else error


def lost_a_node(error: str) -> bool:
    return bool(_LOST_A_NODE.search(error))
