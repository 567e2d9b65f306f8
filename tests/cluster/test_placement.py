"""Gangs with nothing installed in the cluster, bound by the real kube-scheduler."""

import json
import os
import random
import signal

import pytest

from fleets import node, taint
from oarlock import OarlockError, Resources
from oarlock.testing import GangConformance
from oarlock_placement import PlacementGang
from scratch import alive, eventually

GATED = "until [ -e /gate/$OARLOCK_JOB_ID ]; do sleep 0.1; done"
FAKE = {"node_selector": {"made": "by-hand"}, "tolerations": [{"key": "fake"}]}


@pytest.fixture
def seeing(lab):
    lab.grant("oarlock-nodes")
    return lab


def add_node(lab, name, labels=None, taints=(), **amounts):
    labels = {"made": "by-hand", "kubernetes.io/hostname": name, **(labels or {})}
    manifest = node(name, labels=labels, taints=[taint("fake"), *taints], **amounts)
    keys = {key: manifest[key] for key in ("metadata", "spec", "status")}
    lab.create("Node", name, cluster_wide=True, **keys)


@pytest.fixture
def by_hand(seeing):
    """No kubelet confirms the end of a pod on such a node, so the test removes them."""
    yield seeing
    client = seeing.oarlock.client
    jobs = [client.stop(job.id, force=True, wait=False).id for job in client.list()]

    def ended():
        seeing.kubectl("delete", "pods", "--all", "--force", "--grace-period=0", "--wait=false")
        return all(client.status(job).status.final for job in jobs)

    eventually(ended)


def ready_nodes(lab, count):
    def untainted():
        nodes = lab.get("nodes", "-l", "made")
        return len(nodes) == count and "not-ready" not in json.dumps([n["spec"] for n in nodes])

    eventually(untainted)


def bound(lab, job, count):
    def nodes():
        pods = lab.get("pods", "-l", f"oarlock/job={job}")
        labels = ((pod["metadata"]["labels"], pod["spec"].get("nodeName")) for pod in pods)
        found = {(own["oarlock/role"], int(own["oarlock/index"])): at for own, at in labels if at}
        return len(found) == count and found

    return eventually(nodes)


def test_two_gangs_that_need_six_of_eight_gpus_take_turns(oarlock, seeing):
    options = {"kubernetes": {"volumes": [{"path": "/gate", "host_path": str(oarlock.folder)}]}}
    role = {"command": GATED, "replicas": 3, "resources": {"gpu": 2}}
    keys = {"runtime": "prod", "options": options, "roles": {"worker": role}}
    jobs = [job.id for job in oarlock.client.submit_all([keys] * 3)]
    pods = eventually(lambda: seeing.get("pods"))
    first = pods[0]["metadata"]["labels"]["oarlock/job"]
    second, third = (job for job in jobs if job != first)
    assert oarlock.until(first, "running").gang_scheduler == "placement"
    assert "placement: worker: capacity for 1 of 3" in seeing.says(second, "gpu 6, and 2 is free")
    assert oarlock.client.nodes("prod").idle.gpu == 2
    [forecast] = oarlock.client.forecast([keys])
    assert (forecast["fits"], forecast["roles"][0]["room"]) == (False, 1)

    controller = oarlock.controller()
    os.kill(controller, signal.SIGKILL)
    eventually(lambda: not alive(controller))
    assert oarlock.client.stop(third).status == "terminated"
    assert {pod["metadata"]["labels"]["oarlock/job"] for pod in seeing.get("pods")} == {first}

    for job in (first, second):
        oarlock.write(job, "")
    before, after = seeing.wait(first), seeing.wait(second)
    assert [(info.status, info.attempt) for info in (before, after)] == [("succeeded", 1)] * 2
    decisions = {entry["job"]: entry for entry in oarlock.json("history")}
    assert [decisions[job]["status"] for job in (first, second, third)] == [
        *("success", "success", "killed")
    ]
    assert decisions[second]["decided_at"] >= max(r.finished_at for r in before.replicas)


def test_kube_scheduler_binds_every_pod_where_the_engine_said(oarlock, by_hand):
    draw = random.Random(6)
    for number in range(20):
        labels = {"topology.kubernetes.io/zone": draw.choice("xyz"), "disk": draw.choice("ab")}
        taints = [taint("team", value="red")] * (number % 4 == 0)
        sizes = {"cpu": draw.choice([8, 16]), "gpu": draw.choice([0, 4, 8]), "pods": 6}
        add_node(by_hand, f"fake-{number}", labels, taints, **sizes)
    ready_nodes(by_hand, 20)
    wants = [
        ("exclusive", {}),
        ("pack", {"node_selector": {"disk": "a"}}),
        ("spread", {"tolerations": [{"key": "team", "value": "red"}]}),
        ("pack", {}),
    ]
    for strategy, own in wants:
        worker = {"command": "x", "replicas": 3, "resources": {"gpu": 1, "cpu": 3}}
        roles = {"worker": worker | {"options": {"kubernetes": own}}}
        roles["chief"] = {"command": "x", "resources": {"cpu": "2500m"}}
        options = {"kubernetes": FAKE, "placement": {"strategy": strategy}}
        keys = {"runtime": "prod", "roles": roles, "options": options}
        [forecast] = oarlock.client.forecast([keys])
        saved = json.loads(by_hand.kubectl("get", "nodes,pods", "-A", "-o", "json"))["items"]
        assert forecast["fits"], forecast["reasons"]
        assert oarlock.client.forecast([keys], listing=saved)[0]["roles"] == forecast["roles"]
        job = oarlock.client.submit(keys).id
        nodes = bound(by_hand, job, 4)
        [decision] = oarlock.client.history(job)
        assert nodes == {(p["role"], p["index"]): p["node"] for p in decision["placements"]}
        oarlock.client.close()  # so that the next forecast cannot be behind the listing
        assert decision["placements"] == forecast["placements"]


