"""`oarlock usage`: what is counted, on a simulated clock; and the command, for real."""

import contextlib
import csv
import io
import json
import random
import subprocess
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from oarlock import InputError, OarlockError
from oarlock._host.store.database import MIGRATIONS, Database
from oarlock.testing import Simulation
from oarlock_admin._periods import period
from scratch import ROOT, eventually
from serving import server  # noqa: F401

HOUR = 3600
CONFIG = "capacity = { gpu = 8, cpu = 64 }\n[queues.a]\npreemption = true\n[queues.b]\n"


class Lab(Simulation):
    def submit(self, user="ana", *, gpu=1, cpu=2, role=None, **keys):
        self.client._connection.user = self.client._connection.host.actor = user
        role = {"command": "x", "resources": {"gpu": gpu, "cpu": cpu}, **(role or {})}
        keys = {"queue": "a", "restart_backoff": 0, "roles": {"worker": role}, **keys}
        return self.client.submit_all([keys])[0].id

    def hours(self, since=0, until=None):
        report = self.client.call("usage", since=since, until=until)
        return {
            (row["user"], row["queue"]): pytest.approx((row["gpu_hours"], row["cpu_hours"]))
            for row in report["totals"]
        }

    def skip(self, seconds):
        """With no controller."""
        self.cluster.clock.now += seconds

    @property
    def store(self):
        return self.client._connection.host.store


@pytest.fixture
def lab(tmp_path):
    with contextlib.closing(Lab(tmp_path / "home", CONFIG)) as made:
        yield made


def test_a_job_counts_while_it_runs_in_the_queue_that_it_then_had(lab):
    start = lab.cluster.clock()
    job = lab.submit(role={"replicas": 1, "min_replicas": 1, "max_replicas": 3}, ttl=60)
    lab.client.scale(job, 1)
    lab.advance(HOUR)
    assert lab.hours() == {("ana", "a"): (1, 2)}
    lab.client.scale(job, 3)
    lab.advance(2 * HOUR)
    lab.client.suspend(job, wait=False)
    lab.advance(10 * HOUR)
    lab.client.update(job, queue="b")
    lab.client.resume(job)
    lab.advance(HOUR)
    whole = {("ana", "a"): (7, 14), ("ana", "b"): (3, 6)}
    assert lab.hours() == whole == lab.hours(until=start + 99 * HOUR)
    lab.cluster.exit(job)
    lab.advance(HOUR)
    assert not lab.client.list()
    assert lab.hours() == whole
    assert lab.hours(start + HOUR / 2, start + 2 * HOUR) == {("ana", "a"): (3.5, 7)}
    assert lab.hours(start + 4 * HOUR, start + 13 * HOUR) == {}
    assert lab.store.query("PRAGMA user_version") == [(len(MIGRATIONS),)]


def test_no_cpu_request_counts_one_for_each_process(lab):
    lab.submit(gpu=0, cpu=0, role={"replicas": 2, "processes": 3}, framework="pytorch")
    lab.submit("bo", gpu=0, cpu="250m")
    lab.advance(HOUR)
    assert lab.hours() == {("ana", "a"): (0, 6), ("bo", "a"): (0, 0.25)}


@pytest.mark.parametrize("runtime_restarts", [False, True])
def test_the_pause_before_a_restart_counts_for_as_long_as_it_lasts(lab, runtime_restarts):
    lab.cluster.runtime.capabilities = (
        *lab.cluster.runtime.capabilities,
        *["restarts"] * runtime_restarts,
    )
    job = lab.submit(max_restarts=2, restart_backoff=HOUR)
    lab.advance(HOUR)
    lab.cluster.exit(job, code=1)
    lab.settle()
    for pod in lab.cluster.pods():  # such a runtime does the pausing
        pod.state = replace(pod.state, status="pending", started_at=None)
        lab.store.save(replace(lab.store.get(job), started_at=None, running_at=None, replicas=()))
    lab.advance(HOUR / 2)
    assert lab.hours() == {("ana", "a"): (1.5, 3)}
    lab.client.stop(job, wait=False)
    lab.advance(5 * HOUR)
    assert lab.hours() == {("ana", "a"): (1.5, 3)}


def test_waiting_in_the_clusters_own_queue_is_not_counted(lab, monkeypatch):
    create = lab.cluster.runtime.create_pods

    def create_waiting(runtime, job, pods):
        create(runtime, job, pods)
        for pod in lab.cluster.pods(job.id):
            pod.state = replace(pod.state, status="pending", started_at=None)

    monkeypatch.setattr(lab.cluster.runtime, "create_pods", create_waiting)
    job, never = lab.submit(), lab.submit("bo")
    lab.advance(5 * HOUR)
    assert lab.hours() == {}
    lab.client.stop(never, wait=False)
    lab.settle()
    [pod] = lab.cluster.pods(job)
    pod.state = replace(pod.state, status="running", started_at=lab.cluster.clock())
    lab.skip(HOUR)
    lab.cluster.exit(job)
    lab.skip(24 * HOUR)
    lab.settle()
    assert lab.hours() == {("ana", "a"): (1, 2)}


