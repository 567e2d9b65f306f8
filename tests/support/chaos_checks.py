"""The design's seven guarantees, judged by what replicas, processes and pods show."""

import contextlib
import re
from collections import Counter
from typing import NamedTuple

import psutil

# In replicas, which are all of one size.
QUEUE_MAX = {"a": 3, "b": 4}
CAPACITY = 4
# Of the sweep in a pipeline.
POINTS = 3
MAX_PARALLEL = 2
VERDICTS = {"doomed": "failed", "endless": "terminated"}


class Start(NamedTuple):
    job: str
    attempt: int
    replica: str
    gpus: str

    @classmethod
    def parse(cls, word):
        job, attempt, replica, gpus = word.split(":")
        return cls(job, int(attempt), replica, gpus)


def _sweep_of(job):
    return job and job.point and job.point.sweep


class Audit:
    """`violations` holds each one found, led by the number of its guarantee."""

    capacity = CAPACITY

    def __init__(self, oarlock, lab):
        self.oarlock = oarlock
        self.lab = lab
        self.violations = set()
        self.accepted = set()
        self.lost_supervisors = set()
        self.supervisor_kills = 0
        self.dead_nodes = set()
        self.shortfalls = 0
        self.refusals = 0
        self.starts = 0

    def expect(self, holds, guarantee, otherwise):
        if not holds:
            self.violations.add(f"{guarantee}: {otherwise}")

    def glance(self):
        """What must hold at any moment. Returns the jobs."""
        jobs = self.oarlock.client.list(limit=None)
        # Looked for second, so that whatever is found has outlived its job.
        for job in {job.id for job in jobs if job.status.final} & self._present():
            self.expect(False, 4, f"{job} has ended, and has a process or a pod")
        for job in jobs:
            if job.status == "queued":
                amounts = re.search(r"needs gpu \d", job.reason)
                self.shortfalls += bool(amounts)
                fits = re.search("about to be admitted|: resumed|: suspended", job.reason)
                held = re.search(r"waiting for .* to succeed|max_parallel is \d", job.reason)
                self.expect(amounts or fits or held, 5, f"{job.id} waits, and says: {job.reason}")
        return jobs

    def refusal(self, status, message):
        self.refusals += 1
        named = all(word in message for word in ("bad.toml", "max_restart:", "'max_restarts'"))
        self.expect(status == 2 and named, 6, f"bad input got {status}: {message}")

    def conclude(self):
        """Once every job has had time to end."""
        jobs = {job.id: job for job in self.glance()}
        lines = (self.oarlock.folder / "starts").read_text().splitlines()
        moments = [[Start.parse(word) for word in line.split()] for line in lines]
        starts = [moment[0] for moment in moments]
        self.starts = len(starts)
        self._nothing_lost_or_repeated(jobs, starts)
        for moment in moments:
            self._within_limits(jobs, moment)
        self._pipelines_kept_order(jobs, moments)
        for job in jobs.values():
            self._ended_rightly(job, [start for start in starts if start.job == job.id])
        self.expect(all(job.name != "bad" for job in jobs.values()), 6, "bad input was stored")
        broken = [p["name"] for p in self.oarlock.json("plugins") if p["error"]]
        self.expect(broken == ["broken"], 7, f"the plugins that did not load are {broken}")

    def _present(self):
        if self.lab:
            labels = r"jsonpath={.items[*].metadata.labels.oarlock/job}"
            return set(self.lab.kubectl("get", "pods", "-o", labels, check=False).split())
        found = set()
        for process in self.oarlock.processes():
            with contextlib.suppress(psutil.Error):
                found.add(process.environ().get("OARLOCK_JOB_ID"))
        return found

    def _nothing_lost_or_repeated(self, jobs, starts):
        for job in (self.accepted | {start.job for start in starts}) - jobs.keys():
            self.expect(False, 1, f"{job} was lost")
        for name, count in Counter(job.name for job in jobs.values()).items():
            self.expect(count == 1, 1, f"{name} was stored {count} times")
        for start, count in Counter(start[:3] for start in starts).items():
            self.expect(count == 1, 1, f"{start} started {count} times")
        reasons = [past.reason for job in jobs for past in self.oarlock.client.attempts(job)]
        disrupted = [reason for reason in reasons if "max_disruptions" in reason]
        lost = [f" its node {node}" for node in self.dead_nodes]
        disrupted = [reason for reason in disrupted if not any(why in reason for why in lost)]
        self.expect(len(disrupted) <= self.supervisor_kills, 1, f"kills cost attempts: {disrupted}")

    def _pipelines_kept_order(self, jobs, moments):
        sizes = Counter(job.labels.get("pipeline") for job in jobs.values())
        for name, size in sizes.items():
            self.expect(name is None or size == POINTS + 2, 1, f"{name} has only {size} jobs")
        for at, (start, *others) in enumerate(moments):
            if not (job := jobs.get(start.job)):
                continue
            # Whatever it depends on has neither a live replica, nor one that starts later.
            rest = (jobs.get(one.job) for one in (*others, *(later[0] for later in moments[at:])))
            early = {one.id for one in rest if one and {one.id, _sweep_of(one)} & {*job.after}}
            self.expect(not early, 2, f"{job.id} started before {early} had ended")
            points = {one.job for one in others if _sweep_of(jobs.get(one.job)) == _sweep_of(job)}
            crowded = job.point and len(points | {job.id}) > MAX_PARALLEL
            self.expect(not crowded, 2, f"over max_parallel: {job.id} beside {points}")

    def _within_limits(self, jobs, alive):
        used = Counter(jobs[start.job].queue for start in alive if start.job in jobs)
        self.expect(all(n <= QUEUE_MAX[q] for q, n in used.items()), 2, f"over a max: {alive}")
        self.expect(len(alive) <= self.capacity, 3, f"over the capacity: {alive}")
        gpus = [start.gpus for start in alive if start.gpus]
        self.expect(len(gpus) == len(set(gpus)), 3, f"a GPU is shared: {alive}")
        attempts = {start[:2] for start in alive}
        self.expect(len(attempts) == len(dict(attempts)), 3, f"two attempts at once: {alive}")

    def _ended_rightly(self, job, starts):
        kind = job.labels["kind"]
        verdict = VERDICTS.get(kind, "succeeded")
        self.expect(job.status == verdict, 1, f"{job.id} is {job.status}: {job.reason}")
        if kind == "doomed":
            blame = job.reason.startswith("worker-1 exited with code 3: ValueError: doomed")
            self.expect(blame, 5, f"{job.id} failed, and says: {job.reason}")
        if kind != "endless":
            last = {start.replica for start in starts if start.attempt == job.attempt}
            self.expect(len(last) == len(job.replicas), 2, f"of {job.id}, only {last} started")
        for start in starts:
            if not (self._lost_its_supervisor(start) or self._lost_its_node(start)):
                log = self.oarlock.log(job.id, attempt=start.attempt, replica=start.replica)
                once = log.count(f"{start.replica} of attempt {start.attempt}\n") == 1
                ends = once or [past.reason for past in self.oarlock.client.attempts(job.id)]
                self.expect(once, 4, f"the log of {start} is {log!r}; attempts: {ends}")

    def _lost_its_node(self, start):
        """What was not yet copied from it is gone."""
        past = self.oarlock.client.attempts(start.job) if self.dead_nodes else ()
        replicas = [r for one in past if one.number == start.attempt for r in one.replicas]
        return any(r.name == start.replica and r.node in self.dead_nodes for r in replicas)

    def _lost_its_supervisor(self, start):
        """What a supervisor had yet to read from its pipe dies with it."""
        return f"{start.job}/attempt-{start.attempt}/{start.replica}" in self.lost_supervisors
