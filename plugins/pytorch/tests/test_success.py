"""When the master's success ends the job."""

from pathlib import Path

import pytest

from oarlock import Job, JobSpec, ReplicaState
from oarlock_pytorch import _success


@pytest.mark.parametrize(
    ("finished_at", "disrupted", "succeeded"),
    [(19, False, False), (20, False, False), (21, False, True), (21, True, False)],
)
def test_only_a_later_crash_is_forgiven_and_with_a_warning(finished_at, disrupted, succeeded):
    roles = {"master": {"command": "x"}, "worker": {"command": "x"}}
    options = {"pytorch": {"success_policy": "master"}}
    spec = JobSpec.model_validate({"roles": roles, "options": options})
    job = Job(id="j", spec=spec, attempt=1, sizes=dict.fromkeys(roles, 1), folder=Path())
    end = {"status": "failed", "finished_at": finished_at, "disrupted": disrupted}
    replicas = [
        ReplicaState(role="master", index=0, status="succeeded", finished_at=20),
        ReplicaState(role="worker", index=0, **end),
    ]
    assert _success.has_succeeded(job, replicas) == succeeded
    warned = ["worker-0 failed after master-0 had succeeded"] * succeeded
    assert _success.warnings(job, replicas) == warned
