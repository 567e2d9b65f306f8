"""Against Volcano's own CRDs, and its own scheduler where one is named."""

import json

import pytest
import yaml

from lab import installed_crds, kubectl
from oarlock.testing import GangConformance, QueueConformance
from oarlock_volcano_gang import VolcanoGang, VolcanoQueue
from scratch import ROOT, eventually
from volcano import running_scheduler, start_extender

VOLCANO = 'gang_scheduler = "volcano"\n'


@pytest.fixture(scope="module")
def crds():
    with installed_crds("volcano-"):
        yield


@pytest.fixture
def volcano(crds, lab):
    lab.kubectl("apply", "-f", ROOT / "plugins/volcano_gang/rbac.yaml")
    lab.grant("oarlock-volcano")
    lab.configure(VOLCANO)
    return lab


def set_status(lab, kind, name, status, *flags):
    lab.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps({"status": status}), *flags)


def test_the_group_is_exact_follows_the_job_and_explains_it(oarlock, volcano):
    lab = volcano
    lab.create("PriorityClass", lab.namespace, "scheduling.k8s.io/v1", value=5, cluster_wide=True)
    lab.configure(
        f'{VOLCANO}priority_classes = {{ {lab.namespace} = 0 }}\n[queues.Team_A]\nruntime = "prod"'
    )
    roles = {
        "master": {"command": "x", "resources": {"cpu": "250m"}},
        "worker": {
            "command": "x",
            "replicas": 3,
            "max_replicas": 4,
            "resources": {"cpu": "500m", "gpu": 1},
        },
    }
    keys = {"roles": roles, "queue": "Team_A", "runtime": "prod"}
    preview = json.dumps(
        {"kind": "List", "apiVersion": "v1", "items": oarlock.client.dry_run(keys)}
    )
    assert "podgroup" in lab.kubectl("apply", "--dry-run=server", "-f", "-", input=preview)
    job = oarlock.client.submit(keys).id
    pods = eventually(lambda: len(found := lab.get("pods")) == 4 and found)
    [group] = lab.get("podgroups")
    assert lab.get("queue", group["spec"].pop("queue"))["metadata"]["name"].startswith("team-a-")
    assert group["spec"] == {
        "minMember": 4,
        "minTaskMember": {"master": 1, "worker": 3},
        "minResources": {"cpu": "1750m", "nvidia.com/gpu": "3"},
        "priorityClassName": lab.namespace,
    }
    for pod in pods:
        assert pod["spec"]["schedulerName"] == "volcano"
        assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == job
        assert [o["kind"] for o in pod["metadata"]["ownerReferences"]] == ["ConfigMap", "PodGroup"]
    why = {
        "type": "Unschedulable",
        "status": "True",
        "reason": "NotEnoughResources",
        "message": "3/4",
    }
    set_status(lab, "podgroup", job, {"phase": "Inqueue", "conditions": [why]})
    lab.says(job, "Volcano: NotEnoughResources: 3/4")
    assert "gang scheduler: volcano" in oarlock("status", job).stdout

    oarlock("scale", job, 4)
    eventually(lambda: [group["spec"]["minMember"] for group in lab.get("podgroups")] == [5])
    oarlock("suspend", job)
    assert lab.get("podgroups") == []


def test_a_job_whose_group_is_deleted_gets_a_new_one(oarlock, volcano):
    job = volcano.submit("x")
    volcano.says(job, "has not seen the gang")
    volcano.kubectl("delete", "podgroup", job)
    assert oarlock.until(job, "pending", attempt=2).restarts == 0
    eventually(lambda: volcano.get("podgroups"))


def test_a_preempted_jobs_group_is_deleted(oarlock, volcano):
    oarlock("queue", "create", "tight", "--runtime", "prod", "--max", "gpu=1", "--preemption")
    for priority in (0, 1):
        job = volcano.submit("x", role={"resources": {"gpu": 1}}, queue="tight", priority=priority)
        eventually(lambda j=job: [g["metadata"]["name"] for g in volcano.get("podgroups")] == [j])


def test_queues_are_mirrored_closed_by_command_and_read_back(oarlock, volcano):
    lab, status = volcano, "--subresource=status"
    oarlock(
        "queue", "create", "mine", "--runtime", "prod", "--max", "gpu=4,cpu=8", "--min", "gpu=2"
    )
    oarlock("queue", "update", "mine", "--max", "cpu=", "--weight", 3)
    expected = {
        "capability": {"nvidia.com/gpu": "4"},
        "deserved": {"nvidia.com/gpu": "2"},
        "weight": 3,
    }
    assert expected.items() <= lab.get("queue", "mine")["spec"].items()

    def commands():
        return [(c["action"], c["target"]["name"]) for c in lab.get("commands")]

    oarlock("queue", "close", "mine")
    assert commands() == [("CloseQueue", "mine")]
    set_status(lab, "queue", "mine", {"state": "Closed"}, status)
    oarlock("queue", "open", "mine")
    assert commands() == [("OpenQueue", "mine")]
    job = lab.submit("x", queue="mine")
    lab.says(job, "queue mine is unavailable: volcano reports it closed")
    set_status(lab, "queue", "mine", {"state": "Open"}, status)
    oarlock.until(job, "pending")

    oarlock("queue", "close", "mine")
    assert ("CloseQueue", "mine") not in commands(), "it has a job to drain"
    oarlock("stop", job)
    eventually(lambda: commands() == [("CloseQueue", "mine")])
    oarlock("queue", "delete", "mine")
    assert (commands(), "mine" in kubectl("get", "queues")) == ([], False)


