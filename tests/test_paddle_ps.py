"""Parameter-server training with real Paddle 3.0.0."""

import contextlib
import re
import signal
import tomllib

import psutil
import pytest

from scratch import ROOT, alive, eventually

pytestmark = pytest.mark.paddle_ps

EXAMPLE = ROOT / "examples" / "paddle" / "parameter_server"
NO_BARRIERS = "gloo is not initialized"
# The example, with trainers that pause before their first pass until the test has struck.
GATED = f"""
    import os, runpy, time
    import paddle

    def train(*args, train=paddle.static.Executor.train_from_dataset, go=os.path.abspath("go")):
        while not os.path.exists(go):
            time.sleep(0.01)
        train(*args)

    paddle.static.Executor.train_from_dataset = train
    runpy.run_path({str(EXAMPLE / "train.py")!r}, run_name="__main__")
"""


def processes(oarlock, role, index=None):
    found = []
    for process in oarlock.processes():
        with contextlib.suppress(psutil.Error):
            env = process.environ()
            if env.get("OARLOCK_ROLE") == role and index in (None, int(env["OARLOCK_INDEX"])):
                found.append(process)
    return found


def assert_converged(oarlock, job, trainer):
    losses = dict(re.findall(r"(first|final) loss (\S+)", oarlock.log(job, replica=trainer)))
    assert float(losses["first"]) > 1
    assert float(losses["final"]) < 0.001
    return losses


def start_gated(oarlock, **options):
    """The job's id, once both trainers have joined the pservers."""
    keys = tomllib.loads((EXAMPLE / "job.toml").read_text())
    keys["options"]["paddle"].update(options)
    keys["roles"]["pserver"]["command"] = ["python", str(EXAMPLE / "train.py")]
    oarlock.write("train.py", GATED)
    job = oarlock.client.submit(keys).id
    oarlock.until(job, "running", timeout=120)
    eventually(lambda: oarlock.log(job).count("first loss") == 2, timeout=120)
    return job


def kill(oarlock, role, index):
    (process,) = processes(oarlock, role, index)
    process.send_signal(signal.SIGKILL)


def test_the_example_converges_and_its_pservers_are_gone(oarlock):
    files = sorted(EXAMPLE.iterdir())
    job = oarlock.submit(EXAMPLE / "job.toml")
    oarlock.until(job, "running", timeout=120)
    pservers = processes(oarlock, "pserver")
    assert len(pservers) == 3  # with the gloo store

    info = oarlock.client.wait(job, timeout=150)
    assert (info.status, info.reason) == ("succeeded", "")
    one, other = (assert_converged(oarlock, job, f"trainer-{n}") for n in (0, 1))
    assert one["first"] == other["first"]
    assert NO_BARRIERS not in oarlock.log(job, replica="trainer-0")
    assert [r.status for r in info.replicas if r.role == "pserver"] == ["terminated"] * 2
    assert not any(alive(process.pid) for process in pservers)
    assert sorted(EXAMPLE.iterdir()) == files


def test_a_fault_tolerant_job_survives_a_killed_trainer(oarlock):
    job = start_gated(oarlock, fault_tolerant=True)
    kill(oarlock, "trainer", 0)
    eventually(lambda: oarlock.client.status(job).reason == "going on without trainer-0")
    oarlock.write("go", "")

    info = oarlock.client.wait(job, timeout=120)
    assert (info.status, info.attempt) == ("succeeded", 1)
    assert [r.exit_code for r in info.replicas if r.role == "trainer"] == [137, 0]
    assert_converged(oarlock, job, "trainer-1")
    assert NO_BARRIERS in oarlock.log(job, replica="trainer-1")
    assert processes(oarlock, "pserver") == []


def test_a_killed_pserver_is_named_and_the_gang_restarts(oarlock):
    job = start_gated(oarlock, restart_limit=1)
    kill(oarlock, "pserver", 1)
    oarlock.write("go", "")

    info = oarlock.client.wait(job, timeout=150)
    assert (info.status, info.attempt) == ("succeeded", 2)
    (restart,) = (e.message for e in oarlock.client.events(job) if e.type == "restarting")
    assert restart.startswith("pserver-1 was killed by SIGKILL")
    assert restart.endswith("[restart_limit: 1 of 1]")
    assert_converged(oarlock, job, "trainer-0")
