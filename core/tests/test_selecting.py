"""Telling jobs apart, and choosing which ones a command is about."""

import os
import subprocess

import pexpect
import pytest

from oarlock import Hosting, InputError, NotFoundError
from oarlock._host.submission import requests
from scratch import eventually

SLEEPER = {"roles": {"w": {"command": "sleep 600"}}}


def job(command, **keys):
    return {"roles": {"w": {"command": command}}, **keys}


def statuses(oarlock):
    return {info.id: str(info.status) for info in oarlock.client.list(limit=None)}


def test_a_job_shows_what_it_ran(oarlock):
    long = "python train.py --data /a/very/long/path/to/the/data --model resnet50 --lr {} --seed 1"
    commands = [long.format(f"0.{n}").split() for n in range(1, 13)]
    first, *_ = oarlock.client.submit_all([job(c, suspend=True) for c in commands])
    assert first.commands == {"w": tuple(commands[0])}
    assert oarlock.json("status", first.id)["commands"] == {"w": commands[0]}
    assert " ".join(commands[0]) in oarlock("status", first.id).stdout
    rows = oarlock("list").stdout.splitlines()[1:]
    assert [row.partition("python train.py ")[2].split()[:3] for row in rows[::-1]] == [
        ["...", "--lr", f"0.{n}"] for n in range(1, 13)
    ]


@pytest.mark.parametrize("columns", [80, 200])
def test_a_narrow_terminal_breaks_no_word_of_the_list(oarlock, columns):
    command = "echo a fairly long reason for this; exit 3"
    oarlock.client.run(job(command, name="transformers"))
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "1", "COLUMNS": str(columns)}
    shown = pexpect.run("oarlock list", env=env, encoding="utf-8", dimensions=(24, columns))
    assert all(part in shown for part in (" transformers ", "failed", command, "with code 3"))


def test_the_start_of_an_id_is_enough_once_it_reaches_the_random_part(sim, monkeypatch):
    ids = iter(["train-bcd2222", "train-bcf2222", "train-bcd2-xxxxxxx"])
    monkeypatch.setattr(requests, "new_id", lambda _: next(ids))
    first, second = sim.submit(name="train"), sim.submit(name="train")
    assert (sim["train-bcd"].id, sim["train-bcf2"].id, sim["train"].id) == (first, second, second)
    with pytest.raises(InputError, match=f"several ids .{first}, {second}"):
        sim["train-bc"]
    for start in ("train-", "tra", "", "train-%"):
        with pytest.raises(NotFoundError):
            sim[start]
    named = sim.submit(name="train-bcd2")
    assert (sim["train-bcd2"].id, sim["train-bcd"].id) == (named, first)


def test_logs_and_status_default_to_the_newest_job(oarlock):
    assert "no job yet" in oarlock("status", status=2).stderr
    for word in ("old", "new"):
        newest = oarlock.client.run(job(f"echo {word}")).id
    assert (oarlock("logs").stdout, oarlock.json("status")["id"]) == ("new\n", newest)


def test_a_name_that_two_live_jobs_share_names_the_other(oarlock):
    older, newer = (info.id for info in oarlock.client.submit_all([SLEEPER] * 2))
    assert older in oarlock("stop", "job").stderr
    assert statuses(oarlock)[newer] == "terminated" != statuses(oarlock)[older]


def test_flags_select_jobs(oarlock):
    good, bad = (oarlock.client.run(job(c, labels={"s": "a"})).id for c in ("true", "false"))
    ours, other = (oarlock.client.submit(SLEEPER, labels={"s": s}).id for s in "bc")
    assert bad in oarlock("wait", "--label", "s=a", status=1).stderr
    oarlock("wait", "--label", "s=a", "--status", "Succeeded")
    oarlock("wait", "--label", "s=misspelt", status=2)
    for command in ("stop", "wait", "delete"):
        oarlock(command, status=2)
        oarlock(command, good, "--all", status=2)
    oarlock("stop", "--label", "s=b")
    assert statuses(oarlock)[ours] == "terminated" != statuses(oarlock)[other]
    oarlock("delete", "--status", "failed", "--status", "terminated")
    oarlock("delete", "--older-than", "30d")
    assert "write 0d" in oarlock("delete", "--older-than", 0, status=2).stderr
    assert statuses(oarlock).keys() == {good, other}
    oarlock("delete", "--older-than", "0s")
    assert statuses(oarlock).keys() == {other}
    oarlock("stop", "--all")
    oarlock("wait", "--all", status=1)
    oarlock("delete", "--all")
    assert statuses(oarlock) == {}


