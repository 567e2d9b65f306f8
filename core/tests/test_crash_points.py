"""The host is killed before and after each commit and each action on the runtime, in turn.

A scenario is a list of steps, after each of which the host runs until it is at rest.
"""

import contextlib
import inspect
import re
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from oarlock import (
    Failure,
    FrameworkVersion,
    Gang,
    GangScheduler,
    OarlockError,
    Resources,
    hookimpl,
)
from oarlock._host import lifecycle
from oarlock._host.store.database import Database
from oarlock._plugins.loader import Loader
from oarlock.testing import Simulation

pytestmark = pytest.mark.slow

CONFIG = """capacity = { gpu = 2 }
gang_scheduler = "recorded"
[queues.q]
preemption = true
"""
GANG = FrameworkVersion("Gang")
ACTIONS = ("allot", "create", "create_pods", "update_pods", "stop_pods", "delete", "release")


class Killed(BaseException):
    """Nothing in the host may handle it."""


class RecordedGang(GangScheduler):
    name = "recorded"

    def create_gang(self, job, pods):
        self.runtime.create(GANG, {"metadata": {"name": job.id}})
        return self.get_gang(job)

    def bind_pod_to_gang(self, job, pod, gang):
        return pod

    def get_gang(self, job):
        withdrawn = job.spec.name == "withdrawn" and job.attempt == 1
        return Gang(name=job.id, state="withdrawn" if withdrawn else "ready", reason="taken back")

    def delete_gang(self, job):
        self.runtime.delete(GANG, job.id)


def submit(name="j", replicas=2, role=None, **keys):
    role = {"command": "x", "replicas": replicas, "resources": {"gpu": 1}, **(role or {})}
    job = {"name": name, "queue": "q", "restart_backoff": 0, "roles": {"w": role}, **keys}
    return lambda run: run.accepted.append(run.client.submit(job).id)


def ask(verb, *args, name="j", **options):
    options |= {"wait": False} if verb in ("stop", "suspend", "delete", "abandon") else {}
    return lambda run: getattr(run.client, verb)(name, *args, **options)


def happen(event, *args, name="j"):
    return lambda run: getattr(run.cluster, event)(run.client.status(name).id, *args)


def wait(seconds):
    return lambda run: setattr(run.cluster.clock, "now", run.cluster.clock() + seconds)


def cluster(**settings):
    return lambda run: vars(run.cluster).update(settings)


def pods_start(starting):
    return lambda run: run.let_pods_start(starting)


def runtime_restarts(run):
    run.cluster.runtime.capabilities = (*run.cluster.runtime.capabilities, "restarts")


def restarts_before_the_stop(failure, then):
    """A second attempt has run by the time that the stop of the first arrives, and ended so."""

    def step(run):
        runtime, pods = run.cluster.runtime, run.cluster._pods
        stop = runtime.stop_pods

        def stop_pods(client, job, **options):
            if (job.id, 2) not in pods:
                ended = {"status": then, "live": False}
                pods[job.id, 2] = {
                    name: replace(
                        pod, job=replace(job, attempt=2), state=replace(pod.state, **ended)
                    )
                    for name, pod in pods[job.id, 1].items()
                }
            stop(client, job, **options)

        runtime.stop_pods = stop_pods
        runtime.has_restarted = lambda _, job: job.attempt == 1 and (job.id, 2) in pods
        runtime.attempt_failure = lambda client, job: failure if client.has_restarted(job) else None

    return step


def runtime_warns(run):
    run.cluster.runtime.capabilities = (*run.cluster.runtime.capabilities, "warn_signal")


def runtime_loses_outputs(run):
    def keep_outputs(runtime, job):
        raise OarlockError("too large")

    run.cluster.runtime.keep_outputs = keep_outputs


def commands_end(run):
    """Their pods stay."""
    for pod in run.cluster.pods():
        pod.state = replace(pod.state, exit_code=143)


