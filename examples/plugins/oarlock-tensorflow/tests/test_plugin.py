import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from oarlock import Client, InputError
from oarlock.testing import JobConformance, Simulation

import oarlock_tensorflow

EXAMPLES = Path(__file__).parents[1] / "examples"
EVERY_ROLE = {"chief": 1, "worker": 2, "ps": 2, "evaluator": 1}
Simulate = Callable[..., Simulation]

# Each replica reports what TensorFlow makes of its TF_CONFIG. The chief ends the job, so it
# waits for the others' reports.
REPORT = """
import json, os, pathlib, time
import tensorflow as tf

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
cluster, role, index = resolver.cluster_spec(), resolver.task_type, resolver.task_id
if role != "evaluator":
    server = tf.distribute.Server(cluster, role, index, "grpc")
name = "{OARLOCK_ROLE}-{OARLOCK_INDEX}".format_map(os.environ)
address = "{OARLOCK_HOST}:{OARLOCK_PORT}".format_map(os.environ)
report = {"task": f"{role}-{index}", "cluster": cluster.as_dict(), "address": address}
pathlib.Path(name).write_text(json.dumps(report))
os.rename(name, f"{name}.json")
while role != "chief" or len(list(pathlib.Path().glob("*.json"))) < int(os.environ["REPORTS"]):
    time.sleep(0.1)
"""


def job_of(sizes: dict[str, int], command: str = "x") -> dict[str, Any]:
    roles = {role: {"command": command, "replicas": size} for role, size in sizes.items()}
    return {"framework": "tensorflow", "roles": roles}


class TestConformance(JobConformance):
    plugin = oarlock_tensorflow.TensorFlow


class TestConformanceWithEveryRole(TestConformance):
    @pytest.fixture
    def job_keys(self) -> dict[str, Any]:
        return job_of(EVERY_ROLE)


@pytest.mark.parametrize("sizes", [EVERY_ROLE, {"worker": 2}, {"chief": 1}], ids="+".join)
def test_tf_config(simulate: Simulate, sizes: dict[str, int]) -> None:
    sim = simulate()
    sim.client.submit(job_of(sizes))
    sim.settle()
    pods = [pod.spec for pod in sim.cluster.pods()]
    assert len(pods) == sum(sizes.values())
    cluster = {
        role: [f"{p.env['OARLOCK_HOST']}:{p.ports['grpc']}" for p in pods if p.role == role]
        for role in sizes.keys() - {"evaluator"}
    }
    for pod in pods:
        task = {"type": pod.role, "index": pod.index}
        expected = {"cluster": cluster, "task": task, "environment": "cloud"}
        assert json.loads(pod.env["TF_CONFIG"]) == expected


def test_only_parameter_servers_are_waited_for(simulate: Simulate) -> None:
    sim = simulate()
    sim.client.submit(job_of(EVERY_ROLE))
    sim.settle()
    waits = {p.spec.role: [end.replica for end in p.spec.wait_for] for p in sim.cluster.pods()}
    servers = ["ps-0", "ps-1"]
    assert waits == {"chief": servers, "worker": servers, "ps": [], "evaluator": []}


@pytest.mark.parametrize(
    ("sizes", "exits"),
    [
        (EVERY_ROLE, ["chief-0"]),
        (EVERY_ROLE, ["evaluator-0", "worker-0", "worker-1", "chief-0"]),
        ({"worker": 2, "ps": 1, "evaluator": 1}, ["worker-0", "worker-1"]),
    ],
)
def test_the_chief_or_else_the_last_worker_ends_the_job(
    simulate: Simulate, sizes: dict[str, int], exits: list[str]
) -> None:
    sim = simulate()
    job = sim.client.submit(job_of(sizes)).id
    sim.settle()
    for replica in exits:
        assert sim.client.status(job).status == "running"
        sim.cluster.exit(job, replica)
        sim.advance(1)
    assert (sim.client.status(job).status, sim.cluster.pods()) == ("succeeded", [])


@pytest.mark.parametrize("role", EVERY_ROLE)
def test_a_failure_in_any_role_fails_the_job(simulate: Simulate, role: str) -> None:
    sim = simulate()
    job = sim.client.submit(job_of(EVERY_ROLE)).id
    sim.settle()
    sim.cluster.exit(job, f"{role}-0", 3)
    sim.advance(1)
    assert sim.client.status(job).status == "failed"
    assert f"{role}-0 exited with code 3" in sim.client.status(job).reason


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"chief": 2}, "at most 1"),
        ({"worker": 1, "evaluator": 2}, "at most 1"),
        ({"ps": 1, "evaluator": 1}, "could never end"),
    ],
)
def test_an_impossible_cluster_is_refused(
    simulate: Simulate, sizes: dict[str, int], message: str
) -> None:
    with pytest.raises(InputError, match=message):
        simulate().client.submit(job_of(sizes))


@pytest.mark.tensorflow
def test_tensorflow_resolves_the_cluster(scratch_host: Client, tmp_path: Path) -> None:
    (tmp_path / "report.py").write_text(REPORT)
    env = {"REPORTS": sum(EVERY_ROLE.values()), "NO_GCE_CHECK": "true"}
    keys = job_of(EVERY_ROLE, "python report.py") | {"working_dir": str(tmp_path), "env": env}
    job = scratch_host.wait(scratch_host.submit(keys).id, timeout=200)
    assert job.status == "succeeded", job.reason
    reports = {r.name: json.loads((tmp_path / f"{r.name}.json").read_text()) for r in job.replicas}
    cluster = {
        role: [reports[f"{role}-{index}"]["address"] for index in range(EVERY_ROLE[role])]
        for role in ("chief", "worker", "ps")
    }
    assert len(reports) == 6
    for name, report in reports.items():
        assert (report["task"], report["cluster"]) == (name, cluster)


@pytest.mark.tensorflow
def test_the_example_trains_on_a_parameter_server(scratch_host: Client) -> None:
    job = scratch_host.wait(scratch_host.submit(EXAMPLES / "job.toml").id, timeout=200)
    assert job.status == "succeeded", job.reason
    log = b"".join(chunk.data for chunk in scratch_host.logs(job.id)).decode()
    [(loss, device)] = re.findall(r"final loss (\S+), weights on (\S+)", log)
    assert float(loss) < 1e-3
    assert device.startswith("/job:ps/")