def test_deleting_several_asks_once_and_a_no_deletes_none(oarlock):
    for command in ("true", *["touch $OARLOCK_OUTPUT_DIR/model"] * 2):
        oarlock.client.run(job(command))
    assert oarlock("delete", "--all", input="n\n", status=1).stderr.count("[y/N]") == 1
    assert len(statuses(oarlock)) == 3
    oarlock("delete", "--all", input="y\n")
    assert [*(oarlock.home / "jobs").iterdir()] == []


def test_doctor_gives_the_homes_size(oarlock):
    oarlock.client.run(job("head -c 50000000 /dev/zero > $OARLOCK_OUTPUT_DIR/model"))
    [home] = [check.detail for check in oarlock.client.doctor() if check.name == "home"]
    assert 47 < float(home.partition("size ")[2].partition("Mi")[0]) < 50


@pytest.mark.parametrize("verb", ["suspend", "delete"])
def test_several_jobs_get_their_grace_periods_together(oarlock, verb):
    # Each ends only once all have been asked to.
    trap = "touch $OARLOCK_JOB_ID.asked; until [ $(ls *.asked | wc -l) = 4 ]; do sleep .01; done"
    command = f"trap '{trap}; exit' TERM; echo up; sleep 600 & wait"
    ids = [info.id for info in oarlock.client.submit_all([job(command, grace_period="1h")] * 4)]
    eventually(lambda: all(map(oarlock.log, ids)))
    oarlock(verb, *ids, timeout=120)
    assert [*statuses(oarlock).values()] == ["suspended"] * 4 * (verb == "suspend")


def test_more_jobs_than_open_files_can_be_stopped(oarlock):
    oarlock.client.submit_all([job("true", suspend=True, ttl=0)] * 100)
    stop = ["sh", "-c", "ulimit -n 64; exec oarlock stop --all"]
    said = subprocess.run(stop, capture_output=True, text=True, check=True).stderr
    assert said.count(" terminated") == 100


def test_a_servers_own_client_stops_a_queued_job(oarlock):
    oarlock.configure("[queues.default]\nmax = { jobs = 1 }")
    _, queued = oarlock.client.submit_all([SLEEPER] * 2)
    with Hosting(oarlock.client) as hosting:
        eventually(lambda: "its max is 1" in hosting.status(queued.id).reason)
        hosting.client().stop(queued.id, wait=False)
        eventually(lambda: hosting.status(queued.id).status == "terminated")


def test_a_queue_caps_how_many_jobs_run(simulate):
    sim = simulate("capacity = { gpu = 4 }\n[queues.q]\nmax = { jobs = 2, gpu = 4 }")
    jobs = [sim.submit(queue="q") for _ in range(4)]
    assert sim.statuses(*jobs, sim.submit()) == [*["running"] * 2, *["queued"] * 2, "running"]
    assert "runs 2 jobs, and its max is 2" in sim[jobs[2]].reason
    sim.finish(jobs[0])
    assert sim.statuses(*jobs[1:]) == ["running", "running", "queued"]
    [queue] = [queue for queue in sim.client.queues.list() if queue.name == "q"]
    assert (queue.max_jobs, queue.max.quantities()) == (2, {"gpu": 4})


def test_the_cap_can_be_changed_and_lifted(sim):
    sim.client.queues.create("q", max={"jobs": 1})
    jobs = [sim.submit(queue="q") for _ in range(3)]
    assert sim.client.queues.update("q", max={"gpu": 2}).max_jobs == 1
    for cap, running in ((2, 2), (None, 3)):
        sim.client.queues.update("q", max={"jobs": cap})
        sim.settle()
        assert sim.statuses(*jobs).count("running") == running
    for bad in (0, 1.5, "many"):
        with pytest.raises(InputError, match=r"max\.jobs"):
            sim.client.queues.update("q", max={"jobs": bad})


def test_a_jobs_duration_is_its_own_though_nobody_saw_it_end(sim):
    job_id = sim.submit()
    sim.cluster.clock.now += 25
    sim.cluster.exit(job_id)
    sim.cluster.clock.now += 53
    sim.settle()
    assert sim[job_id].finished_at - sim[job_id].started_at == 25
