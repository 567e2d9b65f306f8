"""A replica's command. The first becomes the script, and the others only serve its steps."""

import os
import re
import shlex
import signal
import sys
import tempfile
from typing import Any

from . import job, output

# What a login would set anyway, so `--export=NONE` leaves it.
_LOGIN = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TMPDIR|PWD|\w+_VISIBLE_DEVICES|(OARLOCK|SLURMD?)_\w+"
)


def main(*arguments: str) -> int:
    about, env = job.load(), os.environ
    if not about["on_slurm"]:
        from . import allocation

        _leave_slurm(about)
        if env["OARLOCK_INDEX"] != "0":
            return allocation.serve(about)
        allocation.serve_in_background(about)
        env.update(allocation.variables(about))
    _export(about)
    env.update(about["variables"], SLURM_SUBMIT_DIR=os.getcwd())
    if env["OARLOCK_ATTEMPT"] != "1":
        env["SLURM_RESTART_COUNT"] = str(int(env["OARLOCK_ATTEMPT"]) - 1)
    env[job.STATE] = f"{env.get('OARLOCK_TEMP_DIR') or tempfile.mkdtemp()}/sbatch"
    env["OARLOCK_SBATCH_PYTHON"] = sys.executable
    env["OARLOCK_SBATCH_FILES"] = job.FOLDER
    env["OARLOCK_SBATCH_PATH"] = env.get("PATH", os.defpath)
    env["PATH"] = f"{job.FOLDER}:{env['OARLOCK_SBATCH_PATH']}"
    env["OARLOCK_SBATCH_BASH_ENV"] = env.get("BASH_ENV", "")
    env["BASH_ENV"] = "${OARLOCK_SBATCH_FILES}/bash_env"
    job.report("started")
    words = [*about["interpreter"], f"{job.FOLDER}/slurm_script"] if about["interpreter"] else []
    words += arguments
    try:
        if about["chdir"]:
            os.chdir(about["chdir"])
            env["PWD"] = os.getcwd()
        output.copy_to_files(about["output"], about["error"])
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execvp(words[0], words)
    except OSError as error:
        what = shlex.quote(error.filename or words[0])
        job.say(f"oarlock: cannot start the script: {what}: {error.strerror}")
        return 127


def _leave_slurm(about: Any) -> None:
    """Any real Slurm command that is reached all the same fails on reading this configuration."""
    for name in list(os.environ):
        if re.match(r"(SLURMD?|SBATCH|SRUN|PMIX?)_", name) and name not in about["own"]:
            del os.environ[name]
    os.environ["SLURM_CONF"] = f"{job.FOLDER}/slurm.conf"


def _export(about: Any) -> None:
    if about["export"] is not None:
        for name in set(about["shell"]) - {*about["export"], *about["own"]}:
            if not _LOGIN.fullmatch(name):
                os.environ.pop(name, None)
