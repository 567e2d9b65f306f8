import re
from collections.abc import Callable
from pathlib import Path

import pytest
from oarlock import Client, InputError
from oarlock.testing import JobConformance, Simulation

import oarlock_xgboost

EXAMPLES = Path(__file__).parents[1] / "examples"
Simulate = Callable[..., Simulation]


class TestConformance(JobConformance):
    plugin = oarlock_xgboost.XGBoost


def test_workers_wait_for_a_tracker_that_the_job_need_not_name(simulate: Simulate) -> None:
    sim = simulate()
    roles = {"worker": {"command": "x", "replicas": 12, "image": "trees"}}
    options = {"xgboost": {"python": "/venv/bin/python"}}
    job = sim.client.submit({"framework": "xgboost", "roles": roles, "options": options}).id
    sim.settle()
    *workers, tracker = (pod.spec for pod in sim.cluster.pods())
    assert (tracker.name, tracker.image) == ("tracker-0", "trees")
    assert tracker.command[0] == "/venv/bin/python"
    assert tracker.env["DMLC_NUM_WORKER"] == "12"
    address = tracker.env["OARLOCK_HOST"], tracker.ports["tracker"]
    for worker in workers:
        assert (worker.env["DMLC_TRACKER_URI"], int(worker.env["DMLC_TRACKER_PORT"])) == address
        assert worker.wait_for == (("tracker-0", *address),)
    ids = [worker.env["DMLC_TASK_ID"] for worker in workers]
    assert ids == sorted(set(ids))

    for worker in workers:
        sim.cluster.exit(job, worker.name)
    sim.advance(1)
    assert (sim.client.status(job).status, sim.cluster.pods()) == ("succeeded", [])


def test_a_job_may_bring_its_own_tracker(simulate: Simulate) -> None:
    roles = {"worker": {"command": "x"}, "tracker": {"command": "mine", "image": "small"}}
    [spec] = simulate().client.validate({"framework": "xgboost", "roles": roles})
    tracker = spec.roles["tracker"]
    assert (tracker.command, tracker.image, tracker.service) == ("mine", "small", True)


def test_a_job_without_workers_is_refused(simulate: Simulate) -> None:
    with pytest.raises(InputError, match="add a worker role"):
        simulate().client.submit({"framework": "xgboost", "roles": {"tracker": {}}})


@pytest.mark.xgboost
def test_two_processes_learn_one_model_from_two_shards(scratch_host: Client) -> None:
    job = scratch_host.wait(scratch_host.submit(EXAMPLES / "job.toml").id, timeout=200)
    assert job.status == "succeeded", job.reason
    log = b"".join(chunk.data for chunk in scratch_host.logs(job.id)).decode()
    ends = re.findall(r"rank (\d) of 2: shard (\w+), loss (\S+), model (\w+)", log)
    ranks, shards, losses, models = zip(*ends, strict=True)
    assert ranks == ("0", "1")
    assert (len(set(shards)), len(set(models))) == (2, 1)
    # A shard shows only half of the curve, which would leave a loss above 0.1.
    assert max(map(float, losses)) < 1e-3


@pytest.mark.xgboost
def test_the_worker_that_raised_is_blamed(scratch_host: Client, tmp_path: Path) -> None:
    source = (EXAMPLES / "train.py").read_text()
    fault = "        assert rank == 0, 'a bad shard'\n        options ="
    (tmp_path / "train.py").write_text(source.replace("        options =", fault))
    (tmp_path / "job.toml").write_text((EXAMPLES / "job.toml").read_text())
    job = scratch_host.wait(scratch_host.submit(tmp_path / "job.toml").id, timeout=200)
    assert job.status == "failed"
    assert re.search(r"worker-1 .*AssertionError: a bad shard", job.reason), job.reason
