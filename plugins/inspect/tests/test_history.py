"""What is recorded of a job's usage, and how it is thinned."""

import os
import threading
from types import SimpleNamespace

import pytest

import oarlock as api
from oarlock_inspect import _history, _recorder, _usage
from oarlock_inspect._recorder import Recorder
from scratch import eventually

pytestmark = pytest.mark.slow

MIB = 1 << 20
CONFIG = '[runtimes.local]\ncapacity = { gpu = 2 }\n[options.inspect]\nusage_every = "1s"'
PRINTED = """\
@time 10.0 0
@process 7 (a) R 1 1 1 0 0 0 0 0 0 0 100 0 0 0
@time 10.5 0
@process 7 (a) R 1 1 1 0 0 0 0 0 0 0 {} 0 0 0
@memory 2048
"""


def test_it_is_recorded_unwatched_and_lasts_until_the_job_is_deleted(oarlock, server):
    oarlock.configure(CONFIG)
    cards = "0, GPU-a, 97, 2048, 81920\n1, GPU-b, [N/A], 512, 81920"
    tool = f"#!/bin/sh\ncase $1 in *utilization*) echo '{cards}' ;; esac"
    oarlock.write("bin/nvidia-smi", tool).chmod(0o755)
    env = {"PATH": f"{oarlock.folder}/bin:{os.environ['PATH']}"}
    server.start(env=env)
    job = server.submit(
        "echo kept >$OARLOCK_OUTPUT_DIR/a; exec sleep 600", role={"resources": {"gpu": 2}}
    )
    folder = oarlock.home / "jobs" / job / "history"

    def lines():
        return sum(path.read_text().count("\n") for path in folder.glob("*.jsonl"))

    eventually(lines)
    server.stop(9)
    with (folder / "usage.jsonl").open("a") as file:
        file.write('{"time":17')  # as that kill might have left it
    before = lines()
    server.start(env=env)
    eventually(lambda: lines() > before)
    server.client.stop(job, force=True)

    found = server.client_as(server.create_token("bo", "viewer")).call("usage-history", job=job)
    assert found["times"] == sorted(set(found["times"]))
    assert found["gpu"].keys() == {"worker-0 GPU 0"}  # the other's is not known, which is not 0
    assert found["gpu"]["worker-0 GPU 0"][: before + 2] == [97] * before + [None, 97]
    assert found["gpu_memory"]["worker-0 GPU 1"][: before + 2] == [512 * MIB] * before + [
        None,
        512 * MIB,
    ]
    assert 0 < found["memory"]["worker-0"][0] < 20 * MIB
    assert server.client.delete(job)  # its output stays
    assert not folder.exists()


class Cluster:
    """Stands for a runtime whose replicas each use half a core, on a clock that a test moves."""

    capabilities = ("exec",)

    def __init__(self, folder):
        self.now, self.asked, self._folder = 0.0, 0, folder
        self.context = SimpleNamespace(clock=lambda: self.now)
        self._recorder = Recorder(30.0)

    def run_in_pods(self, job, replicas, script, timeout):
        self.asked += len(replicas)
        lost = {"worker-1": api.UnavailableError("its node is away")}
        return {name: lost.get(name, PRINTED.format(125)) for name in replicas}

    def job(self, name, **sizes):
        (self._folder / name).mkdir()
        spec = api.JobSpec(
            roles={role: {"command": "a", "replicas": n} for role, n in sizes.items()}
        )
        return api.Job(id=name, spec=spec, attempt=1, sizes=sizes, folder=self._folder / name)

    def watch(self, jobs, seconds, step):
        running = [
            [api.ReplicaState(role=role, index=n, status="running") for role, n in job.members()]
            for job in jobs
        ]
        for _ in range(seconds // step):
            self.now += step
            for job, replicas in zip(jobs, running, strict=True):
                before = {*threading.enumerate()}
                self._recorder.sample_when_due(self, job, replicas, lambda *_: None)
                for thread in {*threading.enumerate()} - before:
                    thread.join()


def test_a_week_of_many_replicas_stays_small_and_keeps_its_gaps(tmp_path):
    cluster, day = Cluster(tmp_path), 86400
    job = cluster.job("long", worker=100, server=1)
    cluster.watch([job], 2 * day, 120)
    cluster.now += day  # a closed laptop
    cluster.watch([job], 4 * day, 120)
    assert sum(path.stat().st_size for path in _history.folder(job).iterdir()) < 600_000
    found = _history.columns(_history.read(job))
    times, cores = found["times"], found["cpu"]["server-0"]
    assert 180 <= len(times) <= 361
    assert times[0] <= 240
    assert times[-1] >= 7 * day - 240
    assert times[-1] - times[-50] == 49 * 240
    [gap] = [n for n, value in enumerate(cores) if value != 0.5]
    assert cores[gap] is None
    assert times[gap - 1] <= 2 * day < 3 * day <= times[gap + 1]
    steps = [times[n + 1] - times[n] for n in range(len(times) - 1) if n not in (gap - 1, gap)]
    assert max(steps) < 2 * 3600
    assert "worker-1" not in found["cpu"]
    assert found["problem"] == "worker-1: its node is away"
    assert (found["replicas"], found["running"]) == (32, 101)


def test_many_jobs_cost_what_few_do_and_short_ones_nothing(tmp_path):
    asked = []
    for count in (4, 40):
        cluster = Cluster(tmp_path)
        jobs = [cluster.job(f"{count}-{n}", worker=1) for n in range(count)]
        cluster.watch(jobs, 10, 5)
        assert cluster.asked == 0
        cluster.watch(jobs, 1500, 10)
        asked.append(cluster.asked)
        assert all(len(_history.read(job)) >= 5 for job in jobs)
    assert asked[0] == 4 * 50
    assert asked[1] <= 1.25 * asked[0]


def test_jobs_that_started_together_are_not_all_sampled_at_once(tmp_path, monkeypatch):
    cluster, recorder, threads = Cluster(tmp_path), Recorder(30.0), []
    # No sample ends during the pass.
    unstarted = SimpleNamespace(start=lambda: threads.append(1))
    monkeypatch.setattr(_recorder, "threading", SimpleNamespace(Thread=lambda **_: unstarted))
    jobs = [cluster.job(f"job-{n}", worker=1) for n in range(100)]
    running = [api.ReplicaState(role="worker", index=0, status="running")]
    for cluster.now in (0, 30):
        for job in jobs:
            recorder.sample_when_due(cluster, job, running, lambda *_: None)
    assert len(threads) == 12


def test_a_process_that_ends_during_a_sample_is_not_taken_for_no_use():
    assert _usage._processes(PRINTED.format(100)) == {"cpu": 0, "memory": 2 * MIB}
    assert _usage._processes(PRINTED.format(3)) == {"cpu": None, "memory": 2 * MIB}
    assert _usage._processes("@time 10.0 0\n@time 10.5 0\n@memory 0\n") == {}
