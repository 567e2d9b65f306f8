"""Three real nodes, which die, are cut off and come back."""

import re
import subprocess

import pytest

from chaos import Round
from nodes import NAMES, cut_off, killed
from scratch import ROOT, eventually

pytestmark = pytest.mark.nodes
LOST_AFTER = 'node_lost_timeout = "8s"\n'
WHOLE_NODE = {"resources": {"gpu": 8}}


def nodes_of(lab, job):
    return [replica.node for replica in lab.oarlock.client.status(job).replicas]


def on(node, **more):
    return {"kubernetes": {"node_selector": {"kubernetes.io/hostname": node}, **more}}


@pytest.mark.parametrize(("example", "world"), [("pytorch", 3), ("paddle", 2)])
def test_the_example_trains_across_nodes(oarlock, lab, example, world):
    patch = "[{ maxSkew = 1, topologyKey = 'kubernetes.io/hostname', "
    patch += "whenUnsatisfiable = 'DoNotSchedule', labelSelector.matchLabels.a = 'b' }]"
    lab.configure(f"pods.pod_patch.spec.topologySpreadConstraints = {patch}")
    file = ROOT / "examples" / example / "job.toml"
    log = oarlock("run", file, "--runtime", "prod", "-l", "a=b").stdout
    weights = re.findall(r"rank \d+ of \d+: final loss \S+, weights (\w+)", log)
    assert (len(weights), len(set(weights))) == (world, 1)
    assert len(set(nodes_of(lab, oarlock.client.list()[0].id))) == world


@pytest.mark.parametrize(("strategy", "used"), [("pack", 1), ("spread", 3)])
def test_pods_run_where_placement_chose(oarlock, lab, strategy, used):
    lab.grant("oarlock-nodes")
    options = {"placement": {"strategy": strategy}}
    job = lab.submit("sleep 600", 3, role={"resources": {"gpu": 2}}, options=options)
    assert oarlock.until(job, "running").gang_scheduler == "placement"
    assert len({pod["spec"]["nodeName"] for pod in lab.get("pods")}) == used


def test_a_gang_survives_a_nodes_death_on_the_spare(oarlock, lab):
    """One job waits in a collective, one crashes at once, and one is told to stop."""
    lab.grant("oarlock-nodes")
    lab.configure(LOST_AFTER)
    oarlock.write(
        "train.py",
        """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        print("sum", int(total))
        while os.environ["OARLOCK_ATTEMPT"] == "1":
            dist.barrier()
            time.sleep(0.2)
        """,
    )
    gang = lab.submit("python train.py", 2, role=WHOLE_NODE, framework="pytorch")
    eventually(lambda: oarlock.log(gang).count("sum 2") == 2, 200)
    victim = max(nodes_of(lab, gang))
    ask = """import os, socket, time
while os.environ["OARLOCK_ATTEMPT"] == "1":
    host, port = os.environ["OARLOCK_PEERS_FAR"].split(":")
    socket.create_connection((host, port), 8).close()
    print("asked"); time.sleep(0.2)"""
    near = {"command": ["python", "-c", ask], "options": on("lab")}
    far = {"command": "python -m http.server $OARLOCK_PORT", "ports": ["http"], "service": True}
    crashes = lab.submit("", roles={"near": near, "far": far | {"options": on(victim)}})
    stopped = lab.submit("echo up; sleep 600", options=on(victim, tolerations=[{}]))
    eventually(lambda: oarlock.log(crashes, replica="near-0") and oarlock.log(stopped), 120)
    with killed(victim):
        assert lab.says(gang, f"its node {victim} is silent; it counts as lost after 8s")
        assert oarlock.client.stop(stopped, force=True).status == "terminated"
        info = lab.wait(gang)
        assert (info.status, info.attempt, oarlock.log(gang).count("sum 2")) == ("succeeded", 2, 2)
        assert set(nodes_of(lab, gang)) == set(NAMES) - {victim}
        assert oarlock.log(gang, attempt=1).count("sum 2") == 2
        eventually(lambda: oarlock.client.status(crashes).attempt == 2)
        for job in (gang, crashes):
            reason = oarlock.client.attempts(job)[0].reason
            assert re.search(f"was lost with its node {victim}.*max_disruptions: 1 of", reason)
        assert any("near-0 exited" in event.message for event in oarlock.client.events(crashes))
    assert lab.wait(crashes).status == "succeeded"


def test_a_node_that_was_cut_off_comes_back_to_no_duplicate(oarlock, lab):
    """The job that waits longer than the cut lasts loses nothing."""
    volumes = [{"path": "/gate", "host_path": str(oarlock.folder)}]
    hold = "exec flock /gate/$OARLOCK_JOB_ID-$OARLOCK_ATTEMPT sh -c 'echo up; %s'"
    count = "until [ -e /gate/go ]; do echo $((n += 1)); sleep 0.2; done"
    patient = lab.submit(hold % count, options=on("lab2", volumes=volumes), stall_timeout="8s")
    eventually(lambda: oarlock.log(patient), 120)
    lab.configure(LOST_AFTER)
    prefer = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["lab2"]}]}
    terms = [{"weight": 100, "preference": prefer}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
    options = {"kubernetes": {"volumes": volumes, "pod_patch": {"spec": {"affinity": affinity}}}}
    job = lab.submit(hold % "sleep 600", options=options)
    eventually(lambda: oarlock.log(job), 120)

    def runs(attempt):
        lock = ["flock", "-n", oarlock.folder / f"{job}-{attempt}", "true"]
        return subprocess.run(lock).returncode == 1

    assert nodes_of(lab, job) == ["lab2"]
    with cut_off("lab2"):
        oarlock.until(job, "running", attempt=2, timeout=120)
        assert runs(1)
    eventually(lambda: not runs(1), 120)
    assert (runs(2), oarlock.client.status(job).attempt) == (True, 2)
    oarlock.write("go", "")
    assert (lab.wait(patient).status, oarlock.client.status(patient).attempt) == ("succeeded", 1)
    numbers = oarlock.log(patient).split()[1:]
    assert numbers == [str(n + 1) for n in range(len(numbers))]


def test_the_guarantees_hold_while_nodes_are_killed_too(oarlock, lab):
    chaos = Round(oarlock, seed=2, lab=lab, failing=NAMES[1:])
    assert chaos.run(kills=10) == []
    assert chaos.kills.keys() == {"command", "controller", "node"}
    attempts = [past for job in chaos.jobs for past in oarlock.client.attempts(job.id)]
    assert any("was lost with its node" in past.reason for past in attempts)
