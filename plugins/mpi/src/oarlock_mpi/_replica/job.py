"""The job's settings, and the words in which a replica explains its failure."""

import json
import os
from collections.abc import Sequence
from typing import Any

VERDICT = "oarlock: MPI failed: "
QUOTE = "oarlock: | "
# The scratch folder of the leader, and that of the replica in which a process runs. They have two
# names because mpirun may give the leader's variables to every rank.
ESCAPE = "oarlock-argument="
LEADER_DIR = "OARLOCK_MPI_LEADER_DIR"
NODE_DIR = "OARLOCK_MPI_NODE_DIR"
RANK = "OARLOCK_MPI_RANK"
NESTED = (
    "the command is run as the ranks, but calls mpirun itself; "
    'to run it once, set run = "once" in [options.mpi]'
)


class MPIError(Exception):
    """The job cannot run, for a reason that its user can fix."""


def shipped(name: str) -> str:
    return os.path.join(os.environ["OARLOCK_FILES_DIR"], name)


def read_json(path: str) -> Any:
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def write_text(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


def verdict_text(message: str, output: "Sequence[str]" = ()) -> bytes:
    lines = ["", VERDICT + message, *(QUOTE + line for line in output), ""]
    return "\n".join(lines).encode("utf-8", "replace")
