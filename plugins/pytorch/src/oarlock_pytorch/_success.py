"""Kubeflow's rules, under which one replica's success ends the job."""

import time
from collections.abc import Sequence

from oarlock import Job, ReplicaState
from oarlock_pytorch._options import PyTorchOptions


def is_decided(job: Job, replicas: Sequence[ReplicaState]) -> bool:
    """Whether such a replica has succeeded, and no other had failed before it."""
    return _decider(job, replicas) is not None


def has_succeeded(job: Job, replicas: Sequence[ReplicaState]) -> bool:
    """The others get a moment, as they may still be writing their shards of a checkpoint."""
    if (decider := _decider(job, replicas)) is None:
        return False
    ended = not any(replica.status in ("pending", "running") for replica in replicas)
    return ended or time.time() >= (decider.finished_at or 0) + job.spec.grace_period


def warnings(job: Job, replicas: Sequence[ReplicaState]) -> list[str]:
    failed = [replica.name for replica in replicas if replica.status == "failed"]
    if failed and (decider := _decider(job, replicas)):
        return [f"{', '.join(failed)} failed after {decider.name} had succeeded"]
    return []


def _decider(job: Job, replicas: Sequence[ReplicaState]) -> ReplicaState | None:
    policy = PyTorchOptions.model_validate(job.spec.options.get("pytorch", {})).success_policy
    done = [r for r in replicas if r.status == "succeeded" and policy in ("any", r.role)]
    if not done:
        return None
    first = min(done, key=lambda replica: replica.finished_at or 0)
    # When one rank is evicted, all may save and exit with 0, long before the training's end.
    failures = [0 if r.disrupted else r.finished_at or 0 for r in replicas if r.status == "failed"]
    return None if any(at <= (first.finished_at or 0) for at in failures) else first
