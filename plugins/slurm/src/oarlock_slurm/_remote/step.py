"""The one srun of an allocation. Its tasks hear orders on its input, and answer on its output.

So a restart asks nothing of Slurm's controller, and waits for no network file system.
"""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import time
from typing import Any

from . import records


class Step:
    """`interrupted` is when Slurm signalled the job, or the step ended by itself.

    `pieces` are of what scripts have printed.
    """

    def __init__(self, plan: "dict[str, Any]") -> None:
        self.tasks: dict[int, Any] = {}
        self.interrupted: float | None = None
        self.ended = False
        self.pieces: list[dict[str, Any]] = []
        self._pending = bytearray()
        signal.signal(signal.SIGTERM, lambda *_: self._interrupt())
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # from sbatch's --signal
            signal.signal(number, lambda *_: None)
        # Tasks divide a node's GPUs themselves. Bound by Slurm, they could not reach each other's.
        env = {k: v for k, v in os.environ.items() if not re.match(r"SLURM_(GPUS|TRES)_", k)}
        env = dict(os.environ) if plan["batch"] else env
        pipe = subprocess.PIPE
        self._srun = subprocess.Popen(_command(plan), stdin=pipe, stdout=pipe, env=env, bufsize=0)

    def _interrupt(self) -> None:
        self.interrupted = self.interrupted or time.time()

    def send(self, **order: object) -> None:
        assert self._srun.stdin
        data = records.message(order)
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(self._srun.stdin.fileno(), data) :]

    def receive(self, timeout: float) -> "list[dict[str, Any]]":
        """The replicas' news."""
        assert self._srun.stdout
        if self.ended or not select.select([self._srun.stdout], [], [], timeout)[0]:
            return []
        found = records.read_messages(self._srun.stdout.fileno(), self._pending)
        self.ended = found is None
        if found is None or any("interrupted" in news for news in found):
            self._interrupt()
        self.tasks.update({news["task"]: news for news in found or () if "task" in news})
        self.pieces += [news for news in found or () if "script" in news]
        return [news for news in found or () if "replica" in news]

    def abandon(self, why: str) -> None:
        """Leave the rest to Slurm, which takes a node out of service if it cannot be cleared."""
        sys.stderr.write(f"oarlock: {why}\n")
        self._interrupt()
        self._srun.kill()
        self.ended = True

    def close(self) -> None:
        """Have the tasks exit, and wait for that."""
        self.send(exit=True)
        while not self.ended:
            self.receive(60)
        self._srun.wait()


def _command(plan: "dict[str, Any]") -> "list[str]":
    task = ["-IS", f"{plan['folder']}/agent.zip", plan["folder"]]
    if plan["batch"]:  # a step of ours would hold what the script's own steps need
        return [sys.executable, *task]
    words = ["srun", f"--ntasks={len(plan['tasks'])}", "--mpi=none", "--export=ALL", "--input=all"]
    words += ["--kill-on-bad-exit=1", "--wait=0"]
    if "SLURM_CPUS_PER_TASK" in os.environ:  # some versions do not inherit it
        words.append(f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}")
    python = sys.executable
    if plan["container"] == "pyxis":
        image = next(iter(plan["replicas"].values()))["image"]
        image = re.sub(r"^(?:docker://)?([\w-]+[.:][\w.:-]+)/", r"\1#", image)
        mounts = ",".join(f"{path}:{path}" for path in shared_folders(plan))
        words += [f"--container-image={image}", f"--container-mounts={mounts}"]
        python = "python3"
    return [*words, python, *task]


def shared_folders(plan: "dict[str, Any]") -> "list[str]":
    """What a container must see."""
    job = os.path.dirname(plan["folder"])
    others = filter(None, (plan["cwd"], plan["output"], plan["input"]))
    return [job, *sorted({path for path in others if not f"{path}/".startswith(f"{job}/")})]