def test_a_job_lost_in_a_reboot_counts_only_until_then(lab):
    job = lab.submit(max_disruptions=0)
    lab.advance(HOUR)
    lab.store.facts.boot.set(("next", lab.cluster.clock()))
    lab.skip(24 * HOUR)
    lab.cluster.evict(job, "worker-0")
    [pod] = lab.cluster.pods(job, live=False)
    pod.state = replace(pod.state, node=None)
    lab.settle()
    assert lab.hours() == {("ana", "a"): (1, 2)}


class Killed(BaseException):
    pass


def held_by_pods(lab):
    """Worked out from the cluster alone."""
    gangs, gpus, cpus = {}, Counter(), Counter()
    for pod in lab.cluster.pods(live=False):
        gangs.setdefault((pod.job.id, pod.job.attempt), []).append(pod)
    for pods in gangs.values():
        end = max(pod.state.finished_at or lab.cluster.clock() for pod in pods)
        hours = (end - min(pod.state.started_at for pod in pods)) / HOUR
        for pod in pods if hours else ():
            gpus[pod.job.user, pod.job.spec.queue] += pod.spec.resources.gpu * hours
            cpus[pod.job.user, pod.job.spec.queue] += pod.spec.resources.cpu * hours
    return {key: (gpus[key], cpus[key]) for key in cpus}


def act(lab, rng, *, deletes):
    live = [job for job in lab.client.list(limit=None) if not job.status.final]
    if len(live) < 4:
        role = rng.choice([{"replicas": 2}, {"min_replicas": 1, "max_replicas": 3}])
        keys = rng.choice([{}, {}, {"sweep": {"grid": {"n": [1, 2]}}}])
        keys |= {"queue": rng.choice("ab"), "priority": rng.randrange(3), "max_restarts": 2}
        lab.submit(rng.choice(["ana", "bo"]), gpu=rng.choice([1, 2]), role=role, **keys)
        return
    job, client = rng.choice(live), lab.client
    choices = [lambda: client.stop(job.id, wait=False), lambda: client.suspend(job.id, wait=False)]
    choices += [lambda: client.delete(job.id, wait=False)] * deletes
    if job.status == "suspended":
        choices = [lambda: (client.update(job.id, queue=rng.choice("ab")), client.resume(job.id))]
    if lab.cluster.pods(job.id):
        choices += [lambda: lab.cluster.exit(job.id), lambda: lab.cluster.exit(job.id, code=1)] * 2
    with contextlib.suppress(OarlockError):  # it may be ending already
        rng.choice(choices)()


def test_totals_match_the_cluster_whenever_the_controller_is_killed(lab, monkeypatch):
    rng, query, armed, kills = random.Random(1), Database.query, False, 0

    def dying(self, sql, *values):
        deadly = armed and (sql == "COMMIT" or "INTO usage" in sql) and rng.random() < 0.15
        if deadly and rng.random() < 0.5:
            raise Killed
        rows = query(self, sql, *values)
        if deadly:
            raise Killed
        return rows

    monkeypatch.setattr(Database, "query", dying)
    for _ in range(40):
        act(lab, rng, deletes=True)
        lab.skip(rng.choice([0, 600]))
        armed = True
        try:
            lab.settle()
        except Killed:
            kills += 1
        armed = False
        lab.skip(rng.randrange(1, 5) * 900)
        lab.restart()
        lab.settle()
        assert lab.hours() == held_by_pods(lab)
    assert kills > 5


def test_attempts_that_an_older_release_ended_are_counted_once(lab):
    rng = random.Random(0)
    for _ in range(40):
        act(lab, rng, deletes=False)
        lab.advance(900)
    lab.store.query("DROP TABLE usage")
    finished = [job for job in lab.client.list(limit=None) if job.status.final and job.attempt]
    for job in finished[::2]:
        lab.client.delete(job.id)
    assert len(finished) > 3
    assert lab.hours() == held_by_pods(lab) == lab.hours()


def test_a_released_home_has_usage(oarlock):
    archive = ROOT / "tests/released/home-1.tar.gz"
    subprocess.run(["tar", "-xzof", archive, "-C", oarlock.home.parent], check=True)
    oarlock("stop", "--abandon", "pods")  # its cluster never existed
    done = oarlock.client.status("done")
    since, until = (
        min(r.started_at for r in done.replicas),
        max(r.finished_at for r in done.replicas),
    )
    oarlock("delete", "done", "--yes")
    [total] = oarlock.client.call("usage", since=since, until=until)["totals"]
    assert (total["user"], total["queue"]) == (done.user, done.queue)
    assert total["cpu_hours"] * HOUR == pytest.approx(2 * (until - since), abs=0.001)


