"""The line of tasks and their holds, with a hand-fed cache and a hand-turned clock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from oarlock import GuardedPolicy, Job, JobSpec, OarlockError, Policy, Resources
from oarlock_placement import _forecast, _history, _manager
from oarlock_placement._cache import CandidateCache
from oarlock_placement._explanation import Explanation
from oarlock_placement._ledger import Ledger
from oarlock_placement._manager import Manager, hold_name
from oarlock_placement._objects import GUESTS, PODS, Node, Occupant
from oarlock_placement._options import PlacementOptions
from oarlock_placement._request import Request, Shape
from scratch import eventually

GPU = {"gpu": 1000, PODS: 1000, GUESTS: 1000}


class Cluster:
    """One node with 8 GPUs. `restart` is a new controller."""

    def __init__(self, folder):
        self.now, self.woken, self.created, self.jobs = 1000.0, [], [], {}
        self.folder = folder
        self.cache = CandidateCache([Node("a", {"gpu": 8000, "cpu": 8000, PODS: 110_000}, {})])
        self.ledger = Ledger(folder / "placement.db")
        self.restart()

    def restart(self, policies=(), **options):
        self.ledger.close()
        runtime = SimpleNamespace(
            context=SimpleNamespace(name="prod", clock=lambda: self.now),
            cluster_id=lambda: "cluster",
            notify=lambda _, job: self.woken.append(job),
            list_pods=lambda job: self.created,
        )
        options = PlacementOptions(**options)
        self.manager = Manager(runtime, self.ledger, options, lambda: self.cache, policies)

    def ask(self, name, count=None, usage=GPU, priority=0):
        if name not in self.jobs:
            spec = JobSpec(priority=priority, roles={"worker": {}})
            job = Job(id=name, spec=spec, attempt=1, sizes={}, folder=self.folder)
            shapes = (Shape(role="worker", count=count, usage=usage),)
            job = replace(job, submitted_at=len(self.jobs))
            self.jobs[name] = job, Request(shapes=shapes, job=name, name=name)
        job, request = self.jobs[name]
        return self.manager.schedule(job, lambda: request)

    def arrive(self, task, count):
        for index in range(count):
            name = hold_name(task.id, f"worker-{index}")
            self.cache.set_pod(name, Occupant("a", GPU, name))

    def gpus(self):
        [node] = self.manager.nodes().nodes
        return node.idle.gpu, node.pending.gpu

    def states(self):
        page = _history.page(self.ledger, None, 100, forecasts=False)
        return [(entry["job"], entry["status"]) for entry in reversed(page)]


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.ledger.close()


def test_a_job_that_fits_under_a_new_configuration_keeps_its_turn(cluster, monkeypatch):
    assert cluster.ask("first", 9).state == "waiting"
    monkeypatch.setattr(_manager, "_CATCH_UP_SECONDS", 600)
    cluster.restart()
    job, request = cluster.jobs["first"]
    shapes = (Shape(role="worker", count=8, usage=GPU),)
    cluster.jobs["first"] = job, replace(request, shapes=shapes)
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(cluster.ask, "late", 8)
        eventually(lambda: late.done() or "late" in cluster.manager._heard)
        assert (cluster.ask("first").state, late.result().state) == ("success", "waiting")


def test_a_hold_outlasts_the_controller_and_passes_to_each_pod_that_is_seen(cluster):
    first = cluster.ask("first", 6)
    cluster.restart()
    assert cluster.ask("first").id == first.id
    assert "needs gpu 6, and 2 is free" in cluster.ask("second", 6).reason
    assert cluster.gpus() == (2, 6)
    cluster.arrive(first, 4)
    assert (cluster.ask("second").state, cluster.gpus()) == ("waiting", (2, 2))
    for index in range(4):
        cluster.cache.set_pod(hold_name(first.id, f"worker-{index}"), None)
    assert cluster.ask("second").state == "success"


def test_completion_releases_and_wakes_the_first_in_line(cluster):
    for name, priority in (("running", 0), ("old", 0), ("new", 0), ("urgent", 1)):
        cluster.ask(name, 6, priority=priority)
    for done, due in (("running", "urgent"), ("urgent", "old"), ("old", "new")):
        cluster.manager.complete(done)
        assert cluster.woken[-1] == due
        assert (cluster.ask("new").state == "success") == (due == "new")
        assert cluster.ask(due).state == "success"


def test_an_expired_hold_frees_its_nodes_and_its_gang_is_placed_again(cluster):
    lost = cluster.ask("lost", 6)
    cluster.now += 61
    assert cluster.gpus() == (8, 0)
    assert cluster.ask("next", 6).state == "success"
    again = cluster.ask("lost")
    assert (again.state, again.id == lost.id) == ("waiting", False)
    assert cluster.states() == [("lost", "failed"), ("next", "success"), ("lost", "waiting")]


def test_a_half_created_gang_keeps_its_nodes(cluster):
    task = cluster.ask("half", 6)
    cluster.created.append("worker-0")
    cluster.now += 61
    assert (cluster.ask("half").id, cluster.gpus()) == (task.id, (2, 6))


def test_small_gangs_overtake_a_large_one_only_so_often(cluster):
    cluster.ask("running", 2)
    cluster.ask("large", 8)
    cluster.ask("impossible", 9)
    assert [cluster.ask(f"small{n}", 1).state for n in range(3)] == ["success"] * 3
    cluster.restart()
    assert cluster.ask("fourth", 1).reason == "it fits, but capacity is reserved for large"
    assert cluster.ask("cpu", 1, {"cpu": 1000, PODS: 1000}).state == "success"
    cluster.manager.complete("large")
    assert cluster.ask("fourth").state == "success"
    assert 'gang_scheduler = "none"' in cluster.ask("impossible").reason
    assert ("large", "killed") in cluster.states()


def test_nothing_is_reserved_behind_the_pods_of_others(cluster):
    cluster.restart(backfill=0)
    cluster.cache.set_pod("foreign", Occupant("a", GPU))
    assert (cluster.ask("large", 8).state, cluster.ask("small", 1).state) == ("waiting", "success")


def test_clean_up_kills_a_task_whose_job_has_stopped_asking(cluster):
    cluster.cache.set_pod("foreign", Occupant("a", GPU))
    for name in ("abandoned", "patient"):
        cluster.ask(name, 8)
    cluster.now += 86_400
    cluster.ask("patient")
    assert cluster.states()[0] == ("abandoned", "waiting")
    cluster.now += 301
    cluster.ask("patient")
    assert cluster.states() == [("abandoned", "killed"), ("patient", "waiting")]


def test_a_task_that_is_killed_while_it_runs_holds_nothing(cluster):
    asked, answer = threading.Event(), threading.Event()

    class Slow(Policy):
        def predicate(self, task, node):
            asked.set()
            answer.wait()

    policy = GuardedPolicy("slow", Slow, 60)
    cluster.restart([policy])
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(cluster.ask, "job", 6)
        assert asked.wait(60)
        running = cluster.states()
        cluster.manager.complete("job")
        answer.set()
        with pytest.raises(OarlockError, match="killed"):
            asking.result()
    policy.close()
    assert (running, cluster.states()) == ([("job", "running")], [("job", "killed")])
    assert cluster.gpus() == (8, 0)


def test_racing_requests_never_share_capacity(cluster):
    with ThreadPoolExecutor(8) as pool:
        tasks = [*pool.map(lambda n: cluster.ask(f"job{n}", 3), range(24))]
    assert len({task.id for task in tasks}) == 24
    assert [state for _, state in cluster.states()].count("success") == 2
    assert cluster.manager.nodes().nodes[0].pending == Resources(gpu=6)


def test_history_is_bounded_paged_and_safe_from_forecasts(cluster):
    cluster.restart(history=3)
    cluster.ask("live", 1)
    for number in range(5):
        cluster.ask(f"job{number}", 1)
        cluster.manager.complete(f"job{number}")
    result = {"fits": False, "placements": [], "reasons": [], "roles": []}
    for _ in range(10):
        _forecast.record(cluster.ledger, "prod", cluster.jobs["live"][1], result, 0)
        cluster.ledger.prune(3)
    assert len(_history.page(cluster.ledger, None, 100, forecasts=True)) == 7
    first = _history.page(cluster.ledger, None, 2, forecasts=False)
    rest = _history.page(cluster.ledger, first[-1]["id"], 100, forecasts=False)
    assert [entry["job"] for entry in first + rest] == ["job4", "job3", "job2", "live"]
    [verdict] = _history.detail(cluster.ledger, "job4")["roles"][0]["nodes"]
    assert (verdict["placed"], verdict["predicates"]["gpu"], verdict["room"]) == (1, 7, 7)


def test_a_newer_or_damaged_ledger_is_refused_untouched(cluster):
    cluster.ledger.query("PRAGMA user_version = 99")
    cluster.restart()
    with pytest.raises(OarlockError, match="newer format"):
        cluster.ask("job", 1)
    cluster.ledger.path.write_text("nonsense" * 1000)
    with pytest.raises(OarlockError, match="damaged"):
        cluster.ask("job")
    assert cluster.ledger.path.read_text() == "nonsense" * 1000


def test_a_waiting_task_follows_the_configuration_and_the_cluster(cluster):
    def now_wants(name, count):
        job, request = cluster.jobs[name]
        shapes = (replace(request.shapes[0], count=count),)
        cluster.jobs[name] = job, replace(request, shapes=shapes)

    first, second = cluster.ask("first", 9), cluster.ask("second", 9)
    now_wants("first", 1)
    cluster.restart()
    assert (cluster.ask("first").id, cluster.ask("first").state) == (first.id, "success")
    assert cluster.ask("second").state == "waiting"
    now_wants("second", 1)
    cluster.now += 301
    assert (cluster.ask("second").id, cluster.ask("second").state) == (second.id, "success")


def test_a_gang_whose_pods_were_taken_back_does_not_keep_nodes_that_it_no_longer_holds(cluster):
    cluster.arrive(task := cluster.ask("refused", 6), 4)
    cluster.ask("other", 6)
    for index in range(4):
        cluster.cache.set_pod(hold_name(task.id, f"worker-{index}"), None)
    assert (cluster.ask("other").state, cluster.ask("refused").state) == ("success", "waiting")
    assert cluster.gpus() == (2, 6)


def test_like_gangs_share_one_explanation(cluster, monkeypatch):
    for number in range(5):
        cluster.ask(f"job{number}", 9)
    made, roles = [], Explanation.roles
    monkeypatch.setattr(Explanation, "roles", lambda *args: made.append(args) or roles(*args))
    cluster.cache.set_pod("foreign", Occupant("a", GPU))
    cluster.ask("job0")
    assert len(made) == 1
    assert _history.detail(cluster.ledger, "job4")["roles"][0]["room"] == 7


def test_each_withdrawal_doubles_the_time_to_be_bound(cluster):
    times = []
    for _ in range(6):
        task = cluster.ask("slow", 1)
        times.append(int(task.expires_at - cluster.now))
        cluster.manager.fail(task, "its volume is still being made", ["a"])
    assert times == [60, 120, 240, 480, 961, 961]
