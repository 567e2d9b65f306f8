"""An admission pass over 10,000 queued jobs, against one over 1,000.

The jobs are a seeded mix of sizes and priorities in four queues, on a machine that holds a few
dozen of them. No controller runs, so no admitted job starts.
"""

import contextlib
import gc
import random
import shutil
from collections.abc import Iterator
from dataclasses import replace

from harness import Bench, Result, Stopwatch, require

from oarlock._host.admission.admitter import Admitter, _claim
from oarlock._host.admission.planner import plan
from oarlock._host.home import Home
from oarlock._host.host import Host
from oarlock._host.opening import open_host
from oarlock._host.store.record import JobRecord
from oarlock._host.store.store import Store
from oarlock._host.submission.job_files import read_requests
from oarlock._host.submission.requests import check_requests

_CONFIG = """
runtimes.local.capacity = { cpu = 256, memory = "1Ti", gpu = 32 }
queues.a = { max = { gpu = 16 }, min = { gpu = 8 }, preemption = true }
queues.b = { max = { gpu = 24 }, weight = 2 }
queues.c = { max = { cpu = 128 } }
"""
_QUEUES = ["a", "b", "c", "default"]
_SHAPES = 200


def measure(bench: Bench) -> Iterator[Result]:
    large, small = Backlog(bench, 10_000), Backlog(bench, 1_000)
    for what, ours, theirs in (
        ("planning alone", large.planning, small.planning),
        ("a new controller's first pass", large.first_pass, small.first_pass),
        ("a later pass, with the store", large.later_pass, small.later_pass),
    ):
        medians = [1000 * seconds for seconds in bench.medians(ours, theirs)]
        yield Result(f"Admission, 10,000 jobs: {what}", *medians, "1,000 jobs", 12, "ms")


class Backlog:
    def __init__(self, bench: Bench, count: int) -> None:
        self._home = Home(bench.scratch(_CONFIG).home)
        self._untouched = self._home.root.with_name("untouched")
        with opened(self._home) as host, host.store.transaction():
            shapes = job_shapes(host)
            self._claims = [
                _claim(host.store.insert(replace(shapes[n % _SHAPES], id=f"job-{n}"), {}))
                for n in range(count)
            ]
        shutil.copytree(self._home.root, self._untouched)
        self._host = bench.enter_context(opened(self._home))
        self._admitter = Admitter(self._host, "local", watch=lambda _: None)

    def planning(self) -> float:
        host = self._host
        capacity, queues = (
            host.plugins.runtime("local").capacity().milli,
            host.queues.settings("local"),
        )
        backfill = host.config.scheduling.backfill
        gc.collect()
        with Stopwatch() as watch:
            decided = plan(capacity, queues, self._claims, backfill=backfill)
        require(decided.admitted, "nothing was admitted")
        return watch.seconds

    def first_pass(self) -> float:
        """It has to parse every record."""
        root = shutil.copytree(self._untouched, self._untouched.with_name("copy"))
        with opened(Home(root)) as host:
            host.plugins.runtime(
                "local"
            ).capacity()  # loading plugins is a fixed cost that would flatter
            seconds, _ = timed_pass(Admitter(host, "local", watch=lambda _: None))
        shutil.rmtree(root)
        return seconds

    def later_pass(self) -> float:
        """The last pass's jobs have ended and as many have been queued, so this admits again."""
        store = self._host.store
        seconds, admitted = timed_pass(self._admitter)
        for job in map(store.get, admitted):
            store.remove(job.id)
            store.insert(queued_like(job), {})
        return seconds


@contextlib.contextmanager
def opened(home: Home) -> Iterator[Host]:
    """As the controller opens it."""
    with contextlib.closing(Store(home.database, durable=False)) as store:
        host, _ = open_host(home, store)
        with contextlib.closing(host):
            yield host


def timed_pass(admitter: Admitter) -> tuple[float, list[str]]:
    gc.collect()
    with Stopwatch() as watch:
        admitted, _ = admitter.admit()
    require(admitted, "nothing was admitted")
    return watch.seconds, admitted


def job_shapes(host: Host) -> list[JobRecord]:
    chance, shapes = random.Random(0), []
    for _ in range(_SHAPES):
        resources = {
            "cpu": chance.choice([1, 2, 4]),
            "memory": chance.choice(["1Gi", "4Gi", "16Gi"]),
            "gpu": chance.choice([0, 1]),
        }
        role = {
            "command": "true",
            "replicas": chance.choice([1, 1, 2, 4, 8]),
            "resources": resources,
        }
        job = {
            "queue": chance.choice(_QUEUES),
            "priority": chance.randrange(3),
            "roles": {"worker": role},
        }
        (submission,) = check_requests(
            host, read_requests(host, job, {}, lambda _: None), offline=False
        )
        shapes.append(submission.job)
    return shapes


def queued_like(job: JobRecord) -> JobRecord:
    return JobRecord(
        id=f"{job.id}x",
        spec=job.spec,
        binding=job.binding,
        submitted_at=job.submitted_at,
        waiting_since=job.waiting_since,
    )
