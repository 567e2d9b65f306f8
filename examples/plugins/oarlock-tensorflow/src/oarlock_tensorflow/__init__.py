"""The TensorFlow framework for Oarlock: a TF_CONFIG for each replica."""

import json
from collections.abc import Mapping, Sequence
from typing import ClassVar

from oarlock import Job, JobInterface, Peers, Replica, ReplicaState, ReplicatedJob, Role, hookimpl

OARLOCK_API = 1


class TensorFlow(ReplicatedJob):
    framework = "tensorflow"
    roles: ClassVar[Mapping[str, Role]] = {
        "chief": Role(ports=["grpc"], max_replicas=1),
        "worker": Role(ports=["grpc"]),
        "ps": Role(ports=["grpc"], service=True),
        # It only reads checkpoints: it has no port to wait for, and is not in the cluster.
        "evaluator": Role(service=True, max_replicas=1),
    }

    def environment(self, replica: Replica, peers: Peers) -> dict[str, str]:
        cluster = {
            role: [peer.address("grpc") for peer in members]
            for role, members in peers.items()
            if members and role != "evaluator"
        }
        task = {"type": replica.role, "index": replica.index}
        return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task, "environment": "cloud"})}

    def succeeded(self, job: Job, replicas: Sequence[ReplicaState]) -> bool:
        # Workers that a chief coordinates serve it for ever.
        chief = [replica for replica in replicas if replica.role == "chief"]
        return super().succeeded(job, chief or replicas)


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [TensorFlow]
