"""The JAX framework for Oarlock."""

from collections.abc import Mapping
from typing import ClassVar

from oarlock import JobInterface, Peers, Replica, ReplicatedJob, Role, hookimpl

OARLOCK_API = 1


class Jax(ReplicatedJob):
    framework = "jax"
    roles: ClassVar[Mapping[str, Role]] = {"worker": Role(ports=["coordinator"])}

    def environment(self, replica: Replica, peers: Peers) -> dict[str, str]:
        return {
            "JAX_COORDINATOR_ADDRESS": peers["worker"][0].address("coordinator"),
            "JAX_NUM_PROCESSES": str(len(peers["worker"])),
            "JAX_PROCESS_ID": str(replica.index),
        }


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [Jax]
