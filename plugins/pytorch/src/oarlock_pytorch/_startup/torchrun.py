"""Lets the ranks save when torchrun is asked to stop.

By itself it signals each rank's whole process group, which kills a DataLoader's workers under the
rank. An older one also kills the ranks after 30 seconds, and has no variable to say otherwise.
"""

import os
import sys
from typing import Any

from oarlock_pytorch._startup.hooks import argument, count, on_import, quietly, watch

_SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "ash", "busybox")
_SIGQUIT, _SIGTERM = 3, 15


def _closes(args: "list[Any]", kwargs: "dict[str, Any]") -> None:
    number = argument(args, kwargs, 1, "death_sig", None)
    if number is None:  # a rank has failed, and none is going to save
        return
    grace = count("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    if grace and argument(args, kwargs, 2, "timeout", None) is None:
        kwargs["timeout"] = grace
    # It also closes its ranks with TERM for a restart of its own, and then must end them whole.
    signalled = type(sys.exc_info()[1]).__name__ == "SignalException"
    if signalled and not hasattr(os.killpg, "__wrapped__"):
        watch(os, "killpg", _signals_the_rank_alone)


def _signals_the_rank_alone(args: "list[Any]", kwargs: "dict[str, Any]") -> None:
    """Its helpers get theirs from the replica's supervisor, once it has ended."""
    if args[1] == _SIGTERM:
        for pid in _with_foreground(args[0]):
            quietly(os.kill, pid, _SIGTERM)
        args[1] = 0


def _with_foreground(pid: int) -> "list[int]":
    """A shell with a trap neither ends nor passes the signal on while its command runs."""
    is_shell = os.path.basename(quietly(os.readlink, f"/proc/{pid}/exe") or "") in _SHELLS
    if not (is_shell and quietly(_has_signal, pid, ("SigCgt", "SigIgn"), _SIGTERM)):
        return [pid]
    with open(f"/proc/{pid}/task/{pid}/children") as file:
        children = map(int, file.read().split())
    # A script's & makes a command ignore QUIT.
    foreground = (c for c in children if not quietly(_has_signal, c, ("SigIgn",), _SIGQUIT))
    return [pid, *(found for child in foreground for found in _with_foreground(child))]


def _has_signal(pid: int, masks: "tuple[str, ...]", number: int) -> bool:
    with open(f"/proc/{pid}/status") as file:
        return any(int(line[7:], 16) >> (number - 1) & 1 for line in file if line.startswith(masks))


on_import(
    "torch.distributed.elastic.multiprocessing.api",
    lambda module: watch(module.PContext, "close", _closes),
)