def crash_comes_to_light(run):
    """One that was in its first second."""
    for pod in run.cluster.pods():
        end = {"exit_code": 1, "finished_at": (pod.state.started_at or 0) + 1}
        pod.state = replace(pod.state, status="failed", live=False, **end)


def together(*steps):
    return lambda run: [step(run) for step in steps]


SLOW, DONE, CRASH = cluster(ignores_term=True), happen("exit"), happen("exit", "w-1", 1)
SERVED = {"ps": {"command": "x", "service": True}, "w": {"command": "x"}}
ELASTIC = {"min_replicas": 1, "max_replicas": 2}
# Each with the status and the attempt in which its jobs end, oldest first.
SCENARIOS = {
    "take turns": (
        [submit(), submit("k"), ask("update", labels={"a": "b"}), DONE, happen("exit", name="k")],
        "succeeded 1, succeeded 1",
    ),
    "restart, then fail": (
        [submit(max_restarts=1, restart_backoff=5), CRASH, wait(5), CRASH],
        "failed 2",
    ),
    "the runtime pauses": (
        [runtime_restarts, submit(max_restarts=1, restart_backoff=5), CRASH, DONE],
        "succeeded 2",
    ),
    "preempt amid the runtime's restart": (
        [
            *(runtime_restarts, SLOW, submit(max_restarts=1), CRASH, submit("k", priority=1)),
            *(wait(10), wait(10), happen("exit", name="k"), DONE),
        ],
        "succeeded 3, succeeded 1",
    ),
    "suspend as the runtime restarts": (
        [
            *(runtime_restarts, submit()),
            restarts_before_the_stop(Failure(message="stalled", requeue=True), "terminated"),
            *(ask("suspend"), ask("resume"), DONE),
        ],
        "succeeded 3",
    ),
    "stop as the runtime restarts": (
        [
            *(runtime_restarts, submit(max_restarts=1)),
            restarts_before_the_stop(Failure(message="crashed"), "succeeded"),
            ask("stop"),
        ],
        "succeeded 2",
    ),
    "secondary failure": (
        [submit(), happen("print", "w-1", "Connection reset\n"), CRASH, wait(3)],
        "failed 1",
    ),
    "ends when warned": (
        [runtime_warns, submit(timeout=100, warn_signal="USR1"), wait(60), DONE],
        "succeeded 1",
    ),
    "evicted": ([submit(), happen("evict", "w-0"), DONE], "succeeded 2"),
    "crash beside a lost machine": (
        [SLOW, submit(max_restarts=1), CRASH, happen("evict", "w-0"), DONE],
        "succeeded 2",
    ),
    "fatal crash beside a lost machine": (
        [SLOW, submit(fatal_exit_codes=[1]), CRASH, happen("evict", "w-0")],
        "failed 1",
    ),
    "crash hidden until the timeout": (
        [SLOW, submit(timeout=9, max_restarts=1), wait(9), crash_comes_to_light, DONE],
        "succeeded 2",
    ),
    "crash after the timeout": ([submit(timeout=9), together(wait(10), CRASH)], "failed 1"),
    "service": ([submit(roles=SERVED), happen("exit", "w-0")], "succeeded 1"),
    "stop": (
        [SLOW, submit(), submit("k"), ask("stop", name="k"), ask("stop"), wait(10)],
        "terminated 1, terminated 0",
    ),
    "stop too late": ([submit(), together(DONE, ask("stop"))], "succeeded 1"),
    "stop in back-off": (
        [submit(max_restarts=1, restart_backoff=5), CRASH, ask("stop")],
        "terminated 1",
    ),
    "suspend": (
        [submit(), together(ask("suspend"), ask("resume")), ask("suspend"), ask("resume"), DONE],
        "succeeded 2",
    ),
    "resume while stopping": (
        [SLOW, submit(), ask("suspend"), ask("resume"), wait(10), DONE],
        "succeeded 2",
    ),
    "preempt": (
        [submit(), submit("k", priority=1), happen("exit", name="k"), DONE],
        "succeeded 2, succeeded 1",
    ),
    "scale": ([submit(replicas=1, role=ELASTIC), ask("scale", 2), DONE], "succeeded 2"),
    "time out": (
        [submit(timeout=9), submit("k", pending_timeout=5), wait(5), wait(4)],
        "failed 1, failed 0",
    ),
    "stall": ([submit(stall_timeout=5), wait(5)], "failed 1"),
    "never start": ([pods_start(False), submit(pending_timeout=5), wait(5)], "failed 1"),
    "withdrawn": (
        [
            pods_start(False),
            submit("withdrawn"),
            pods_start(True),
            happen("exit", name="withdrawn"),
        ],
        "succeeded 2",
    ),
    "abandon": (
        [submit(), cluster(deaf=True), ask("stop"), wait(41), commands_end, ask("abandon")],
        "terminated 1",
    ),
    "dependencies": (
        [
            *(submit(), submit("k", after="j"), submit("l", after="k"), submit("m", after_any="l")),
            *(DONE, happen("exit", "w-1", 1, name="k"), happen("exit", name="m")),
        ],
        "succeeded 1, failed 1, terminated 0, succeeded 1",
    ),
    "outputs are lost": ([runtime_loses_outputs, submit(), DONE], "failed 1"),
    "delete and expire": (
        [submit(), submit("k", ttl=5), ask("delete"), happen("exit", name="k"), wait(5)],
        "",
    ),
}


