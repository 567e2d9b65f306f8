"""The same 8 ranks under `oarlock run` and under torchrun."""

import contextlib
import shutil
import socket
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

import psutil
from harness import BIN, Command, Scratch, require, until

RANKS = 8
Launcher: TypeAlias = Callable[[str], list[object]]
"""From a script to the command that runs it on every rank."""

_WAITING_RANK = """\
import os, signal
signal.signal(signal.SIGUSR1, lambda *_: os._exit(1))
open(f"ready/{os.getpid()}", "x").close()
signal.pause()
"""


def oarlock(script: str) -> list[object]:
    return [BIN / "oarlock", "run", "-f", "pytorch", "-n", RANKS, "--", sys.executable, script]


def torchrun(script: str) -> list[object]:
    # A static rendezvous is its default, and has less to do than --standalone.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--master-addr", "127.0.0.1", "--master-port", port]
    return [BIN / "torchrun", "--nproc-per-node", RANKS, *address, script]


@contextlib.contextmanager
def waiting_ranks(
    scratch: Scratch, launcher: Launcher
) -> Iterator[tuple[Command, list[psutil.Process]]]:
    """The launcher and its ranks, once all are up. A rank crashes when it gets SIGUSR1."""
    ready = scratch.folder / "ready"
    ready.mkdir()
    (scratch.folder / "waiting.py").write_text(_WAITING_RANK)
    command = scratch.start(*launcher("waiting.py"))

    def all_up() -> bool:
        if command.process.poll() is not None:
            command.finish()
            require(False, "the launcher exited before its ranks were up")
        return len(list(ready.iterdir())) == RANKS

    until(all_up, "the ranks to start")
    ranks = [psutil.Process(int(path.name)) for path in ready.iterdir()]
    yield command, ranks
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()
    command.finish(status=1)
    scratch.settle()
    shutil.rmtree(ready)
