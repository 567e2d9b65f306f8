"""Scripts for Lightning, Transformers and Accelerate, and what they learn under plain torchrun."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scratch import BIN, ROOT

_OWN = Path(__file__).with_name("stack_scripts")
SCRIPTS = {
    "lightning": ROOT / "examples/lightning/train.py",
    "transformers": ROOT / "examples/transformers/train.py",
    "fabric": _OWN / "with_fabric.py",
    "accelerate": _OWN / "with_accelerate.py",
}
# What a user of plain torchrun has to add on CPUs.
_JOIN = {"PL_TRAINER_DEVICES": "2", "LT_DEVICES": "2", "ACCELERATE_USE_CPU": "true"}
# Without the pause, gloo's threads now and then abort a Python that is ending.
_RUN = """import atexit, runpy, time
atexit.register(time.sleep, 0.05)
runpy.run_path("train.py", run_name="__main__")"""
QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def place(stack, folder):
    """Puts the stack's script into the folder, as train.py."""
    shutil.copy(SCRIPTS[stack], folder / "train.py")
    for name in ("regression.py", "crash_once.py"):
        shutil.copy(_OWN / name, folder)


def learnt(log, world=2):
    """The weights, which all ranks of one group must share."""
    ends = re.findall(r"rank (\d+) of (\d+): final loss (\S+), weights (\w+)", log)
    assert sorted(end[:2] for end in ends) == [(str(n), str(world)) for n in range(world)], log
    [(loss, weights)] = {end[2:] for end in ends}
    assert float(loss) < 0.1, log
    return weights


@functools.cache
def under_torchrun(stack):
    """What two ranks learn without Oarlock."""
    with tempfile.TemporaryDirectory() as folder:
        place(stack, Path(folder))
        command = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        env = {**os.environ, **QUIET, **_JOIN}
        command += ["--no-python", sys.executable, "-c", _RUN]
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return learnt(result.stdout)


def assert_trains_as_under_torchrun(oarlock, stack, form, *flags):
    place(stack, oarlock.folder)
    env = [word for name, value in QUIET.items() for word in ("--env", f"{name}={value}")]
    result = oarlock("run", "-f", "pytorch", "--name", "job", *env, *flags, *form.split())
    job = oarlock.client.status("job")
    assert learnt(oarlock.log(job.id, attempt=job.attempt)) == under_torchrun(stack)
    assert job.warnings == (), result.stderr
    return job
