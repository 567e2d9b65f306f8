"""Real Ray on the local runtime."""

import ipaddress
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ray_jobs import DESCRIBE, NO_DASHBOARD, facts, require_private_network
from scratch import eventually

pytestmark = [
    pytest.mark.ray,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:the job asks for no GPU"),
]
PATIENCE = 400
SLEEP = "tell()\nimport time\ntime.sleep(900)\n"


@pytest.fixture(autouse=True)
def private(oarlock):
    """Also fails the test if its jobs leave files behind."""
    require_private_network()
    oarlock.configure("[runtimes.local]\ntype = 'local'\ncapacity = { cpu = 16, gpu = 3 }")
    before = {*Path("/dev/shm").glob("plasma*"), *Path("/tmp").glob("ray*")}
    yield
    assert {*Path("/dev/shm").glob("plasma*"), *Path("/tmp").glob("ray*")} <= before


def submit(oarlock, script, roles, **keys):
    name = f"script{len(oarlock.client.list())}.py"
    oarlock.write(name, DESCRIBE + script)
    first = next(iter(roles))
    roles[first] = {"command": f"python {name}", "options": NO_DASHBOARD, **roles[first]}
    return oarlock.client.submit({"framework": "ray", "roles": roles, **keys}).id


def told(oarlock, job):
    def found():
        info = oarlock.client.status(job)
        said = facts(oarlock.log(job))
        assert said or not info.status.final, f"{info.reason}\n{oarlock.log(job)}"
        return said

    return eventually(found, PATIENCE)


def processes(oarlock, job):
    """Ray's workers overwrite their environment, so they are found by their parents."""
    found = set()
    for process in oarlock.processes():
        try:
            if process.environ().get("OARLOCK_JOB_ID") == job:
                found |= {process, *process.children(recursive=True)}
        except psutil.Error:
            continue
    return found


def program(oarlock, job, name, replica):
    [found] = [
        process
        for process in processes(oarlock, job)
        if process.is_running()
        and process.name() == name
        and "{OARLOCK_ROLE}-{OARLOCK_INDEX}".format(**process.environ()) == replica
    ]
    return found


def ends_cleanly(oarlock, job, said, running):
    info = oarlock.client.wait(job, PATIENCE)
    folders = {Path(*Path(node["RayletSocketName"]).parts[:3]) for node in said["nodes"].values()}
    assert len(folders) == len(said["nodes"])
    eventually(lambda: not any(map(Path.exists, folders)) and not psutil.wait_procs(running, 0)[1])
    return info


