"""Reads what `_scripts.STACKS` prints."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock_inspect._startup import RETURNED

_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_FORKED_WITHOUT_EXEC = 0x40


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
"""The innermost call comes first."""


@dataclass(kw_only=True)
class Process:
    """`samples` are its main thread's stacks over about two seconds, and `threads` the others'.

    `returned` says that its main thread ran Python code meanwhile.
    `debugger` has the descriptors of a waiting debugger's input and output.
    """

    replica: str
    pid: int
    parent: int
    name: str
    state: str
    forked: bool
    command: str = ""
    python: bool = False
    ready: bool = False
    rank: int | None = None
    local_rank: int | None = None
    debugger: tuple[int, int] | None = None
    samples: list[Stack] = field(default_factory=list)
    threads: list[Stack] = field(default_factory=list)
    returned: bool = False

    @property
    def stack(self) -> Stack:
        return self.samples[-1] if self.samples else ()

    @property
    def stopped(self) -> bool:
        return self.state in ("T", "t")


def parse(replica: str, printed: str) -> list[Process]:
    head, *dumps = re.split(r"^@dump ", printed, flags=re.MULTILINE)
    found: list[Process] = []
    for line in head.split("\n"):
        key, _, text = line.partition(" ")
        with contextlib.suppress(ValueError, LookupError, TypeError):  # it ended as it was read
            if key == "@process":
                found.append(_process(replica, text))
            else:
                _add(found[-1], key, text)
    by_pid = {str(process.pid): process for process in found}
    for dump in dumps:
        pid, *lines = dump.split("\n")
        if pid in by_pid:
            _add_dumps(by_pid[pid], lines)
    return [process for process in found if process.state != "Z"]


def _process(replica: str, stat: str) -> Process:
    pid, _, rest = stat.partition(" (")
    name, _, rest = rest.rpartition(") ")
    fields = rest.split()
    return Process(
        replica=replica,
        pid=int(pid),
        name=name,
        state=fields[0],
        parent=int(fields[1]),
        forked=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
    )


def _add(process: Process, key: str, text: str) -> None:
    if key == "@command":
        process.command = text.strip()
    elif key == "@python":
        process.python = True
    elif key == "@py-spy":
        threads = sorted(json.loads(text), key=lambda one: one["os_thread_id"] != process.pid)
        main, *others = (
            tuple(Frame(one["filename"], one["line"], one["name"]) for one in thread["frames"])
            for thread in threads
        )
        process.samples, process.threads = [main], others
    elif key == "@file":
        kind, _, first, second = text.split("-")
        if kind == "debugger":
            process.debugger = int(first), int(second)
        else:
            process.python = process.ready = True
            process.rank, process.local_rank = (int(n) if n else None for n in (first, second))


def _add_dumps(process: Process, lines: list[str]) -> None:
    """A dump of all threads has empty lines between them, and the main thread last."""
    dumps: list[list[list[Frame]]] = []
    previous = "@"
    for line in lines:
        if line.endswith("(most recent call first):"):
            if previous or not dumps:
                dumps.append([])
            dumps[-1].append([])
        elif (frame := _FRAME.fullmatch(line)) and dumps:
            number = int(frame[2]) if frame[2].isdigit() else 0
            if dumps[-1][-1] or not frame[1].endswith("/sitecustomize.py"):  # our own handler
                dumps[-1][-1].append(Frame(_unescaped(frame[1]), number, _unescaped(frame[3])))
        previous = line
    if len(dumps) > 1 and _is_cut_short(dumps[-1], dumps[-2]):
        dumps.pop()
    for dump in dumps:
        while dump[-1] and dump[-1][-1].file == "<oarlock>":  # what started a preloaded rank
            dump[-1].pop()
    process.samples = [tuple(dump[-1]) for dump in dumps if dump[-1]]
    several = next((dump for dump in reversed(dumps) if len(dump) > 1), [])
    process.threads = [tuple(thread) for thread in several[:-1] if thread]
    process.returned = RETURNED in lines


def _is_cut_short(last: list[list[Frame]], before: list[list[Frame]]) -> bool:
    """It may have been read while it was being written."""
    new, old = ([frame for thread in dump for frame in thread] for dump in (last, before))
    return len(new) < len(old) and new == old[: len(new)]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(min(int(match[0][2:], 16), 0x10FFFF)), text)
