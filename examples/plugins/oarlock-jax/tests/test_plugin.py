import re
from collections.abc import Callable
from pathlib import Path

import pytest
from oarlock import Client
from oarlock.testing import JobConformance, Simulation

import oarlock_jax

EXAMPLES = Path(__file__).parents[1] / "examples"


class TestConformance(JobConformance):
    plugin = oarlock_jax.Jax


def test_the_whole_plugin_is_at_most_25_lines() -> None:
    sources = Path(oarlock_jax.__file__).parent.rglob("*.py")
    assert 0 < sum(len(source.read_text().splitlines()) for source in sources) <= 25


def test_worker_0_coordinates(simulate: Callable[..., Simulation]) -> None:
    sim = simulate()
    sim.client.submit({"framework": "jax", "roles": {"worker": {"command": "x", "replicas": 3}}})
    sim.settle()
    envs = [pod.spec.env for pod in sim.cluster.pods()]
    first = f"{envs[0]['OARLOCK_HOST']}:{envs[0]['OARLOCK_PORT_COORDINATOR']}"
    assert [
        (env["JAX_COORDINATOR_ADDRESS"], env["JAX_NUM_PROCESSES"], env["JAX_PROCESS_ID"])
        for env in envs
    ] == [(first, "3", "0"), (first, "3", "1"), (first, "3", "2")]


@pytest.mark.jax
def test_two_processes_learn_one_model_from_two_shards(scratch_host: Client) -> None:
    job = scratch_host.wait(scratch_host.submit(EXAMPLES / "job.toml").id, timeout=200)
    assert job.status == "succeeded", job.reason
    log = b"".join(chunk.data for chunk in scratch_host.logs(job.id)).decode()
    ends = re.findall(r"rank (\d) of 2: shard (\w+), loss (\S+), model (\w+)", log)
    ranks, shards, losses, models = zip(*ends, strict=True)
    assert ranks == ("0", "1")
    assert (len(set(shards)), len(set(models))) == (2, 1)
    # A shard shows only half of the features, which would leave a loss above 1.
    assert max(map(float, losses)) < 1e-4
