"""What subjects share: interleaved sampling, scratch homes and results.

This does not import oarlock: pages shared with the harness would lower its measured memory.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

BIN = Path(sys.executable).parent
TIMEOUT = 300


@dataclass(frozen=True)
class Result:
    """A cost, so less is better. The target is `measured / baseline <= at_most`."""

    what: str
    measured: float
    baseline: float
    against: str
    at_most: float
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.measured / self.baseline

    @property
    def met(self) -> bool:
        return self.ratio <= self.at_most


def require(condition: object, problem: str) -> None:
    """Refuse a figure for work that was not done."""
    if not condition:
        raise RuntimeError(problem)


def until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        require(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.05)


class Stopwatch:
    """Has `seconds` once its `with` block is over."""

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start


class Command:
    """A running program. Its output goes to files, which no reader or daemon can hold up."""

    def __init__(self, args: list[str], folder: Path, env: dict[str, str]) -> None:
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                args, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )

    def finish(self, status: int | None = 0) -> str:
        """Its standard output, once it has exited with `status`; with any, if that is None."""
        # Popen.wait(timeout) polls, which would add up to 50 ms to a timing.
        watchdog = threading.Timer(TIMEOUT, self.process.kill)
        watchdog.start()
        try:
            code = self.process.wait()
        finally:
            watchdog.cancel()
        errors = self._stderr.read_text(errors="replace")[-2000:]
        require(status in (None, code), f"{self.process.args[:3]} exited with {code}:\n{errors}")
        return self._stdout.read_text(errors="replace")


class Scratch:
    """A folder and an Oarlock home, in which one command runs at a time."""

    def __init__(self, folder: Path, config: str) -> None:
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir(mode=0o700)
        (self.home / "config.toml").write_text(config)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("OARLOCK_")} | {
            "OARLOCK_HOME": str(self.home),
            "KUBECONFIG": str(folder / "no-kubeconfig"),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        # An editable Oarlock would be compiled at every start, and its baselines would not.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def start(self, *args: object) -> Command:
        return Command([str(arg) for arg in args], self.folder, self.env)

    def run(self, *args: object) -> str:
        return self.start(*args).finish()

    def oarlock(self, *args: object) -> str:
        return self.run(BIN / "oarlock", *args)

    def json(self, *args: object) -> Any:
        return json.loads(self.oarlock(*args, "--json"))

    def processes(self) -> list[psutil.Process]:
        """Everything that its commands have started, however detached."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("OARLOCK_HOME") == str(self.home):
                    found.append(process)
        return found

    def settle(self) -> None:
        """Wait until nothing runs, so that no sample pays for or profits from an earlier one."""
        until(lambda: not self.processes(), "the last sample's processes to exit")

    def kill(self) -> None:
        def all_gone() -> bool:
            # Again and again, because Oarlock's processes revive one another.
            processes = self.processes()
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            return not processes

        until(all_gone, "killed processes to exit")


class Bench(contextlib.ExitStack):
    """One subject's run. Whatever a subject pushes onto it is cleaned up at the end."""

    def __init__(self, rounds: int) -> None:
        super().__init__()
        self.rounds = rounds

    def scratch(self, config: str = "") -> Scratch:
        folder = Path(tempfile.mkdtemp(prefix="oarlock-bench-"))
        self.callback(shutil.rmtree, folder)
        scratch = Scratch(folder, config)
        self.callback(scratch.kill)
        return scratch

    def medians(self, *samplers: Callable[[], float]) -> list[float]:
        """Each sampler's median, after a warm-up. They take turns, so drift hits all alike."""
        samples: list[list[float]] = [[] for _ in samplers]
        turns = list(zip(samplers, samples, strict=True))
        for _ in range(1 + self.rounds):
            for sampler, values in turns:
                values.append(sampler())
            turns.reverse()
        return [statistics.median(values[1:]) for values in samples]
