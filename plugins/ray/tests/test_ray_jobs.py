"""Job files, verdicts and missing installations. Nothing here starts Ray."""

import json
import subprocess
import sys

import pytest

from oarlock import InputError
from old_python import python36

pytest_plugins = ["oarlock.testing"]
HEAD = {"command": "python train.py"}


def start(sim, roles, **keys):
    job = sim.client.submit({"framework": "ray", "roles": roles, **keys}).id
    sim.settle()
    return job, {pod.spec.name: pod.spec for pod in sim.cluster.pods(job)}


def settings(pod):
    return json.loads(pod.files["settings.json"])


def test_the_command_runs_once_and_decides(simulate):
    sim = simulate()
    job, pods = start(sim, {"worker": {"command": [".venv/bin/python", "a b.py"], "replicas": 3}})
    assert [pod.command[2:] for pod in pods.values()] == [(".venv/bin/python", "a b.py"), (), ()]
    assert {pod.command[0] for pod in pods.values()} == {".venv/bin/python"}
    assert ["head" in settings(pod)["params"] for pod in pods.values()] == [True, False, False]
    assert len({(pod.env["RAY_ADDRESS"], pod.env["RAY_AUTH_TOKEN"]) for pod in pods.values()}) == 1
    sim.cluster.exit(job, "worker-0", 0)
    sim.settle()
    assert sim.client.status(job).status == "succeeded"


def test_a_lost_node_is_blamed_and_not_the_command_that_missed_it(simulate):
    sim = simulate()
    job, _ = start(sim, {"head": HEAD, "worker": {}})
    missed = "Traceback (most recent call last):\n  x\nray.exceptions.ActorDiedError: it died\n"
    for replica, text in [("head-0", missed), ("worker-0", "oarlock: ray: its raylet has died\n")]:
        sim.cluster.print(job, replica, text)
        sim.cluster.exit(job, replica, 1)
        sim.settle()
        sim.advance(1)
    assert sim.client.status(job).reason == "worker-0 exited with code 1: its raylet has died"


def test_start_params_are_read_as_kuberay_reads_them(oarlock, simulate):
    params = {"--num_cpus": 0, "no-monitor": "true", "no-redirect-output": False, "port": 6379}
    params |= {"include-dashboard": False, "resources": "'{\"a\": 1}'", "labels": "a=b c"}
    options = {"ray": {"start_params": params}}
    roles = {
        "head": {**HEAD, "resources": {"cpu": 1}, "options": options},
        "w": {"options": options},
    }
    _, pods = start(simulate(), roles, env={"RAY_USAGE_STATS_ENABLED": 0})
    head, worker = (settings(pods[name])["params"] for name in ("head-0", "w-0"))
    wanted = {"num-cpus": "0", "no-monitor": None, "resources": '{"a": 1}', "labels": "a=b c"}
    assert wanted.items() <= worker.items()
    assert (wanted | {"include-dashboard": "false"}).items() <= head.items()
    assert head["port"] == str(pods["head-0"].ports["gcs"])
    assert not {"port", "include-dashboard", "no-redirect-output"} & worker.keys()
    file = oarlock.write("job.json", json.dumps({"framework": "ray", "roles": roles}))
    warnings = oarlock("validate", file).stderr
    assert "roles.head.options.ray.start_params.port: is ignored" in warnings
    assert "roles.w.options.ray.start_params.include-dashboard: is ignored" in warnings


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"roles": {"head": {}, "worker": HEAD}}, "roles.head.command: is required"),
        ({"roles": {"worker": {}}}, "roles.worker.command: is required"),
        ({"roles": {"worker": HEAD, "head": HEAD}}, "roles.worker.command: a Ray job runs one"),
        ({"roles": {"head": {**HEAD, "replicas": 2}}}, "has one head"),
        ({"roles": {"head": {**HEAD, "service": True}}}, "it is no service"),
        ({"roles": {"head": {**HEAD, "processes": 2}}}, "resources.cpu instead"),
        ({"preload": "torch"}, "preload: Ray starts its own"),
        ({"env": {"RAY_AUTH_MODE": "disabled"}}, "env.RAY_AUTH_MODE: is set for each replica"),
        ({"env": {"RAY_USAGE_STATS_ENABLED": 1}}, "env.RAY_USAGE_STATS_ENABLED: is set"),
        ({"options": {"ray": {"runtime_env": {"image_uri": "x"}}}}, "set the job's image"),
        ({"options": {"ray": {"runtime_env": "pip: []"}}}, "options.ray.runtime_env: expected"),
        ({"options": {"ray": {"runtime_env": {"env_vars": [1]}}}}, "runtime_env.env_vars"),
        (
            {"roles": {"head": {**HEAD, "options": {"ray": {"start_params": {"a b": 1}}}}}},
            "is not a flag of `ray start`",
        ),
        (
            {
                "roles": {"head": {"command": ".venv/bin/python a.py"}},
                "options": {"ray": {"runtime_env": {"working_dir": "app"}}},
            },
            "give that Python's full path",
        ),
    ],
)
def test_a_wrong_job_is_refused(simulate, keys, words):
    with pytest.raises(InputError) as refusal:
        simulate().client.submit({"framework": "ray", "roles": {"head": HEAD}, **keys})
    assert words in str(refusal.value)


def test_a_missing_or_old_ray_is_named(oarlock):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    roles = {"worker": {"command": 'bare/bin/python -c \'open("ran", "w")\'', "replicas": 2}}
    assert "Ray is not installed for " in failure(oarlock, roles)
    oarlock.write("old/ray/__init__.py", "__version__ = '2.46.0'")
    reason = failure(oarlock, roles, env={"PYTHONPATH": str(oarlock.folder / "old")})
    assert "Ray 2.46.0 has no token authentication" in reason
    assert not (oarlock.folder / "ran").exists()


@pytest.mark.old_python
def test_an_old_python_gets_as_far_as_saying_what_it_lacks(oarlock):
    roles = {"head": {"command": [python36(), "train.py"]}}
    assert "Ray is not installed for " in failure(oarlock, roles)
    oarlock.write("old/ray/__init__.py", "__version__ = '2.4.0'")
    assert "use Ray 2.52" in failure(
        oarlock, roles, env={"PYTHONPATH": str(oarlock.folder / "old")}
    )


def failure(oarlock, roles, **keys):
    job = oarlock.client.submit({"framework": "ray", "roles": roles, **keys}).id
    info = oarlock.client.wait(job, 120)
    assert info.status == "failed"
    return info.reason
