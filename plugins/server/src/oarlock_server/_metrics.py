"""Prometheus figures. Those of jobs and queues are read from the store at each scrape."""

import threading
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from oarlock import Hosting, JobStatus

_QUEUE = ["runtime", "queue"]
_WAITS = (0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400)
_PASSES = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


class Metrics(Collector):
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._lock = threading.Lock()
        ProcessCollector(registry=self._registry)
        self._passes = Histogram(
            "oarlock_reconcile_seconds",
            "One pass over a job, or over a runtime's admission.",
            ["kind"],
            buckets=_PASSES,
            registry=self._registry,
        )
        self._waits = Histogram(
            "oarlock_wait_seconds",
            "From entering a queue to being admitted.",
            _QUEUE,
            buckets=_WAITS,
            registry=self._registry,
        )
        self.streams = Gauge("oarlock_open_streams", "Of logs and events.", registry=self._registry)
        for kind in ("job", "admission"):
            self._passes.labels(kind)

    def watch(self, hosting: Hosting) -> None:
        self._hosting, client = hosting, hosting.client()
        self._seen = max((event.id for event in client.events(limit=1, newest=True)), default=0)
        queued = client.list(statuses=[JobStatus.QUEUED], limit=None)
        self._queued_at = {job.id: job.submitted_at for job in queued}
        self._registry.register(self)

    def timed(self, kind: str, seconds: float) -> None:
        self._passes.labels(kind).observe(seconds)

    def render(self) -> bytes:
        with self._lock:
            self._count_admissions()
            return generate_latest(self._registry)

    def _count_admissions(self) -> None:
        while events := self._hosting.client().events(after=self._seen, limit=1000):
            self._seen = events[-1].id
            for event in events:
                if event.job and event.type == JobStatus.QUEUED:
                    self._queued_at.setdefault(event.job, event.time)
                elif event.job in self._queued_at and event.type in tuple(JobStatus):
                    waited = max(0.0, event.time - self._queued_at.pop(event.job))
                    if event.type == JobStatus.PENDING:
                        self._waits.labels(event.runtime, event.queue).observe(waited)

    def collect(self) -> Iterator[Metric]:
        queues = self._hosting.client().queues.list()
        # Zeros too, so that a series does not vanish with its last job.
        counts = {(q.runtime, q.name, status): 0 for q in queues for status in JobStatus}
        waits = {(q.runtime, q.name): 0.0 for q in queues}
        for runtime, queue, status, count, since in self._hosting.census():
            counts[runtime, queue, status] = count
            if since is not None:
                waits[runtime, queue] = max(0.0, time.time() - since)
        jobs = GaugeMetricFamily("oarlock_jobs", "Stored jobs.", labels=[*_QUEUE, "status"])
        for key, count in counts.items():
            jobs.add_metric([*map(str, key)], count)
        longest = GaugeMetricFamily(
            "oarlock_longest_wait_seconds", "Of the jobs that are queued now.", labels=_QUEUE
        )
        for place, seconds in waits.items():
            longest.add_metric(place, seconds)
        yield from (jobs, longest)
        for kind in ("used", "min", "max"):
            family = GaugeMetricFamily(
                f"oarlock_queue_{kind}",
                "In cores, bytes, devices or jobs.",
                labels=[*_QUEUE, "resource"],
            )
            for q in queues:
                amounts = dict.fromkeys([*q.min, *q.max], 0) if kind == "used" else {}
                if q.max_jobs and kind != "min":
                    jobs_amount = q.running if kind == "used" else q.max_jobs
                    family.add_metric([q.runtime, q.name, "jobs"], jobs_amount)
                for name, amount in {**amounts, **getattr(q, kind)}.items():
                    family.add_metric([q.runtime, q.name, name], float(amount))
            yield family
