"""Finds the rank that failed, and its error, at the end of a log."""

import re
from collections.abc import Callable, Sequence

from oarlock_mpi._replica.job import QUOTE, VERDICT

# What mpirun says, for ranks that it has killed before they could be heard.
_MPIRUN = {
    r"MPI_ABORT was invoked on rank (\d+)": "rank {} called MPI_Abort",
    r"\(rank (\d+) in comm 0\): application called MPI_Abort": "rank {} called MPI_Abort",
    r"process rank (\d+) with PID \d+ on node \S+ exited on signal (\d+)": (
        "rank {} was killed by signal {}"
    ),
    r"process rank (\d+) with PID \d+ on node \S+ exiting improperly": (
        "rank {} exited without calling MPI_Finalize"
    ),
    r"Process name: \[\S+,(\d+)\] Exit code: (\d+)": "rank {} exited with code {}",
    r"unable to find the specified executable file.{0,400}? Executable: (\S+)": (
        "mpirun cannot find the program {}"
    ),
    r"not enough slots available in the system to satisfy the (\d+)": (
        "mpirun was asked for {} ranks, and the job has fewer slots; add replicas or processes"
    ),
}
_LOST_WORKER = re.compile(r"lost the connection to|cannot reach|did not accept")


def find_cause(
    lines: Sequence[str], last_exception: Callable[[Sequence[str]], str | None]
) -> str | None:
    at = next((n for n in reversed(range(len(lines))) if lines[n].startswith(VERDICT)), None)
    if at is not None:
        quoted = [line.removeprefix(QUOTE) for line in lines[at:] if line.startswith(QUOTE)]
        said = lines[at].removeprefix(VERDICT)
        if error := last_exception(quoted):
            return f"{said}: {error}"
        last = " | ".join(line.strip()[-150:] for line in quoted[-4:])
        return f"{said}; its last output was: {last}" if last else said
    text = " ".join(" ".join(lines).split())
    for pattern, words in _MPIRUN.items():
        if found := re.findall(f"({pattern})", text):
            return words.format(*found[-1][1:])
    return last_exception(lines)


def is_secondary(error: str) -> bool:
    """The leader has weighed the ranks' errors already, so only a lost worker is in doubt."""
    return not error.startswith("rank ") and bool(_LOST_WORKER.search(error))
