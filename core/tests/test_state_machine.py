"""Random histories, checked from outside against what really runs."""

import contextlib
import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from oarlock import InputError, OarlockError, QueueInfo, Resources
from oarlock._builtin.local.allocations import Allocations
from oarlock._host.admission.claims import Claim
from oarlock._host.admission.planner import plan
from oarlock.testing import Simulation

pytestmark = pytest.mark.slow

CAPACITY = Resources(gpu=4, cpu=8)
CONFIG = "capacity = { gpu = 4, cpu = 8 }\n[scheduling]\nbackfill = 1"
QUEUES = st.sampled_from(["a", "b"])
PICK = st.integers(0, 20)
SHARES = st.sampled_from(
    [{}, {}, {"gpu": 2}, {"gpu": 3, "cpu": 4}, {"jobs": 1}, {"gpu": 2, "jobs": 2}]
)
USERS = st.sampled_from(["ana", "ana", "bo"])


class Host(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.sim = Simulation(self.folder / "home", CONFIG)
        self.client, self.cluster = self.sim.client, self.sim.cluster
        self.client.queues.create("a", min={"gpu": 2}, preemption=True)
        self.client.queues.create("b", max={"gpu": 3})
        self.jobs = []
        self.gpus = {}
        # GPU indexes come from the local runtime's real allocations.
        self.allocations = Allocations(self.folder)
        runtime = self.cluster.runtime
        create, release = runtime.create_pods, runtime.release

        def create_pods(client, job, pods):
            self.gpus[job.id, job.attempt] = self.allocations.take(job, {}, "0123")
            create(client, job, pods)
            self.check_limits()

        def release_gpus(client, job):
            self.allocations.release(job)
            release(client, job)

        runtime.create_pods, runtime.release = create_pods, release_gpus

    @initialize(slow=st.booleans(), replicas=st.integers(1, 2), queue=QUEUES, share=SHARES)
    def begin(self, slow, replicas, queue, share):
        """With a resize under way, which random steps alone seldom reach."""
        for name in "ab":
            self.client.queues.update(name, max_per_user=share)
        self.submit(queue, gpu=1, cpu=1, replicas=replicas, extra=2, priority=0, user="ana")
        self.time_passes(40, slow, restart=False)

    def pick(self, number):
        return self.jobs[-1 - number % len(self.jobs)]

    @rule(
        queue=QUEUES,
        gpu=st.integers(0, 2),
        cpu=st.integers(0, 3),
        replicas=st.integers(1, 3),
        extra=st.sampled_from([0, 0, 2]),
        priority=st.integers(0, 2),
        user=USERS,
    )
    def submit(self, queue, gpu, cpu, replicas, extra, priority, user):
        self.client._connection.host.actor = user
        role = {"command": "x", "resources": {"gpu": gpu, "cpu": cpu}}
        role |= {"min_replicas": replicas, "max_replicas": replicas + extra}
        job = {"queue": queue, "priority": priority, "max_restarts": 1, "roles": {"w": role}}
        with contextlib.suppress(InputError):
            self.jobs.append(self.client.submit(job).id)

    @precondition(lambda self: self.cluster.pods())
    @rule(number=PICK, how=st.sampled_from(["finish", "finish", "fail", "evict"]))
    def end(self, number, how):
        pods = self.cluster.pods()
        pod = pods[number % len(pods)]
        if how == "evict":
            self.cluster.evict(pod.job.id, pod.spec.name)
        else:
            self.cluster.exit(pod.job.id, *((pod.spec.name, 1) if how == "fail" else ()))

    @precondition(lambda self: self.jobs)
    @rule(number=PICK, verb=st.sampled_from(["stop", "suspend", "resume"]))
    def request(self, number, verb):
        with contextlib.suppress(OarlockError):
            getattr(self.client, verb)(
                self.pick(number), **{} if verb == "resume" else {"wait": False}
            )

    @precondition(lambda self: self.jobs)
    @rule(number=PICK, size=st.integers(1, 5))
    def scale(self, number, size):
        with contextlib.suppress(OarlockError):
            self.client.scale(self.pick(number), size)

    @precondition(lambda self: self.jobs)
    @rule(number=PICK, queue=QUEUES, priority=st.integers(0, 3))
    def update(self, number, queue, priority):
        with contextlib.suppress(OarlockError):
            self.client.update(self.pick(number), queue=queue, priority=priority)

    @rule(
        queue=QUEUES,
        most=st.integers(1, 4),
        least=st.integers(0, 3),
        preemption=st.booleans(),
        of=st.sampled_from(["gpu", "cpu"]),
    )
    def edit_queue(self, queue, most, least, preemption, of):
        with contextlib.suppress(OarlockError):
            limits = {"max": {"gpu": most}, "min": {"gpu": None, "cpu": None, of: least}}
            self.client.queues.update(queue, preemption=preemption, **limits)

    @rule(queue=QUEUES, verb=st.sampled_from(["open", "open", "close"]))
    def open_or_close(self, queue, verb):
        getattr(self.client.queues, verb)(queue)

    @rule(seconds=st.sampled_from([1, 10, 40]), slow=st.booleans(), restart=st.booleans())
    def time_passes(self, seconds, slow, restart):
        self.cluster.ignores_term = slow
        if restart:
            self.sim.restart()
        self.sim.advance(seconds)

    def check_limits(self):
        pods = self.cluster.pods()
        for queue in [None, *self.client.queues.list()]:
            own = [pod for pod in pods if queue is None or pod.job.spec.queue == queue.name]
            used = sum((pod.spec.resources for pod in own), Resources())
            for name, limit in (queue.max if queue else CAPACITY).items():
                assert used.get(name, 0) <= limit
            for user in {pod.job.user for pod in own} if queue else ():
                theirs = [pod for pod in own if pod.job.user == user]
                used = sum((pod.spec.resources for pod in theirs), Resources())
                assert all(used.get(name, 0) <= most for name, most in queue.max_per_user.items())
                assert len({pod.job.id for pod in theirs}) <= (queue.max_jobs_per_user or 99)
        held = [self.gpus[pod.job.id, pod.job.attempt][pod.spec.name]["gpus"] for pod in pods]
        assert all(count == 1 for count in Counter(sum(held, [])).values())  # noqa: RUF017
        assert [len(gpus) for gpus in held] == [pod.spec.resources.gpu for pod in pods]
        attempts = {(pod.job.id, pod.job.attempt) for pod in pods}
        assert len(attempts) == len({job for job, _ in attempts}), "two attempts at once"

    @invariant()
    def guarantees_hold(self):
        self.sim.settle()
        assert self.sim.errors == []
        self.check_limits()
        started = Counter((pod.job.id, pod.job.attempt) for pod in self.cluster.pods(live=False))
        for pod in self.cluster.pods():
            low, high = pod.job.spec.roles["w"].bounds
            assert low <= started[pod.job.id, pod.job.attempt] == pod.job.sizes["w"] <= high
        for job in self.client.list():
            assert job.status != "pending", job.reason
            if job.status.final or job.status in ("queued", "suspended"):
                assert not self.cluster.pods(job.id)

    def teardown(self):
        try:
            self.check_rest()
            self.check_everything_runs()
        finally:
            self.sim.close()
            self.allocations.close()
            shutil.rmtree(self.folder)

    def check_rest(self):
        """Left alone, nothing goes on being resized or evicted."""
        history = []
        for _ in range(12):
            self.sim.advance(40)
            history.append(len(self.cluster.pods(live=False)))
        assert history[-1] == history[-4], history

    def check_everything_runs(self):
        for _ in range(2 * len(self.jobs)):
            for job in {pod.job.id for pod in self.cluster.pods()}:
                self.cluster.exit(job)
            self.sim.advance(40)
        for job in self.client.list():
            hopeless = "cannot start unless" in job.reason
            assert job.status.final or job.status == "suspended" or hopeless, job


TestHost = Host.TestCase
TestHost.settings = settings(
    max_examples=40,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


AMOUNTS = st.fixed_dictionaries({"gpu": st.integers(0, 2), "cpu": st.integers(0, 3)})


@st.composite
def claims(draw, seq):
    unit, low = {k: 1000 * n for k, n in draw(AMOUNTS).items()}, draw(st.integers(1, 2))
    high = low + draw(st.sampled_from([0, 0, 2]))
    return Claim(
        id=f"job-{seq}",
        seq=seq,
        queue=draw(QUEUES),
        user=draw(USERS),
        unit=unit,
        low=low,
        start=high,
        high=high,
        settled=True,
        need={name: low * amount for name, amount in unit.items()},
        size=draw(st.sampled_from([None, None, low, high])),
        priority=draw(st.integers(0, 2)),
    )


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.tuples(*map(claims, range(6))), QUEUES, st.integers(1, 3), st.integers(0, 1))
def test_a_job_beyond_its_users_share_changes_nothing_for_the_others(others, queue, most, backfill):
    rules = {"runtime": "r", "preemption": True, "max_per_user": Resources(gpu=most)}
    queues = [QueueInfo(name="a", min=Resources(gpu=2), **rules), QueueInfo(name="b", **rules)]
    held = Claim(id="held", queue=queue, user="cy", seq=6, need={"gpu": 1000}, size=0)
    beyond = Claim(
        id="beyond", queue=queue, user="cy", seq=-1, need={"gpu": 1000 * most, "cpu": 1000}
    )
    plans = [
        plan({"gpu": 8000, "cpu": 12000}, queues, [*others, held, *extra], backfill=backfill)
        for extra in ([], [replace(beyond, priority=0)], [replace(beyond, priority=9)])
    ]
    assert plans[0] == plans[1] == plans[2]
