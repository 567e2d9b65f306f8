"""Volcano in tests: its scheduler, and requests shaped as its versions send them."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from lab import lab_folder

VERSIONS = ["1.7", "1.8", "1.15"]


@contextlib.contextmanager
def running_scheduler(lab, settings):
    """The real scheduler's process. `settings` is the text of its configuration."""
    program = os.environ.get("OARLOCK_TEST_VC_SCHEDULER")
    if not program:
        pytest.skip("set OARLOCK_TEST_VC_SCHEDULER to a Volcano scheduler binary")
    # The scheduler does not start until it can list these.
    lab.define("Numatopology", "numatopologies", "nodeinfo.volcano.sh/v1alpha1", "Cluster")
    kubeconfig = lab_folder() / "kubeconfig"
    command = [
        program,
        f"--kubeconfig={kubeconfig}",
        f"--scheduler-conf={lab.oarlock.write('conf/volcano', settings)}",
        "--leader-elect=false",
        "--listen-address=127.0.0.1:18080",
        "--healthz-address=127.0.0.1:11251",
    ]
    path = Path(os.environ["LAB_LOGS"], "volcano")
    with (
        path.open("w") as log,
        subprocess.Popen(
            command, env={"KUBECONFIG": kubeconfig}, stdout=log, stderr=log
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
            print(path.read_text()[-5000:])  # pytest shows it on a failure


def start_extender(oarlock, *flags, **options):
    """The URL of a new `oarlock extender`, and its process."""
    process = oarlock.start("extender", "--port", 0, *flags, **options)
    line = process.stderr.readline()
    assert line.startswith("serving http://127.0.0.1:"), line
    return line.split()[1], process


class Requests:
    """Builds the objects of one version's requests."""

    def __init__(self, version="1.15"):
        self.version = version
        self.current = version == "1.15"

    def resource(self, gpu=0, cpu=1):
        scalars = ({"nvidia.com/gpu": gpu * 1000} if gpu else {}) | (
            {"pods": 1} if self.current else {}
        )
        return {"MilliCPU": cpu * 1000, "Memory": 2**30, "ScalarResources": scalars or None}

    def task(self, name="worker-0", gpu=1, job="train", status=1, labels=None):
        metadata = {"labels": labels, "annotations": {"volcano.sh/task-spec": "worker"}}
        return {
            "UID": f"uid-{job}-{name}",
            "Job": f"team/{job}",
            "Name": name,
            "Namespace": "team",
            **({"TaskRole": "worker"} if self.current else {}),
            "Resreq": self.resource(gpu),
            "InitResreq": self.resource(gpu),
            "Status": status,
            "Priority": 7,
            "Pod": {"metadata": metadata, "spec": {"containers": [{"name": "naïve"}]}},
        }

    def node(self, name="a", gpu=4, idle=4):
        return {
            "Name": name,
            "Node": {"metadata": {"labels": {"zone": "z"}}, "spec": {}},
            "State": {"Phase": 1, "Reason": ""},
            "Idle": self.resource(min(gpu, idle), cpu=8),
            "Pipelined": None,
            "Allocatable": self.resource(gpu, cpu=8),
            "Capability" if self.version == "1.7" else "Capacity": self.resource(gpu, cpu=8),
            "Tasks": None,
        }

    def job(self, name="train", gpu=2, held=0, phase="Pending", user="ann"):
        tasks = [self.task(f"worker-{n}", job=name, labels={"k": "v"}) for n in range(gpu)]
        least = {"nvidia.com/gpu": str(gpu), "requests.nvidia.com/gpu": str(gpu), "count/pods": "2"}
        return {
            "UID": f"team/{name}",
            "Name": name,
            "Namespace": "team",
            "Queue": "research",
            "Priority": 7,
            "MinAvailable": gpu,
            "Tasks": {task["UID"]: task for task in tasks},
            "Allocated": self.resource(held, cpu=0) | {"Memory": 0},
            "PodGroup": self._embedded(
                {"annotations": {"oarlock/user": user}}, {"minResources": least}, {"phase": phase}
            ),
        }

    def queue(self):
        spec = {"capability": {"nvidia.com/gpu": "8", "memory": "1Ti"}}
        status = {"state": "Open", "running": 1, "allocated": {"cpu": "500m", "pods": "1"}}
        return {"Name": "research", "Weight": 2, "Queue": self._embedded({}, spec, status)}

    def session(self, *jobs):
        return {
            "Jobs": {job["UID"]: job for job in jobs},
            "Nodes": {"a": self.node()},
            "Queues": {"research": self.queue()},
            "NodeList": None,
        }

    def all(self):
        """One request for each verb."""
        evictees = [self.task(f"low-{n}", job="low", status=32) for n in range(2)]
        eviction = {"evictor": self.task(), "evictees": evictees}
        requests = {
            "onSessionOpen": self.session(self.job()),
            "jobEnqueueable": {"job": self.job()},
            "queueOverused": {"queue": self.queue()},
            "predicate": {"task": self.task(), "node": self.node()},
            "prioritize": {"task": self.task(), "nodes": [self.node(), self.node("b", idle=2)]},
            "jobReady": {"job": self.job()},
            "preemptable": eviction,
            "reclaimable": eviction,
            "onSessionClose": {},
        }
        return json.loads(json.dumps(requests))  # so that no two share an object

    def _embedded(self, metadata, spec, status):
        if self.current:
            return {"metadata": metadata, "spec": spec, "status": status}
        spec, status = ({k[0].upper() + k[1:]: v for k, v in t.items()} for t in (spec, status))
        return {**metadata, "Spec": spec, "Status": status}
