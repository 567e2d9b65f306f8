"""Decides whether a starting Python is one of the job's ranks, and so is to be forked."""

import os
import sys
from typing import Any

SETTINGS: "dict[str, Any]"  # given by `source`

SEEN = "OARLOCK_PRELOAD_SEEN"  # tells a Python about the nearest one above it
_RANKS = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PADDLE_TRAINER_ID")
_TOOLS = (
    *("pip", "ensurepip", "venv", "virtualenv", "conda", "uv", "multiprocessing", "ray"),
    *("torch.distributed.run", "torch.distributed.launch", "accelerate.commands"),
    *("deepspeed.launcher", "paddle.distributed.launch"),
)


class Program:
    """`kind` is -c, -m, or empty for a script. `flags` are the interpreter's."""

    def __init__(self, words: "list[str]") -> None:
        self.words = words
        self.flags: list[str] = []
        self.kind = ""
        rest = words[1:]
        while rest and rest[0].startswith("-") and rest[0][1:2].isalpha() and not self.kind:
            letter, more = rest[0][1], rest.pop(0)[2:]
            if letter in "cmWX":
                rest[:0] = [more] if more else []
                if letter in "cm":
                    self.kind = "-" + letter
                elif rest:
                    self.flags.append(f"-{letter}{rest.pop(0)}")
            else:
                self.flags.append("-" + letter)
                rest[:0] = ["-" + more] if more else []
        self.target, *self.arguments = rest or [""]
        name = self.target if self.kind else os.path.basename(self.target)
        self.named = ("-c" if self.kind == "-c" else name) in SETTINGS["programs"]  # noqa: F821

    def can_be_forked(self) -> bool:
        if "-i" in self.flags or "-x" in self.flags or sys.flags.no_site:
            return False
        if self.kind == "-c":
            return not self.target.startswith("from multiprocessing.")
        if self.kind == "-m":
            return not any(f"{self.target}.".startswith(f"{tool}.") for tool in _TOOLS)
        return self.target.endswith(".py") and os.path.isfile(self.target)

    def first_path(self) -> "list[str]":
        """What Python is about to put at the front of `sys.path`."""
        if getattr(sys.flags, "safe_path", False):
            return []
        if self.kind:
            return [os.getcwd() if self.kind == "-m" and sys.hexversion >= 0x3070000 else ""]
        return [os.path.dirname(os.path.realpath(self.target))]


def read_proc(name: str) -> bytes:
    with open(f"/proc/{name}", "rb", buffering=0) as file:
        return file.readall()


def choose() -> "Program | None":
    # A command that `oarlock exec` runs has no report, and `setup` only prepares for the job.
    if "OARLOCK_REPORT_FILE" not in os.environ or "OARLOCK_SETUP_DONE" in os.environ:
        return None
    try:
        program = Program(os.fsdecode(read_proc("self/cmdline")).split("\0")[:-1])
        forks = program.can_be_forked() and os.path.samefile("/proc/self/exe", sys.executable)
        streams = all(map(os.get_inheritable, range(3)))
    except OSError:
        return None
    rank = ",".join(os.environ.get(name, "") for name in ("OARLOCK_JOB_ID", *_RANKS))
    above, _, its_rank = os.environ.get(SEEN, "").partition(" ")
    os.environ[SEEN] = f"{'program' if forks or above == 'program' else 'tool'} {rank}"
    is_rank = its_rank != rank or (above == "tool" and program.named)
    # A fork from elsewhere could not have the terminal as its controlling one.
    return program if forks and is_rank and streams and not os.isatty(0) else None
