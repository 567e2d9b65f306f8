"""The core's own implementations pass the suites."""

import pytest

from oarlock._builtin.command import Command
from oarlock._builtin.local.runtime import LocalRuntime
from oarlock._builtin.stored_queue import StoredQueue
from oarlock._contracts.gang import NoGang
from oarlock.testing import GangConformance, JobConformance, QueueConformance, RuntimeConformance
from oarlock.testing._memory import _Memory


class TestCommand(JobConformance):
    plugin = Command


class TestNoGang(GangConformance):
    plugin = NoGang


class TestStoredQueue(QueueConformance):
    plugin = StoredQueue


class TestLocalRuntime(RuntimeConformance):
    plugin = LocalRuntime


class TestMemoryRuntime(RuntimeConformance):
    plugin = _Memory
    installed = False

    @pytest.fixture
    def connect(self, cluster, context):
        self.memory = cluster
        return lambda: cluster.runtime(context)

    def perform(self, runtime, job, output, code):
        for pod in self.memory.pods(job.id):
            self.memory.print(job.id, pod.spec.name, output)
        if code is not None:
            self.memory.exit(job.id, code=code)