class Run:
    """One scenario. With `late`, the next step comes before a new host does."""

    def __init__(self, home, patch, kill_at=None, late=False):
        plugin = SimpleNamespace(oarlock_gang_schedulers=hookimpl(lambda: [RecordedGang]))
        self.sim = Simulation(home, CONFIG, [plugin])
        self.client, self.cluster = self.sim.client, self.sim.cluster
        self.cluster.deaf = False
        self.points, self.accepted = [], []
        self._kill_at, self._late, self._driving, self._starting = kill_at, late, False, True
        self._store = self.client._connection.host.store
        self._store.query("PRAGMA synchronous = OFF")
        self._watch_commits(patch)
        self._watch_actions()

    def play(self, steps):
        with contextlib.closing(self.sim):
            for step in steps:
                # A late host has not yet made what the next step acts on.
                with contextlib.suppress(*[OarlockError] * self._late):
                    step(self)
                if not self._settle() and not self._late:
                    self._settle()
            if self._late:
                self._drain()
            return self._outcome()

    def let_pods_start(self, starting):
        self._starting = starting
        for pod in self.cluster.pods():
            status, at = ("running", self.cluster.clock()) if starting else ("pending", None)
            pod.state = replace(pod.state, status=status, started_at=at)

    def _settle(self):
        self._driving = True
        try:
            self.sim.settle()
        except Killed:
            self.sim.restart()
            return False
        finally:
            self._driving = False
        return True

    def _point(self, name):
        if self._driving:
            self.points.append(name)
            if len(self.points) - 1 == self._kill_at:
                raise Killed

    def _watch_commits(self, patch):
        db, committed = self._store._db, [0]

        def query(sql, *parameters):
            if sql.startswith("BEGIN"):
                committed[0] = db.total_changes
            alone = not db.in_transaction and sql.startswith(("INSERT", "UPDATE", "DELETE"))
            commits = alone or (sql == "COMMIT" and db.total_changes != committed[0])
            if commits:
                self._point("before a commit")
            rows = Database.query(self._store, sql, *parameters)
            if commits:
                self._check()
                self._point("after a commit")
            return rows

        patch.setattr(self._store, "query", query)

    def _watch_actions(self):
        def watched(name, action):
            def act(client, *args, **options):
                if options.get("dry_run"):
                    return action(client, *args, **options)
                self._point(f"before {name}")
                if name == "create_pods":
                    result = self._create_singly(action, client, *args)
                elif not (result := name == "stop_pods" and self.cluster.deaf):
                    result = action(client, *args, **options)
                self._point(f"after {name}")
                return result

            return act

        for name in ACTIONS:
            setattr(self.cluster.runtime, name, watched(name, getattr(self.cluster.runtime, name)))

    def _create_singly(self, create, client, job, pods):
        stored = self._store.get(job.id)
        assert (stored.open, stored.attempt, stored.ending) == (True, job.attempt, None)
        for pod in pods:
            create(client, job, [pod])
            if not self._starting:
                self.let_pods_start(False)
            self._check()
            if pod is not pods[-1]:
                self._point("amid create_pods")

    def _check(self):
        """Every live pod is counted, as part of its job's one open attempt."""
        pods = [] if self.cluster.deaf else self.cluster.pods()
        assert sum((pod.spec.resources for pod in pods), Resources()).gpu <= 2
        for pod in pods:
            job = self._store.get(pod.job.id)
            assert (job.holding, job.attempt, job.status.final) == (True, pod.job.attempt, False)

    def _drain(self):
        self.let_pods_start(True)
        for _ in range(8):
            self._settle()
            for job in self.client.list():
                if job.status == "suspended":
                    self.client.resume(job.id)
                elif self.cluster.pods(job.id) and not job.status.final:
                    self.cluster.exit(job.id)
            self.cluster.clock.now += 10
        self._settle()

    def _outcome(self):
        assert self.sim.errors == []
        jobs = self.client.list()[::-1]
        assert all(job.status.final for job in jobs)
        assert self.cluster.deaf or not (self.cluster.pods() or self.cluster.objects)
        assert self.cluster.deaf or not self.cluster._addresses
        started = Counter((pod.job.id, pod.job.attempt) for pod in self.cluster.pods(live=False))
        for job in jobs:
            attempts = self.client.attempts(job.id)
            assert [past.number for past in attempts] == [*range(1, job.attempt + 1)]
            for past in attempts:  # only one that was ended before it had begun may be partial
                assert started[job.id, past.number] == len(past.replicas) or self._late
        folders = {path.name for path in self._store.path.with_name("jobs").iterdir()}
        assert folders == {job.id for job in jobs}
        return [(job.status, job.attempt, job.restarts, _without_ids(job.reason)) for job in jobs]


