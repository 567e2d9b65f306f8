"""Test support for plugin authors."""

from oarlock.testing._memory import Clock, MemoryCluster, MemoryPod
from oarlock.testing._simulation import Simulation

__all__ = ["Clock", "MemoryCluster", "MemoryPod", "Simulation"]
