"""Finds why a replica failed, in a log that several ranks and their launcher may share.

Once a process has joined its group, torch labels each line of its fatal traceback with its
rank. The rank launcher names the rank that failed first, and quotes the end of its output.
torchrun ends the log with a traceback of its own and a table of exit codes, whose "root
cause" is only the first exit that it noticed.
"""

import re
import signal
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import TypeAlias

from oarlock_pytorch._ranks.protocol import (
    CHAINED,
    NO_OUTPUT,
    QUOTE,
    REPORT,
    SECONDARY_FAILURE,
    TRACEBACK,
)

LastException: TypeAlias = Callable[[Sequence[str]], str | None]

_LABELLED = re.compile(r"\[rank(\d+)\]: (.*)")
_TEE_PREFIX = re.compile(r"^\[[A-Za-z_]+\d+\]:")
# torchrun's own logging, and warnings from C++.
_CHATTER = re.compile(r"[IWE]\d{4} [\d:.]+ \d+ \S*torch/distributed/|\[[IW]\d{3,4} ")
_TORCHRUN_REPORT = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError"
_EXIT = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+) \(pid: (\d+)\)")
_STOPPED = re.compile(r"Sending process (\d+) closing signal")
_SECONDARY = re.compile(SECONDARY_FAILURE)
_RANK_ENDED = re.compile(rf"{REPORT}(\d+) (?:exited with code (\d+)|was killed by signal (\d+))")
_MAX_LINES = 2
_MAX_CHARACTERS = 300


def is_secondary(error: str) -> bool:
    """Whether this is what a rank says when another has died or hangs."""
    return bool(_SECONDARY.search(error))


def find_cause(lines: Sequence[str], last_exception: LastException) -> str | None:
    """A rank's own exception, else a rank's death without one, else a broken connection."""
    if failures := _launcher_report(lines):
        return _reported_cause(lines, *failures[-1], last_exception)
    output, report = _split_report(lines)
    by_rank, unlabelled = _by_rank(output)
    raised = {
        rank: error for rank, own in by_rank.items() if (error := _cause(own, last_exception))
    }
    for rank, error in raised.items():
        if not is_secondary(error):
            return f"{error} (rank {rank})" if report else error
    other = _cause(unlabelled, last_exception)
    stopped = set(_STOPPED.findall("\n".join(output)))
    exits = [
        (int(rank), int(code))
        for rank, code, pid in _EXIT.findall("\n".join(report))
        if int(rank) not in raised and pid not in stopped
    ]
    if not exits:
        return next(iter(raised.values()), other)
    rank, code = min(exits, key=lambda exit: exit[1] != -signal.SIGKILL)
    if code > 0 and other:
        return f"{other} (rank {rank})"
    return _without_exception(rank, code, unlabelled)


def exit_codes(lines: Sequence[str]) -> set[int]:
    """Of the ranks that ended by themselves. torchrun's own is always 1."""
    output, report = _split_report(lines)
    stopped = set(_STOPPED.findall("\n".join(output)))
    codes = [int(code) for _, code, pid in _EXIT.findall("\n".join(report)) if pid not in stopped]
    codes += [code for _, _, code in _launcher_report(lines)]
    return {code if code >= 0 else 128 - code for code in codes}


def _launcher_report(lines: Sequence[str]) -> list[tuple[int, int, int]]:
    """For each rank that failed: which line says so, the rank, and its code or minus its signal."""
    found = ((at, _RANK_ENDED.match(line)) for at, line in enumerate(lines))
    return [(at, int(m[1]), int(m[2] or f"-{m[3]}")) for at, m in found if m]


def _reported_cause(
    lines: Sequence[str], at: int, rank: int, code: int, last_exception: LastException
) -> str:
    quoted = takewhile(lambda line: line.startswith(QUOTE.rstrip()), lines[at + 1 :])
    own = [line[len(QUOTE) :] for line in quoted]
    if not own and NO_OUTPUT not in lines[at]:  # the ranks wrote straight to a terminal
        own = [line for line in lines[:at] if not _RANK_ENDED.match(line)]
    by_rank, unlabelled = _by_rank(own)
    error = _cause(by_rank.get(rank, ()), last_exception) or _cause(unlabelled, last_exception)
    if error and code != -signal.SIGKILL:
        return f"{error} (rank {rank})"
    return _without_exception(rank, code, unlabelled or by_rank.get(rank, ()))


def _without_exception(rank: int, code: int, output: Sequence[str]) -> str:
    ending = f"rank {rank} {_ending(code)}"
    if code == -signal.SIGKILL:  # it had no last words
        return ending
    words = " | ".join(line.strip()[-_MAX_CHARACTERS:] for line in output[-_MAX_LINES:])
    return f"{ending}; its last output was: {words}" if words else ending


def _split_report(lines: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """What the ranks printed, and torchrun's closing report if there is one."""
    ends = [n for n, line in enumerate(lines) if line.startswith(_TORCHRUN_REPORT)]
    if not ends:
        return lines, ()
    starts = [n for n in range(ends[-1]) if lines[n].endswith(TRACEBACK)]
    start = starts[-1] if starts else ends[-1]
    return lines[:start], lines[start:]


def _by_rank(lines: Sequence[str]) -> tuple[dict[int, list[str]], list[str]]:
    by_rank: dict[int, list[str]] = {}
    unlabelled = []
    for line in lines:
        # A label may follow a progress bar that never ended its line.
        if labelled := _LABELLED.search(line):
            by_rank.setdefault(int(labelled[1]), []).append(labelled[2])
        elif not _CHATTER.search(line):
            unlabelled.append(_TEE_PREFIX.sub("", line))
    return by_rank, unlabelled


def _cause(lines: Sequence[str], last_exception: LastException) -> str | None:
    """The exception that ended one process. Clean-up can bury it under another."""
    chain = [error for block in _last_chain(lines) if (error := last_exception(block))]
    if not chain:
        return last_exception(lines)
    return (
        chain[0]
        if is_secondary(chain[0])
        else next(e for e in reversed(chain) if not is_secondary(e))
    )


def _last_chain(lines: Sequence[str]) -> Iterator[list[str]]:
    """The last traceback and those chained to it, oldest first, each with a bare heading."""
    starts = [
        n
        for n, (line, following) in enumerate(pairwise(lines))
        if line.endswith(TRACEBACK) and following.startswith("  File ")
    ]
    first = len(starts) - 1
    while first > 0 and lines[starts[first] - 1].startswith(CHAINED):
        first -= 1
    for start, end in pairwise([*starts[first:], len(lines)]):
        body = [line for line in lines[start + 1 : end] if not line.startswith(CHAINED)]
        unindented = [n for n, line in enumerate(body) if not line[:1].isspace()]
        # Ranks that fail alike before they have labels print over one another.
        if any(body[n] == body[unindented[0]] for n in unindented[1:]):
            del body[unindented[0] + 1 :]
        yield [TRACEBACK, *body]


def _ending(code: int) -> str:
    if code > 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