def test_a_gang_waits_for_a_node_and_is_withdrawn_if_it_is_not_bound(oarlock, by_hand):
    by_hand.configure('[options.placement]\nhold = "3s"')
    options = FAKE | {"pod_patch": {"spec": {"schedulingGates": [{"name": "never"}]}}}
    role = {"resources": {"gpu": 16}}
    job = by_hand.submit("x", role=role, options={"kubernetes": options})
    by_hand.says(job, 'wants gang_scheduler = "none"')
    assert by_hand.get("pods") == []
    for name in ("fake-a", "fake-b"):
        add_node(by_hand, name, gpu=16)
    eventually(lambda: Resources(gpu=16) in [n.pending for n in oarlock.client.nodes("prod").nodes])

    def placed():
        found = [entry for entry in reversed(oarlock.client.history()) if entry["nodes"]]
        return len(found) > 1 and found

    first, second, *_ = eventually(placed)
    assert (first["status"], first["nodes"] != second["nodes"]) == ("failed", True)
    assert "withdrawn, because worker-0 did not start in time" in first["reason"]
    assert "queued" in [e.type for e in oarlock.client.events(job) if "withdrawn" in e.message]
    assert oarlock.client.status(job).restarts == 0


def test_rules_about_other_pods_are_left_to_kube_scheduler(by_hand):
    for name in ("fake-a", "fake-b"):
        add_node(by_hand, name)
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    options = FAKE | {"pod_patch": {"spec": {"affinity": apart}}}
    job = by_hand.submit("x", 2, options={"kubernetes": options})
    assert sorted(bound(by_hand, job, 2).values()) == ["fake-a", "fake-b"]


def test_pods_are_judged_as_admission_will_leave_them(oarlock, by_hand):
    for name in ("fake-a", "fake-b"):
        add_node(by_hand, name, cpu=4)
    ready_nodes(by_hand, 2)
    scheduling = {"nodeSelector": FAKE["node_selector"]}
    scheduling["tolerations"] = [{"key": "fake", "operator": "Exists"}]
    keys = {"handler": "x", "scheduling": scheduling, "overhead": {"podFixed": {"cpu": "1"}}}
    by_hand.create("RuntimeClass", "fake", "node.k8s.io/v1", cluster_wide=True, **keys)
    limits = [{"type": "Container", "defaultRequest": {"cpu": "2"}}]
    by_hand.create("LimitRange", "defaults", spec={"limits": limits})
    options = {"kubernetes": {"pod_patch": {"spec": {"runtimeClassName": "fake"}}}}
    roles = {"worker": {"command": "x", "replicas": 2}}
    keys = {"runtime": "prod", "roles": roles, "options": options}
    [forecast] = oarlock.client.forecast([keys])
    assert [placed["node"] for placed in forecast["placements"]] == ["fake-a", "fake-b"]
    job = oarlock.client.submit(keys).id
    assert sorted(bound(by_hand, job, 2).values()) == ["fake-a", "fake-b"]
    assert oarlock.client.status(job).attempt == 1


def test_a_waiting_gang_follows_the_configuration_and_its_priority(oarlock, by_hand):
    add_node(by_hand, "fake-a", gpu=16)
    ready_nodes(by_hand, 1)
    role = {"resources": {"gpu": 16}}
    first = by_hand.submit("x", role=role)
    by_hand.says(first, "untolerated taint")
    by_hand.configure('pods.tolerations = [{ key = "fake" }]')
    old, urgent = (by_hand.submit("x", role=role) for _ in range(2))
    assert bound(by_hand, first, 1)
    for job in (old, urgent):
        by_hand.says(job, "needs gpu 16")
    oarlock.client.update(urgent, priority=5)
    eventually(lambda: oarlock.client.history(urgent)[0]["priority"] == 5)
    add_node(by_hand, "fake-b", gpu=16)
    assert bound(by_hand, urgent, 1)
    with pytest.raises(OarlockError, match="only while a job waits"):
        oarlock.client.update(old, queue="default")


def test_a_gang_that_the_quota_refuses_reserves_nothing(oarlock, by_hand):
    add_node(by_hand, "fake-a", gpu=16)
    ready_nodes(by_hand, 1)
    by_hand.quota_of_pods("few", 2, used=1)
    options = {"kubernetes": FAKE}
    refused = by_hand.submit("x", 2, {"resources": {"gpu": 8}}, options=options)
    assert "quota is full" in by_hand.says(refused, "waiting for the pods of a refused gang")
    whole = by_hand.submit("x", role={"resources": {"gpu": 16}}, options=options)

    def placed():  # with no kubelet, a pod that was taken back never goes by itself
        selector = f"oarlock/job={refused}"
        by_hand.kubectl("delete", "pods", "-l", selector, "--force", "--grace-period=0")
        return by_hand.get("pods", "-l", f"oarlock/job={whole}")

    eventually(placed)


def test_without_sight_of_the_cluster_it_is_passed_over_or_refused(oarlock, lab):
    submitted = oarlock("submit", "--runtime", "prod", "--no-snapshot", "--", "true")
    assert "not using the gang scheduler placement" in submitted.stderr
    assert "may not list nodes or list pods" in submitted.stderr
    info = lab.wait(submitted.stdout.strip())
    assert (info.status, info.gang_scheduler) == ("succeeded", "none")
    lab.configure('gang_scheduler = "placement"')
    assert "oarlock-nodes" in oarlock("submit", "--runtime", "prod", "--", "true", status=2).stderr


class TestConformance(GangConformance):
    plugin = PlacementGang

    @pytest.fixture
    def connect(self, seeing, context):
        return seeing.connector(context)
