"""On Slurm: runs the real srun, to learn how it ends and to let its tasks save when stopped."""

import contextlib
import os
import re
import shutil
import signal
import subprocess

from . import job, signals


def main(*words: str) -> int:
    folders = [one for one in os.environ.get("PATH", "").split(":") if one != job.FOLDER]
    path = ":".join([*folders, os.environ.get("OARLOCK_SBATCH_PATH", "")])
    program, about, stopped = shutil.which("srun", path=path), job.load(), []
    if not program:
        job.say("srun: command not found")
        job.report("failed", "srun is not on the PATH")
        return 127
    job.report("spread")
    srun = subprocess.Popen([program, *words], close_fds=False)

    def forward(number: int) -> None:
        stopped.append(number in signals.STOPS)
        # srun would answer TERM by killing its tasks at once.
        if not (number == signal.SIGTERM and _terminate_step(srun.pid, path)):
            srun.send_signal(number)

    signals.forward(forward, unseen=about["warn_signal"] if about["signal_script"] else None)
    code = srun.wait()
    code = 128 - code if code < 0 else code
    if code and not any(stopped):
        job.report("failed", f"srun exited with code {code}: {' '.join(words)}")
    return code


def _terminate_step(pid: int, path: str) -> bool:
    """Send TERM to the tasks of the step that this srun has started. False if it has none."""
    env, job_id = {**os.environ, "PATH": path}, os.environ["SLURM_JOB_ID"]
    own = rf"(?s)^(\d+\.\d+) .*SrunHost:Pid=(\S+):{pid}\b"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.check_output(["scontrol", "show", "step", job_id], env=env, timeout=10)
        found = (re.search(own, text) for text in os.fsdecode(listed).split("StepId="))
        steps = [match.group(1) for match in found if match]
        scancel = ["scancel", "--quiet", "--signal=TERM", *steps]
        return bool(steps) and not subprocess.call(scancel, env=env, timeout=10)
    return False