def test_a_queue_that_exists_is_never_altered_or_deleted(oarlock, volcano):
    api = "scheduling.volcano.sh/v1beta1"
    volcano.create("Queue", "theirs", api, spec={"weight": 7}, cluster_wide=True)
    before = volcano.get("queue", "theirs")
    oarlock("queue", "create", "theirs", "--runtime", "prod", "--max", "gpu=1")
    for verb in ("close", "open", "delete"):
        oarlock("queue", verb, "theirs")
    assert (volcano.get("queue", "theirs"), volcano.get("commands")) == (before, [])


def test_installed_settings_are_amended_and_checked_for_the_capacity_plugin(oarlock, volcano):
    lab, name = volcano, "volcano-scheduler-configmap"

    def install(plugin):
        settings = {"actions": "allocate, reclaim", "tiers": [{"plugins": [{"name": plugin}]}]}
        kubectl("-n", "kube-public", "delete", "configmap", name, "--ignore-not-found")
        data = f"--from-literal=volcano-scheduler.conf={json.dumps(settings)}"
        kubectl("-n", "kube-public", "create", "configmap", name, data)

    def verdict():
        [check] = [c for c in oarlock.client.doctor() if c.name.endswith("capacity plugin")]
        return check.ok, check.detail

    assert "no ConfigMap volcano-system/" in verdict()[1]
    assert "settings cannot be read" in oarlock("extender", "config").stderr
    lab.configure(f'{VOLCANO}[options.volcano]\nconfig_map = "kube-public/{name}"')
    install("proportion")
    amended = yaml.safe_load(oarlock("extender", "config").stdout)
    assert amended["actions"] == "allocate, reclaim"
    assert [each["name"] for each in amended["tiers"][0]["plugins"]] == ["proportion", "extender"]
    assert verdict()[0]
    oarlock("queue", "create", "lent", "--runtime", "prod", "--min", "gpu=2")
    assert "capacity plugin, which is off, so Volcano ignores that of lent" in verdict()[1]
    assert not verdict()[0]
    install("capacity")
    assert verdict() == (True, "is on")
    oarlock("queue", "delete", "lent")
    kubectl("-n", "kube-public", "delete", "configmap", name)


@pytest.fixture
def vc_scheduler(volcano):
    plugins = [{"name": name} for name in ("priority", "gang", "predicates", "proportion")]
    settings = {"actions": "enqueue, allocate, backfill", "tiers": [{"plugins": plugins}]}
    with running_scheduler(volcano, json.dumps(settings)):
        yield


def test_two_gangs_that_each_need_six_of_eight_gpus_never_interleave(
    oarlock, volcano, vc_scheduler
):
    lab, gate = volcano, {"path": "/gate", "host_path": str(oarlock.folder)}
    command = "until [ -e /gate/$OARLOCK_JOB_ID ]; do sleep 0.1; done"
    keys = {"options": {"kubernetes": {"volumes": [gate]}}, "snapshot": False}
    jobs = {lab.submit(command, 3, {"resources": {"gpu": 2}}, **keys) for _ in range(2)}
    order = []

    def running():
        live = [p for p in lab.get("pods") if p["status"]["phase"] not in ("Succeeded", "Failed")]
        bound = [p["metadata"]["labels"]["oarlock/job"] for p in live if p["spec"].get("nodeName")]
        # While the first gang's pods end one by one, the second may take their place, but whole.
        assert len({job for job in bound if job not in order}) <= 1, bound
        return [job for job in jobs - set(order) if oarlock.client.status(job).status == "running"]

    for _ in range(2):
        [job] = eventually(running, 120)
        for waiting in jobs - {job, *order}:
            lab.says(waiting, "NotEnoughResources")
            assert not any(
                p["spec"].get("nodeName") for p in lab.get("pods", "-l", f"oarlock/job={waiting}")
            )
        order.append(job)
        oarlock.write(job, "")
    assert [(lab.wait(job).status, lab.wait(job).attempt) for job in order] == [
        ("succeeded", 1)
    ] * 2
    assert lab.get("podgroups") == []


def test_a_cap_inside_volcano_counts_jobs_by_their_real_user(oarlock, volcano):
    lab = volcano
    lab.configure(f"{VOLCANO}[policies.gpu-cap]\nmax = 1\noverrides = {{ other = 8 }}")
    url, server = start_extender(oarlock)
    settings = oarlock("extender", "config", "--url", url).stdout
    lab.configure(VOLCANO)  # or Oarlock's own admission would stop the job first
    claim = {"oarlock/user": "other"}
    patch = {"kubernetes": {"pod_patch": {"metadata": {"annotations": claim}}}}
    keys = {"labels": claim, "annotations": claim, "options": patch}
    with running_scheduler(lab, settings):
        job = lab.submit("x", 2, {"resources": {"gpu": 1}}, **keys)
        user = oarlock.client.status(job).user
        [group] = eventually(lambda: lab.get("podgroups"))
        assert group["metadata"]["annotations"] == {"oarlock/user": user}
        assert f"user {user} may have only 1" in server.stderr.readline()
        lab.says(job, "has not admitted the gang")


class TestGangs(GangConformance):
    plugin = VolcanoGang

    @pytest.fixture
    def connect(self, volcano, context):
        return volcano.connector(context)


class TestQueues(QueueConformance):
    plugin = VolcanoQueue

    @pytest.fixture
    def connect(self, volcano, context):
        self.lab = volcano
        return volcano.connector(context)

    def settle(self, queue):
        """As Volcano's controller does with a Command."""
        for command in self.lab.get("commands"):
            state = {"OpenQueue": "Open", "CloseQueue": "Closed"}[command["action"]]
            set_status(
                self.lab,
                "queue",
                command["target"]["name"],
                {"state": state},
                "--subresource=status",
            )
            self.lab.kubectl("delete", "command", command["metadata"]["name"])
