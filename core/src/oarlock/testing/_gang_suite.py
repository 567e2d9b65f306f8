"""The conformance suite for `GangScheduler`."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from oarlock._contracts.gang import GangScheduler
from oarlock._contracts.runtime import RuntimeClient
from oarlock._model.attempt import Job
from oarlock._model.options import parse_options
from oarlock._model.pod import Pod
from oarlock._model.resources import Resources
from oarlock._model.spec import JobSpec
from oarlock.testing._memory import MemoryCluster
from oarlock.testing._suite import Conformance, attempt_of, eventually, must_not_raise, require

_REQUEST = {"cpu": "100m"}


class GangConformance(Conformance):
    """Tests for a `GangScheduler`, on the in-memory runtime unless you override `connect`."""

    @pytest.fixture
    def make(self, connect: Callable[[], RuntimeClient]) -> Iterator[Callable[[], GangScheduler]]:
        """A fixture: a function that makes a new instance of the plugin."""
        with contextlib.ExitStack() as made:
            yield lambda: made.enter_context(
                contextlib.closing(self.plugin(connect(), self.parsed_options()))
            )

    @pytest.fixture
    def scheduler(self, make: Callable[[], GangScheduler]) -> GangScheduler:
        """A fixture: an instance of the plugin."""
        return make()

    @pytest.fixture
    def jobs(self, scheduler: GangScheduler, tmp_path: Path) -> Iterator[Sequence[Job]]:
        """A fixture: attempts of two jobs with two workers each, which have been allocated."""
        role = {"command": "train", "replicas": 2, "resources": _REQUEST}
        spec = parse_options(JobSpec, {"image": "none", "roles": {"worker": role}})
        jobs = [attempt_of(spec, tmp_path, f"conformance-{name}") for name in "ab"]
        for job in jobs:
            scheduler.runtime.allot(job, {"worker": ["main"]})
        yield jobs
        for job in jobs:
            with contextlib.suppress(Exception):  # the test has said why
                scheduler.delete_gang(job)
            scheduler.runtime.release(job)

    @pytest.fixture
    def job(self, jobs: Sequence[Job]) -> Job:
        """A fixture: the first of `jobs`."""
        return jobs[0]

    @pytest.fixture
    def pods(self) -> Sequence[Pod]:
        """A fixture: the pods of a job's two workers."""
        common = Pod(
            role="worker",
            index=0,
            command=("train",),
            env={"A": "1"},
            resources=Resources(_REQUEST),
        )
        return [
            replace(common, index=n, labels={"own": "1"}, annotations={"own": "1"}) for n in (0, 1)
        ]

    def test_it_accepts_the_runtime(self, scheduler: GangScheduler) -> None:
        with must_not_raise("override the connect fixture with a runtime that it works on"):
            scheduler.check()
        require(
            scheduler.plugin_name() == scheduler.name, "plugin_name must be its registered name"
        )

    def test_create_can_be_repeated_by_a_new_controller(
        self,
        make: Callable[[], GangScheduler],
        job: Job,
        pods: Sequence[Pod],
        cluster: MemoryCluster,
    ) -> None:
        first = make()
        gang, objects, seen = (
            first.create_gang(job, pods),
            set(cluster.objects),
            first.get_gang(job),
        )
        with must_not_raise("create_gang is repeated after a crash; accept a gang that exists"):
            again = make().create_gang(job, pods)
        require(
            (again.name, again.state, set(cluster.objects)) == (gang.name, gang.state, objects),
            "a repeated create_gang gave another gang; name it after the job, and count it once",
        )
        require(
            (make().get_gang(job) is None) == (seen is None),
            "a new controller cannot find the gang; keep it in the runtime, not in the instance",
        )

    def test_binding_is_pure(self, scheduler: GangScheduler, job: Job, pods: Sequence[Pod]) -> None:
        gang, pod = scheduler.create_gang(job, pods), pods[0]
        original = copy.deepcopy(pod)
        bound = scheduler.bind_pod_to_gang(job, pod, gang)
        require(pod == original, "bind_pod_to_gang changed its argument; use dataclasses.replace")
        require(
            scheduler.bind_pod_to_gang(job, pod, gang) == bound,
            "bind_pod_to_gang differs between calls; derive it from the job, pod and gang alone",
        )
        require(
            scheduler.bind_pod_to_gang(job, bound, gang) == bound,
            "binding twice adds twice; use Pod.append_owner_reference",
        )
        tables = ("env", "labels", "annotations")
        require(
            (bound.name, bound.command) == (pod.name, pod.command)
            and all(getattr(pod, t).items() <= getattr(bound, t).items() for t in tables),
            "bind_pod_to_gang dropped some of the pod; add to its tables, do not replace them",
        )
        require(
            bound.scheduler_name == scheduler.scheduler_name(),
            "a bound pod's scheduler_name must be what scheduler_name() returns",
        )

    def test_a_dry_run_works_offline(
        self, scheduler: GangScheduler, job: Job, pods: Sequence[Pod], cluster: MemoryCluster
    ) -> None:
        cluster.unreachable = True
        try:
            with must_not_raise("bind_pod_to_gang must accept the gang from preview_gang, offline"):
                scheduler.bind_pod_to_gang(job, pods[0], scheduler.preview_gang(job, pods))
        finally:
            cluster.unreachable = False

    def test_delete_before_create(self, scheduler: GangScheduler, job: Job) -> None:
        with must_not_raise("a job can be stopped before it has a gang; deleting none is no error"):
            require(scheduler.get_gang(job) is None, "get_gang must be None before create_gang")
            scheduler.delete_gang(job)

    def test_delete_removes_that_gang_and_all_of_it(
        self,
        scheduler: GangScheduler,
        jobs: Sequence[Job],
        pods: Sequence[Pod],
        cluster: MemoryCluster,
    ) -> None:
        for job in jobs:
            scheduler.create_gang(job, pods)
        had_other = scheduler.get_gang(jobs[1]) is not None
        with must_not_raise("deleting what is gone must be no error"):
            for _ in range(2):
                scheduler.delete_gang(jobs[0])
        fix = "the gang is still there after delete_gang, and would hold its quota for ever"
        eventually(lambda: scheduler.get_gang(jobs[0]) is None, self.patience, fix)
        require(
            (scheduler.get_gang(jobs[1]) is not None) == had_other,
            "delete_gang removed another job's gang; name each after its job",
        )
        scheduler.delete_gang(jobs[1])
        require(not cluster.objects, "delete_gang must remove every object that create_gang made")