def _without_ids(reason):
    return re.sub(r" \(\w-\w{7}\)", "", reason)


@pytest.fixture
def start(tmp_path_factory, monkeypatch):
    # Loading every installed plugin would take longer than all the rest of a run.
    own = [pair for pair in Loader()._entry_points() if pair[1].value.startswith("oarlock.")]
    monkeypatch.setattr(Loader, "_entry_points", lambda _: own)
    return lambda *args: Run(tmp_path_factory.mktemp("home"), monkeypatch, *args)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_kill_at_any_point_changes_nothing(start, name):
    steps, ends = SCENARIOS[name]
    whole = start()
    expected = whole.play(steps)
    assert ", ".join(f"{status} {attempt}" for status, attempt, *_ in expected) == ends
    for number, point in enumerate(whole.points):
        # "Before" leaves what the last "after" left, so each state meets both kinds of host.
        if not point.startswith("before"):
            run = start(number)
            assert run.play(steps) == expected, f"killed at {number}, {point}"
        if not point.startswith("after"):
            run = start(number, True)
            assert len(run.play(steps)) == len(expected), f"killed at {number}, {point}"
        assert run.points[number] == point


def test_the_scenarios_reach_every_line_of_the_lifecycle_and_every_action(start):
    reached, points, previous = set(), set(), sys.gettrace()

    def trace(frame, _event, _argument):
        if frame.f_globals is vars(lifecycle):
            reached.add(frame.f_lineno)
            return trace
        return None

    sys.settrace(trace)
    try:
        for steps, _ in SCENARIOS.values():
            (run := start()).play(steps)
            points.update(run.points)
    finally:
        sys.settrace(previous)
    functions = inspect.getmembers(lifecycle, inspect.isfunction)
    codes = [f.__code__ for _, f in functions if f.__module__ == lifecycle.__name__]
    assert {line for code in codes for *_, line in code.co_lines() if line} - reached == set()
    assert points >= {f"after {name}" for name in (*ACTIONS, "a commit")}