NOW = datetime(2026, 3, 31, 12).timestamp()


@pytest.mark.parametrize(
    ("typed", "moment"),
    [
        *((text, datetime(2026, 3, 1)) for text in ("2026-03-01", "2026-3-1", " 2026/03/01 ")),
        *((text, datetime(2026, 3, 1)) for text in ("2026-03", "1 March 2026", "Mar 1, 2026")),
        *((text, datetime(2026, 3, 1, 9, 30)) for text in ("2026-03-01T09:30", "2026-03-01 9:30")),
        ("2026-03-01T09:30:00Z", datetime(2026, 3, 1, 9, 30, tzinfo=UTC)),
        ("2026-03-01 09:30 UTC", datetime(2026, 3, 1, 9, 30, tzinfo=UTC)),
        ("2026", datetime(2026, 1, 1)),
        ("Yesterday", datetime(2026, 3, 30)),
        ("1 month ago", datetime(2026, 2, 28, 12)),
        ("1y", datetime(2025, 3, 31, 12)),
        *((t, datetime.fromtimestamp(NOW - 14 * 86400)) for t in ("14d", "2 weeks ago", "-14D")),
    ],
)
def test_times_as_people_type_them(typed, moment):
    assert period(typed, None, NOW) == (moment.timestamp(), None)
    assert period(None, typed, NOW) == (moment.timestamp() - 30 * 86400, moment.timestamp())


@pytest.mark.parametrize(
    "typed", ["", "30", "3M", "12-01", "01/02/2026", "2026-02-30", "0001-01-01", "nan", "d" * 999]
)
def test_what_is_no_time_or_has_two_readings_is_refused(typed):
    with pytest.raises(InputError, match=r"--since: .* is not a time; write how long ago"):
        period(typed, None, NOW)


def test_a_period_must_begin_before_it_ends():
    for since, until in (("1d", "2d"), ("2026-03-01", "2026-03-01"), ("2027", None)):
        with pytest.raises(InputError, match="is not before"):
            period(since, until, NOW)


def test_the_command_here_and_through_a_server(oarlock, server):  # noqa: F811
    oarlock.configure("[runtimes.local]\ncapacity = { gpu = 2, cpu = 4 }")
    assert "no job ran from" in oarlock("usage").stderr
    assert "choose one" in oarlock("usage", "--json", "--csv", status=2).stderr
    oarlock.client._connection.user = "=cmd()"
    role = {"command": "echo up; exec sleep 600", "resources": {"gpu": 2, "cpu": 3}}
    job = oarlock.client.submit({"roles": {"w": role}, "max_disruptions": 0}).id
    eventually(lambda: oarlock.log(job))
    oarlock.until(job, "running")
    [running] = oarlock.client.call("usage")["totals"]
    [replica] = oarlock.client.stop(job).replicas
    hours = (replica.finished_at - replica.started_at) / HOUR
    oarlock.client.delete(job)
    [total] = oarlock.json("usage", "--since", "1h")
    counted = {"gpu_hours": 2 * hours, "cpu_hours": 3 * hours}
    assert total == pytest.approx({"user": "=cmd()", "queue": "default", **counted}, abs=1e-6)
    assert 0 < running["gpu_hours"] <= total["gpu_hours"]
    [row] = csv.DictReader(io.StringIO(oarlock("usage", "--csv").stdout))
    assert (row["user"], float(row["gpu_hours"])) == ("'=cmd()", total["gpu_hours"])
    assert oarlock("usage").stdout.split()[:6] == [
        *("USER", "QUEUE", "GPU-HOURS", "CPU-HOURS", "=cmd()", "default")
    ]
    viewer = server.start().env | {"OARLOCK_TOKEN": server.create_token("vi", "viewer")}
    viewer["OARLOCK_HOME"] = str(oarlock.folder / "laptop")
    assert json.loads(oarlock("usage", "--json", env=viewer).stdout) == [total]
    assert "only on the server's own machine" in oarlock("backup", "x", env=viewer, status=2).stderr


def test_a_report_waits_to_learn_what_ended_while_no_controller_ran(oarlock):
    job = oarlock.submit("--", "sh", "-c", "echo up; exec sleep 600")
    started = oarlock.until(job, "running").replicas[0].started_at
    oarlock.switch_off()
    # As its supervisor would have written it, had the job ended at once.
    (oarlock.home / f"jobs/{job}/attempt-1/worker-0/exit").write_text(
        f"0 exited {started + 0.01} 1"
    )
    [total] = oarlock.json("usage")
    assert total["cpu_hours"] * HOUR == pytest.approx(0.01, abs=0.001)
