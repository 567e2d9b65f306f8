"""The controller as a real process: started on demand, killed, reconfigured."""

import os
import random
import signal
import threading
from collections import Counter

import psutil
import pytest

from oarlock._controller.workqueue import WorkQueue
from scratch import alive, eventually

pytestmark = pytest.mark.slow

UNTIL_GO = "until [ -e go ]; do sleep 0.01; done"


def slots(count):
    return f"[runtimes.local]\ncapacity = {{ cpu = {count} }}\n"


def test_twenty_simultaneous_submits_lose_nothing_and_keep_to_the_quota(oarlock):
    oarlock.configure(slots(8) + "[queues.q]\nmax = { cpu = 3 }")
    command = f"echo + $OARLOCK_JOB_ID >> marks; {UNTIL_GO}; sleep 0.05; echo - x >> marks"
    arguments = ("submit", "--queue", "q", "--cpu", 1, "--", "sh", "-c", command)
    submitters = [oarlock.start(*arguments) for _ in range(20)]
    ids = [submitter.communicate()[0].strip() for submitter in submitters]
    assert [submitter.returncode for submitter in submitters] == [0] * 20
    marks = oarlock.folder / "marks"
    eventually(lambda: marks.exists() and marks.read_text().count("+") == 3)
    oarlock.write("go", "")
    oarlock("wait", *ids)
    running = most = 0
    for sign, _ in (lines := [line.split() for line in marks.read_text().splitlines()]):
        running += 1 if sign == "+" else -1
        most = max(most, running)
    assert most == 3
    assert sorted(job for sign, job in lines if sign == "+") == sorted(set(ids))
    assert len(set(ids)) == 20


def test_replicas_outlive_the_controller_and_a_supervisor_revives_it(oarlock):
    oarlock.configure(slots(1))
    first = oarlock.submit("--cpu", 1, "--", "sh", "-c", f"echo once; {UNTIL_GO}")
    second = oarlock.submit("--cpu", 1, "--", "touch", "second-ran")
    oarlock.until(first, "running")
    os.kill(controller := oarlock.controller(), signal.SIGKILL)
    eventually(lambda: not alive(controller))
    oarlock.write("go", "")
    eventually((oarlock.folder / "second-ran").exists)
    eventually(lambda: not oarlock.processes())
    assert [oarlock.client.status(job).status for job in (first, second)] == ["succeeded"] * 2
    assert oarlock.log(first) == "once\n"


def test_a_supervisor_revives_a_controller_that_dies_with_its_news_unread(oarlock):
    oarlock.configure(slots(1))
    first = oarlock.submit("--cpu", 1, "--", "sh", "-c", UNTIL_GO)
    oarlock.submit("--cpu", 1, "--", "touch", "second-ran")
    oarlock.until(first, "running")
    controller = psutil.Process(oarlock.controller())
    controller.suspend()
    eventually(lambda: controller.status() == psutil.STATUS_STOPPED)
    oarlock.write("go", "")
    eventually(lambda: not [*oarlock.home.glob(f"jobs/{first}/*/*/control")])
    controller.kill()
    eventually((oarlock.folder / "second-ran").exists)


def test_killing_the_controller_at_random_starts_nothing_twice(oarlock):
    oarlock.configure(slots(4))
    chance = random.Random(1)
    command = "echo $OARLOCK_JOB_ID $OARLOCK_ATTEMPT $OARLOCK_INDEX >> marks; sleep 0.02"
    job = {"roles": {"w": {"command": command, "replicas": 2, "resources": {"cpu": 1}}}}
    ids = [info.id for info in oarlock.client.submit_all([job] * 40)]
    kills = 0
    while kills < 8 and not oarlock.client.status(ids[-1]).status.final:
        goal = len(oarlock.client.events()) + chance.randint(1, 12)
        eventually(lambda g=goal: len(oarlock.client.events()) >= g or not oarlock.processes())
        controller = oarlock.controller()
        for process in oarlock.processes():
            if process.pid == controller:
                process.kill()
                kills += 1
    oarlock("wait", *ids)
    starts = Counter((oarlock.folder / "marks").read_text().splitlines())
    assert starts == {f"{job} 1 {index}": 1 for job in ids for index in (0, 1)}
    assert kills > 0


def test_after_a_reboot_the_job_restarts_at_no_cost_in_max_restarts(oarlock):
    job = oarlock.submit("--", "sh", "-c", "[ $OARLOCK_ATTEMPT = 2 ] || exec sleep 600")
    oarlock.until(job, "running")
    oarlock.switch_off()
    assert oarlock.json("wait", job)[0]["attempt"] == 2


def test_a_changed_configuration_is_picked_up_and_a_broken_one_is_not(oarlock):
    oarlock.configure(slots(1))
    first, second = (oarlock.submit("--cpu", 1, "--", "sleep", 600) for _ in range(2))
    oarlock.until(first, "running")
    oarlock.configure(slots(2))
    oarlock.until(second, "running")
    oarlock.configure("[runtimes.local]\ncapacty = 1")
    refusal = oarlock("submit", "--", "true", status=2).stderr
    assert "config.toml: runtimes.local.capacty: unknown key; did you mean 'capacity'" in refusal
    assert "last good configuration" in oarlock("stop", first, second).stderr
    assert "capacty" in oarlock("doctor", status=1).stdout


def test_a_configuration_that_vanishes_lifts_no_limit(oarlock):
    oarlock.configure(slots(1))
    first, second = (oarlock.submit("--cpu", 1, "--", "sleep", 600) for _ in range(2))
    oarlock.until(first, "running")
    (oarlock.home / "config.toml").unlink()
    eventually(lambda: "missing or empty" in (oarlock.home / "driver.log").read_text())
    assert oarlock.json("status", second)["status"] == "queued"


def test_a_home_remembers_its_configuration(oarlock):
    mine, other = oarlock.write("mine.toml", "[queues.mine]"), oarlock.write("other.toml", "")
    job = oarlock("--config", mine, "submit", "--queue", "mine", "--", "sleep", 600).stdout.strip()
    assert "mine" in oarlock("queue", "list").stdout
    assert str(mine) in oarlock("list", "--config", other, status=2).stderr
    oarlock("stop", job)
    assert "mine" not in oarlock("queue", "list", env={"OARLOCK_CONFIG": str(other)}).stdout
    assert "cannot be read" in oarlock("list", "--config", "absent.toml", status=2).stderr


def test_the_work_queue_merges_repeats_serialises_a_key_and_retries():
    calls, entered, release = [], threading.Event(), threading.Event()

    def handle(key):
        calls.append(key)
        if key == "slow":
            entered.set()
            release.wait()
        elif calls.count("flaky") == 1:
            raise ValueError

    queue = WorkQueue(handle, workers=2)
    queue.add("slow")
    entered.wait()
    for key in ("slow", "slow", "slow", "flaky"):
        queue.add(key)
    eventually(lambda: calls.count("flaky") == 2)
    assert calls.count("slow") == 1
    release.set()
    eventually(lambda: not queue.busy())
    queue.close()
    assert calls.count("slow") == 2
