"""Someone sets the clock by a day, either way. Deadlines keep to the time that really passes."""

import contextlib

import pytest

from oarlock._host import clock_steps
from oarlock.testing import Simulation
from scratch import eventually

pytestmark = pytest.mark.parametrize("step", [86400, -86400])
# Every Python that starts under it reads the time as shifted by what a file says.
SHIFTED = """
import pathlib, time
real = time.time
time.time = lambda: real() + float(pathlib.Path({!r}).read_text())
"""


@pytest.fixture
def sim(tmp_path, monkeypatch, step):
    """`sim.set_clock()` steps its clock, where `advance` lets time pass."""
    booted_at = [0.0]
    monkeypatch.setattr(clock_steps, "boot", lambda _clock: ("boot", booted_at[0]))
    with contextlib.closing(Simulation(tmp_path, "capacity = { gpu = 1 }")) as sim:

        def set_clock():
            sim.cluster.clock.now += step
            booted_at[0] += step

        sim.set_clock = set_clock
        yield sim


def submit(sim, gpu=0, **keys):
    job = sim.client.submit({"roles": {"w": {"command": "x", "resources": {"gpu": gpu}}}, **keys})
    sim.settle()
    return job.id


@pytest.mark.parametrize("controller", ["running", "absent"])
def test_deadlines_come_neither_early_nor_late(sim, controller):
    timed, waiting = submit(sim, 1, timeout=100), submit(sim, 1, pending_timeout=99.5)
    restarting, brief = submit(sim, max_restarts=1, restart_backoff=100), submit(sim, ttl=100)
    sim.cluster.exit(restarting, code=1)
    sim.cluster.exit(brief)
    sim.advance(50)
    if controller == "absent":
        sim.restart()
    sim.set_clock()

    def statuses():
        found = {job.id: job.status for job in sim.client.list()}
        return [found.get(job) for job in (timed, waiting, restarting, brief)]

    sim.advance(49)
    assert statuses() == ["running", "queued", "restarting", "succeeded"]
    sim.advance(1)
    assert statuses() == ["failed", "failed", "running", None]


def test_a_job_submitted_just_after_the_step_has_its_whole_time(sim):
    submit(sim, 1)
    sim.set_clock()
    job = submit(sim, 1, pending_timeout=10)
    sim.advance(9)
    assert sim.client.status(job).status == "queued"
    sim.advance(1)
    assert sim.client.status(job).status == "failed"


def test_a_step_is_no_stall(sim):
    job = submit(sim, stall_timeout=60)
    sim.cluster.print(job, "w-0", "step 1\n")
    sim.set_clock()
    sim.advance(59)
    assert sim.client.status(job).status == "running"
    sim.cluster.print(job, "w-0", "step 2\n")
    sim.advance(60)
    assert sim.client.status(job).reason.startswith("stalled")


def test_a_failure_just_before_a_step_is_not_called_a_timeout(sim):
    job = submit(sim, timeout=60)
    sim.cluster.exit(job, code=9)
    sim.set_clock()
    sim.settle()
    assert sim.client.status(job).reason == "w-0 exited with code 9"


def test_a_real_controller_follows_a_step(oarlock, step):
    shift = oarlock.write("shift", "0")
    site = oarlock.write("site/sitecustomize.py", SHIFTED.format(str(shift))).parent
    env = {"PYTHONPATH": str(site)}
    command = "echo $OARLOCK_ATTEMPT >> starts; until [ -e go ]; do sleep 0.01; done"
    command += "; [ $OARLOCK_ATTEMPT = 2 ]"
    job = oarlock.submit("--timeout", "1h", "--max-restarts", 1, "--", "sh", "-c", command, env=env)
    eventually((oarlock.folder / "starts").exists)
    oarlock.write("next", str(step)).rename(shift)
    oarlock.write("go", "")
    assert oarlock.json("wait", job, env=env)[0]["attempt"] == 2