def test_two_private_clusters_share_a_machine(oarlock, monkeypatch, tmp_path):
    long = tmp_path / ("long" * 30)
    long.mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    oarlock.write("app/helper.py", "WORD = 'shipped'")
    script = f"""
import helper, time
def look():
    import helper
    names = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SEED", "RAY_USAGE_STATS_ENABLED"
    return [helper.WORD, *map(os.environ.get, names)]
tell(task=on("big-0", look, num_gpus=2), seed=os.environ["SEED"], here=os.listdir("."),
     dashboard=context.dashboard_url)
while not os.path.exists({str(tmp_path / "go")!r}):
    time.sleep(0.05)
"""
    oarlock.write("app/main.py", DESCRIBE + script)
    head = {"command": "python main.py", "resources": {"cpu": "500m", "gpu": 1, "memory": "1Gi"}}
    big = {"resources": {"cpu": 2, "gpu": 2, "memory": "2Gi"}}
    big["options"] = {"ray": {"start_params": {"resources": r'"{\"disk\": 3}"'}}}
    options = {"ray": {"runtime_env": {"working_dir": "app", "env_vars": {"SEED": 7}}}}
    keys = {"framework": "ray", "roles": {"head": head, "big": big}, "options": options}
    first = oarlock.client.submit(keys).id
    save = """
import signal, sys, time
def save(*_):
    print("saved", on("worker-1", lambda: os.environ["OARLOCK_INDEX"]))
    sys.exit()
signal.signal(signal.SIGTERM, save)
"""
    second = submit(oarlock, save + SLEEP, {"worker": {"replicas": 2}}, grace_period=900)
    one, two = told(oarlock, first), told(oarlock, second)

    def amounts(said, *names):
        nodes = said["nodes"].items()
        return {key: [node["Resources"].get(name, 0) for name in names] for key, node in nodes}

    assert amounts(one, "CPU", "GPU", "memory", "object_store_memory", "disk") == {
        "head-0": [1, 1, 1 << 30, int(0.3 * (1 << 30)), 0],
        "big-0": [2, 2, 2 << 30, int(0.3 * (2 << 30)), 3],
    }
    half = max(1, min(len(os.sched_getaffinity(0)), os.cpu_count() // 2))
    assert amounts(two, "CPU", "GPU") == {"worker-0": [half, 0], "worker-1": [half, 0]}
    assert one["task"] in (["shipped", gpus, "1", "7", "0"] for gpus in ("1,2", "2,1"))
    assert (one["seed"], {"helper.py", "main.py"} <= {*one["here"]}) == ("7", True)

    # The namespace is this test's alone.
    listening = [s.laddr for s in psutil.net_connections("tcp") if s.status == psutil.CONN_LISTEN]
    addresses = {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip, _ in listening}
    assert len(listening) > 12
    assert int(one["dashboard"].rpartition(":")[2]) in {port for _, port in listening}
    assert all(address.is_loopback for address in addresses), listening

    running = {job: processes(oarlock, job) for job in (first, second)}
    env = {
        job: program(oarlock, job, "raylet", head).environ()
        for job, head in [(first, "head-0"), (second, "worker-0")]
    }

    def health(token):
        keys = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        keys["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        command = [sys.executable, "-m", "ray.scripts.scripts", "health-check"]
        command += ["--address", env[first]["RAY_ADDRESS"]]
        return subprocess.run(command, env=os.environ | keys, capture_output=True, text=True)

    assert health(env[first]["RAY_AUTH_TOKEN"]).returncode == 0
    refused = health(env[second]["RAY_AUTH_TOKEN"])
    assert refused.returncode
    assert "token" in refused.stderr.lower()

    (tmp_path / "go").touch()
    assert ends_cleanly(oarlock, first, one, running[first]).status == "succeeded"
    oarlock.client.stop(second, wait=False)
    assert ends_cleanly(oarlock, second, two, running[second]).status == "terminated"
    assert "saved 1" in oarlock.log(second)


@pytest.mark.parametrize(
    ("size", "name", "replica"), [(2, "raylet", "worker-1"), (1, "gcs_server", "worker-0")]
)
def test_a_node_that_dies_is_named(oarlock, size, name, replica):
    job = submit(oarlock, SLEEP, {"worker": {"replicas": size}})
    said, running = told(oarlock, job), processes(oarlock, job)
    program(oarlock, job, name, replica).kill()
    info = ends_cleanly(oarlock, job, said, running)
    assert info.status == "failed"
    assert f"Ray failed on {replica}: its {name} has died" in info.reason


def test_kill_leaves_nothing(oarlock):
    job = submit(oarlock, SLEEP, {"head": {}})
    said, running = told(oarlock, job), processes(oarlock, job)
    oarlock.client.stop(job, force=True)
    assert ends_cleanly(oarlock, job, said, running).status == "terminated"


def test_a_tasks_error_is_the_verdict(oarlock):
    job = submit(oarlock, "def step():\n    {}['loss']\non('head-0', step)", {"head": {}})
    info = oarlock.client.wait(job, PATIENCE)
    assert info.reason == "head-0 exited with code 1: KeyError: 'loss' (in ray::step())"


def test_a_wrong_flag_is_named(oarlock):
    options = {"ray": {"start_params": {"num-cpu": 1}}}
    info = oarlock.client.wait(submit(oarlock, "", {"head": {"options": options}}), PATIENCE)
    assert info.status == "failed"
    assert "No such option" in info.reason
    assert "--num-cpu" in info.reason
