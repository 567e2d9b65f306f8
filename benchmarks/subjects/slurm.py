"""On the Slurm test cluster: time to the first line and to a restart, and queries a minute.

A line counts when it is in the shared folder for bare Slurm, and in the home for Oarlock.
Both use an ssh connection that is already open. Queries are counted by Slurm itself, with sdiag.
Slurm starts batch jobs once a second, so the first figure is a mean over starts spread across one.
"""

import contextlib
import re
import shlex
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Bench, Result, Stopwatch, require
from subjects.chaos import enter_home

_PHASES = 20
_JOBS = 100
_SECONDS = 60
# The first run prints the time and fails. The next prints the time.
_CRASH = 'date +%s.%N >>{0}; [ "$(wc -l <{0})" = 2 ] || {1}'


def measure(bench: Bench) -> Iterator[Result]:
    from slurm_lab import SlurmLab  # on the path that `chaos` adds

    with contextlib.closing(SlurmLab(enter_home(bench))) as lab:
        samples = [
            (first_line(lab, n / _PHASES), bare_first_line(lab, n / _PHASES))
            for n in range(-1, _PHASES)
        ]
        ours, theirs = map(statistics.mean, zip(*samples[1:], strict=True))  # after a warm-up
        yield Result("Slurm: `submit` to the first line", ours, theirs, "`ssh sbatch`", 3)
        ours, theirs = (
            statistics.median(restart(lab, requeue=requeue) for _ in range(3))
            for requeue in (False, True)
        )
        yield Result("Slurm: a crash to the next first line", ours, theirs, "a requeue", 1 / 5)
        settle(lab)  # or the requeued job, which is just ending, is counted among those that stay
        one, many = queries(lab, 1), queries(lab, _JOBS - 1)
        what = f"Slurm: queries a minute, {_JOBS} jobs"
        yield Result(what, many, one, "1 job", 1, "")
        yield Result(what, many, 6, "the limit", 1, "")


def soon(condition: Any) -> None:
    deadline = time.monotonic() + 200
    while not condition():
        require(time.monotonic() < deadline, "a job did not start")
        time.sleep(0.005)


def settle(lab: Any, phase: float = 0) -> None:
    from slurm_lab import run

    soon(lambda: time.sleep(0.1) or not run("squeue", "-h"))
    soon(lambda: all("ssh" in process.name() for process in lab.oarlock.processes()))
    time.sleep((phase - time.time()) % 1)


def first_line(lab: Any, phase: float) -> float:
    settle(lab, phase)
    with Stopwatch() as watch:
        job = lab.oarlock.submit("--", "echo", "hi")
        log = lab.oarlock.home / "jobs" / job / "attempt-1/worker-0/log.0"
        soon(lambda: log.exists() and log.stat().st_size)
    require(lab.oarlock.client.wait(job).status == "succeeded", "the job failed")
    return watch.seconds


def sbatch(lab: Any, *flags: str) -> None:
    from slurm_lab import run

    socket = f"-oControlPath={lab.shared}/socket"
    shared = ("-oControlMaster=auto", socket, "-oControlPersist=10m")
    run(
        "ssh", "-F", lab.options["ssh_config"], *shared, "lab-login", shlex.join(["sbatch", *flags])
    )


def bare_first_line(lab: Any, phase: float) -> float:
    settle(lab, phase)
    output = Path(lab.shared, "bare.out")
    output.unlink(missing_ok=True)
    with Stopwatch() as watch:
        sbatch(lab, f"--output={output}", "--wrap=echo hi")
        soon(lambda: output.exists() and output.stat().st_size)
    return watch.seconds


def restart(lab: Any, *, requeue: bool) -> float:
    """With the job's default `restart_backoff` of a second."""
    settle(lab)
    times = Path(lab.shared, "times")
    times.unlink(missing_ok=True)
    if requeue:
        script = _CRASH.format(times, "scontrol requeue $SLURM_JOB_ID")
        sbatch(lab, "--output=/dev/null", f"--wrap={script}")
    else:
        lab.oarlock("run", "--max-restarts", 1, "--", "sh", "-c", _CRASH.format(times, "exit 1"))
    soon(lambda: times.exists() and len(times.read_text().split()) == 2)
    crash, again = map(float, times.read_text().split())
    return again - crash


def queries(lab: Any, more: int) -> float:
    """Once `more` jobs have been added. The nodes have GPUs for 12, and the rest wait."""
    from slurm_lab import run

    job = {"roles": {"worker": {"command": "sleep 3600", "resources": {"gpu": 1}}}}
    total = len(lab.slurm_ids(states="pending,running")) + more
    lab.oarlock.client.submit_all([job] * more)
    soon(lambda: time.sleep(1) or len(lab.slurm_ids(states="pending,running")) == total)
    time.sleep(_SECONDS / 3)
    run("sdiag", "--reset")
    time.sleep(_SECONDS)
    counts = re.findall(r"REQUEST_JOB_(?:USER_)?INFO\w* .* count:(\d+)", run("sdiag"))
    require(counts, "Slurm saw no query")
    return sum(map(int, counts))
