"""Test support for plugin authors: conformance suites, fixtures and an in-memory runtime.

Subclass a suite under a name that starts with `Test`, and set its `plugin`. For the fixtures,
put `pytest_plugins = ["oarlock.testing"]` in conftest.py.
"""

try:
    import pytest  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("oarlock.testing needs pytest; install Oarlock's `testing` extra") from error

from oarlock.testing._fixtures import scratch_host, simulate
from oarlock.testing._gang_suite import GangConformance
from oarlock.testing._job_suite import JobConformance
from oarlock.testing._memory import Clock, MemoryCluster, MemoryPod
from oarlock.testing._observer_suite import ObserverConformance
from oarlock.testing._policy_suite import PolicyConformance
from oarlock.testing._queue_suite import QueueConformance
from oarlock.testing._runtime_suite import RuntimeConformance
from oarlock.testing._simulation import Simulation

__all__ = [
    "Clock",
    "GangConformance",
    "JobConformance",
    "MemoryCluster",
    "MemoryPod",
    "ObserverConformance",
    "PolicyConformance",
    "QueueConformance",
    "RuntimeConformance",
    "Simulation",
    "scratch_host",
    "simulate",
]
