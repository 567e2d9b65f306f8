"""The stand-in for srun."""

import os
import re
import resource
import shutil
import signal
import time
from typing import TYPE_CHECKING, Any

from . import job, signals, tasks
from .arguments import Arguments
from .job import RefusedError
from .layout import Layout
from .streams import Printer, Streams

if TYPE_CHECKING:
    from oarlock_mpi import rsh
else:
    import oarlock_rsh as rsh


def main(*words: str) -> int:
    if words in (("--version",), ("-V",)):
        print("slurm 22.05.0 (Oarlock's stand-in)")
        return 0
    try:
        step = Step(Arguments(list(words)), job.load())
        code = step.run()
    except (RefusedError, rsh.RshError, OSError) as error:
        job.say(f"srun: error: {error}")
        job.report("failed", f"srun failed: {error}")
        return 1
    if code and not step.signalled:
        job.report("failed", f"srun exited with code {code}: {' '.join(words)}")
    return code


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        if text.lower() in ("infinite", "unlimited", "-1"):
            return 0
        raise RefusedError("Invalid --time specification")
    days, parts = match.group(1), [int(part) for part in match.group(2).split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    total = int(days or 0) * 86400 + sum(part * units[n] for n, part in enumerate(parts))
    return -(-total // 60) * 60


class Step:
    def __init__(self, arguments: Arguments, about: Any) -> None:
        self._arguments, self._about = arguments, about
        self._limit = _seconds(arguments.values.get("time", "0"))
        self._wait = arguments.number("wait", least=0)
        self._layout = Layout(arguments, about)
        self._running: dict[rsh.Command, tuple[str, Printer]] = {}
        self.signalled = False
        if arguments.values.get("mpi", "none") != "none" and self._layout.size > 1:
            fix = "use mpirun, or leave it out if the program does not use MPI"
            raise RefusedError(f"--mpi={arguments.values['mpi']} works only on Slurm; {fix}")
        if arguments.values.get("jobid", "") not in ("", os.environ.get("SLURM_JOB_ID")):
            raise RefusedError("--jobid can name only this job")

    def run(self) -> int:
        # The replicas' supervisors give the job's warning to the tasks themselves.
        signals.forward(self._forward, unseen=self._about["warn_signal"])
        self._start()
        return self._follow()

    def _forward(self, number: int) -> None:
        self.signalled = self.signalled or number in signals.STOPS
        for command in list(self._running):
            command.send_signal(number)

    def _start(self) -> None:
        arguments, layout, replicas = self._arguments, self._layout, list(rsh.servers())
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < 4 * layout.size < hard:  # each task has a connection
            resource.setrlimit(resource.RLIMIT_NOFILE, (4 * layout.size, hard))
        shared = {**tasks.exported(arguments), **tasks.of_step(arguments, layout)}
        streams = Streams(arguments, layout.size, lambda: self._forward(signal.SIGTERM))
        words = list(arguments.command)
        cwd = os.path.abspath(arguments.values.get("chdir", "."))
        # Slurm finds a program in the working directory too, and without an exported PATH.
        if "/" not in words[0] and not shutil.which(words[0], path=shared.get("PATH", "")):
            found = shutil.which(words[0], path=f"{os.environ.get('PATH', '')}:{cwd}")
            words[0] = found or words[0]
        for share in layout.shares:
            node = rsh.ask(replicas[share.index], "describe")
            for local, number in enumerate(share.tasks):
                env = tasks.of_task(shared, layout, share, local, node, self._about)
                known = {name: value for name, value in env.items() if value is not None}
                printer, stdin = streams.printer_of(known), streams.input_of(known)
                command = rsh.Command(
                    replicas[share.index], words, env=env, cwd=cwd, stdin=stdin, output=printer
                )
                self._running[command] = (f"{layout.names[share.index]}: task {number}", printer)
            if share.index:
                job.report("spread")
        streams.broadcast()
        if self.signalled:  # while only some had started
            self._forward(signal.SIGTERM)

    def _check_for_mpi(self) -> None:
        if self._layout.size > 1 and any(one.saw_singletons for _, one in self._running.values()):
            raise RefusedError("off Slurm, srun cannot join MPI's ranks; start them with mpirun")

    def _follow(self) -> int:
        """The highest of the tasks' exit codes."""
        never, highest = float("inf"), 0
        end_at, kill_at = time.monotonic() + (self._limit or never), never
        while self._running:
            time.sleep(0.02)
            now = time.monotonic()
            self._check_for_mpi()
            for command in [one for one in self._running if one.returncode is not None]:
                self._check_for_mpi()
                (name, printer), code = self._running.pop(command), command.wait()
                printer.flush()
                code = 128 + signal.SIGKILL if now > kill_at else code
                highest = max(highest, code)
                if code:
                    job.say(f"srun: error: {name}: Exited with exit code {code}")
                at_once = code and self._arguments.is_on("kill-on-bad-exit")
                end_at = min(end_at, now if at_once else now + (self._wait or never))
            if now >= end_at and kill_at == never and self._running:
                job.say(f"srun: Terminating step {self._layout.step}")
                kill_at, highest = now + self._about["grace_period"], highest or 1
                for command in self._running:
                    command.send_signal(signal.SIGTERM)
            for command in self._running if now > kill_at else ():
                command.kill()
        return highest
