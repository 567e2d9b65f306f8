"""Against Kueue's own manager, where OARLOCK_TEST_KUEUE names one."""

import json

import pytest

from kueue import API, GROUP, KUEUE, kueue_crds, running_manager
from lab import kubectl
from nodes import killed
from oarlock.testing import GangConformance
from oarlock_kueue import KueueGang
from scratch import eventually

TWO_GPUS = {"resources": {"gpu": 2}}


@pytest.fixture(scope="module")
def crds():
    with kueue_crds():
        yield


@pytest.fixture
def kueue(crds, lab):
    """The LocalQueue `default` has 8 GPUs. The test fails if a pod or any quota is left."""
    name = lab.namespace
    quota = {"cpu": "100", "memory": "100Gi", "nvidia.com/gpu": "8"}
    flavor = {"name": name, "resources": [{"name": k, "nominalQuota": n} for k, n in quota.items()]}
    spec = {
        "namespaceSelector": {},
        "resourceGroups": [{"coveredResources": [*quota], "flavors": [flavor]}],
        "preemption": {"withinClusterQueue": "LowerPriority"},
    }
    with running_manager(lab):
        lab.create("ResourceFlavor", name, API)
        lab.create("ClusterQueue", name, API, spec=spec)
        lab.create("LocalQueue", "default", API, spec={"clusterQueue": name})
        lab.configure(KUEUE)
        try:
            yield lab
            lab.oarlock.close()
            check_nothing_is_held(lab)
        finally:  # while the manager can still take its finalizers off
            lab.oarlock.close()
            lab.kubectl("delete", "workloads,localqueues", "--all", "--timeout=60s")
            kubectl("delete", "clusterqueue,resourceflavor", name, "--timeout=60s")


def check_nothing_is_held(lab):
    def held():
        status = lab.get("clusterqueue", lab.namespace).get("status", {})
        return status.get("reservingWorkloads") or status.get("pendingWorkloads")

    eventually(lambda: not lab.get("pods") and not held())


def submit_gated(lab, replicas=3, role=None, **keys):
    """A job of 2 GPUs a replica, which succeeds once there is a file with its id."""
    command = (
        "trap 'exit 0' TERM; until [ -e /gate/$OARLOCK_JOB_ID ]; do "
        "rm /gate/crash-$OARLOCK_ATTEMPT 2>/dev/null && exit 1; sleep 0.1; done"
    )
    options = {"kubernetes": {"volumes": [{"path": "/gate", "host_path": str(lab.oarlock.folder)}]}}
    role = TWO_GPUS | (role or {})
    return lab.submit(command, replicas, role, options=options, snapshot=False, **keys)


def test_two_gangs_that_each_need_six_of_eight_gpus_run_one_after_the_other(oarlock, kueue):
    lab = kueue
    assert "gang scheduler" in oarlock("doctor").stdout
    first = submit_gated(lab)
    oarlock.until(first, "running")
    second = submit_gated(lab)
    reason = lab.says(second, "insufficient unused quota for nvidia.com/gpu")
    assert "4 more needed" in reason
    pods = lab.get("pods", "-l", f"{GROUP}={second}-1")
    assert [pod["spec"].get("nodeName") for pod in pods] == [None] * 3
    for job in (first, second):
        oarlock.until(job, "running")
        oarlock.write(job, "")
        assert (lab.wait(job).status, lab.wait(job).attempt) == ("succeeded", 1)


def test_a_higher_priority_preempts_a_lower_which_comes_back(oarlock, kueue):
    lab = kueue
    lab.create("PriorityClass", lab.namespace, "scheduling.k8s.io/v1", value=5, cluster_wide=True)
    lab.configure(f"{KUEUE}priority_classes = {{ {lab.namespace} = 10 }}")
    low = submit_gated(lab, max_restarts=0)
    oarlock.until(low, "running")
    high = submit_gated(lab, priority=10)
    oarlock.until(high, "running")
    oarlock.until(low, "pending", attempt=2)  # although its replicas exit 0 on TERM
    assert any("evicted by Kueue" in event.message for event in oarlock.client.events(low))
    lab.says(low, "insufficient unused quota")
    oarlock.write(high, "")
    oarlock.until(low, "running", attempt=2)
    oarlock.write(low, "")
    assert [lab.wait(job).status for job in (high, low)] == ["succeeded"] * 2


def test_no_change_to_a_job_leaves_a_pod_or_quota_behind(oarlock, kueue):
    lab = kueue
    job = submit_gated(lab, 3, {"min_replicas": 1, "max_replicas": 4}, max_restarts=1)
    oarlock.until(job, "running")
    oarlock.client.update(job, labels={"team": "a"})
    eventually(lambda: len(lab.get("pods", "-l", "team=a")) == 3)
    oarlock.write("crash-1", "")
    assert oarlock.until(job, "running", attempt=2).restarts == 1
    oarlock("scale", job, 4)  # all 8 GPUs, so the last attempt must have given its own back
    oarlock.until(job, "running", attempt=3)
    assert len(lab.get("pods")) == 4
    oarlock("suspend", job)
    check_nothing_is_held(lab)
    oarlock("resume", job)
    oarlock.until(job, "running", attempt=4)
    oarlock("stop", job)
    check_nothing_is_held(lab)
    job = submit_gated(lab)
    oarlock.until(job, "running")
    oarlock("delete", job)
    check_nothing_is_held(lab)


@pytest.mark.parametrize("verb", ["stop", "suspend", "delete"])
def test_a_gang_that_was_never_admitted_leaves_nothing_behind(oarlock, kueue, verb):
    job = submit_gated(kueue, 5)
    assert "maximum capacity (8)" in kueue.says(job, "nvidia.com/gpu")
    oarlock(verb, job)
    check_nothing_is_held(kueue)


def test_a_queue_that_is_wrong_or_stopped_is_named(oarlock, kueue):
    lab = kueue
    wrong = lab.wait(lab.submit("true", options={"kueue": {"queue": "tema"}}))
    assert (wrong.status, "no LocalQueue named tema" in wrong.reason) == ("failed", True)

    def set_policy(policy):
        patch = json.dumps({"spec": {"stopPolicy": policy}})
        lab.kubectl("patch", "localqueue", "default", "--type=merge", "-p", patch)

    set_policy("Hold")
    job = lab.submit("true", 2)
    lab.says(job, "LocalQueue default is inactive")
    set_policy("None")
    assert lab.wait(job).status == "succeeded"


@pytest.mark.nodes
def test_a_pod_on_a_dead_node_holds_neither_its_finalizer_nor_quota(oarlock, kueue):
    lab = kueue
    lab.configure(f'{KUEUE}node_lost_timeout = "8s"')
    elsewhere = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["lab"]}
    required = {"nodeSelectorTerms": [{"matchExpressions": [elsewhere]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    options = {"kubernetes": {"pod_patch": {"spec": {"affinity": affinity}}}}
    job = lab.submit("sleep 600", 3, TWO_GPUS, options=options, grace_period=1)
    with killed(oarlock.until(job, "running").replicas[0].node):
        oarlock.until(job, "running", attempt=2, timeout=120)  # with 6 of the 8 GPUs, again
        eventually(lambda: not lab.get("pods", "-l", f"{GROUP}={job}-1"))


class TestGangs(GangConformance):
    plugin = KueueGang

    @pytest.fixture
    def connect(self, kueue, context):
        return kueue.connector(context)
