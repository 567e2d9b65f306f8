"""Kueue's gangs with no Kueue: a stand-in gates the pods, and these tests play its controller."""

import json

import pytest

from kueue import API, FINALIZER, GATE, GROUP, KUEUE, defined, gating_pods
from oarlock.testing import GangConformance
from oarlock_kueue import KueueGang
from scratch import ROOT, eventually

KINDS = {"Workload": "workloads", "LocalQueue": "localqueues"}


def test_a_kueue_that_is_absent_or_ignores_the_pods_is_named_at_once(oarlock, lab):
    def check_refused(words):
        assert words in oarlock("submit", "--runtime", "prod", "--", "true", status=2).stderr
        assert words in oarlock("doctor", status=1).stdout

    lab.configure(KUEUE)
    check_refused("its CRD is not installed; install Kueue")
    with defined(lab, "kueue.x-k8s.io/v1beta1", KINDS):  # as before Kueue 0.15
        check_refused("Kueue is not handling the pods of namespace")
        lab.configure(f'{KUEUE}[options.kueue]\nqueue = "team"')
        check_refused("Kueue has no LocalQueue named team")
        lab.kubectl("delete", "rolebinding", "oarlock")
        eventually(lambda: "may not get workloads" in oarlock("doctor", status=1).stdout)
        assert oarlock.json("list") == []


@pytest.fixture
def kueue(lab):
    with gating_pods(lab), defined(lab, API, KINDS):
        lab.create("LocalQueue", "default", API)
        lab.configure(KUEUE)
        yield lab


def test_the_pods_form_a_group_whose_wait_is_explained(oarlock, kueue):
    lab = kueue
    assert "gang scheduler" in oarlock("doctor").stdout
    wrong = lab.wait(lab.submit("x", options={"kueue": {"queue": "tema"}}))
    assert (wrong.status, lab.get("pods")) == ("failed", [])
    assert "no LocalQueue named tema" in wrong.reason
    assert wrong.reason.endswith("one of: default")

    job = lab.submit("true", 2)
    lab.says(job, "Kueue has not made the gang's Workload yet")
    pods = lab.get("pods", "-l", f"{GROUP}={job}-1,kueue.x-k8s.io/queue-name=default")
    assert [pod["spec"]["schedulingGates"] for pod in pods] == [[GATE]] * 2
    short = "insufficient unused quota for nvidia.com/gpu in flavor a, 4 more needed"
    status = {"conditions": [{"type": "QuotaReserved", "status": "False", "message": short}]}
    lab.create("Workload", f"{job}-1", API, spec={"queueName": "default"}, status=status)
    lab.says(job, f"Kueue has not admitted the gang to LocalQueue default: {short}")

    names = [pod["metadata"]["name"] for pod in pods]
    theirs = {"metadata": {"finalizers": [FINALIZER, "example.com/theirs"]}}
    lab.kubectl("patch", "pod", names[0], "--type=merge", "-p", json.dumps(theirs))
    for name in names:
        lab.kubectl("patch", "pod", name, "--type=merge", "-p", '{"spec":{"schedulingGates":null}}')
    assert lab.wait(job).status == "succeeded"
    assert [pod["metadata"]["finalizers"] for pod in lab.get("pods")] == [["example.com/theirs"]]
    lab.kubectl("patch", "pod", names[0], "--type=merge", "-p", '{"metadata":{"finalizers":null}}')


def test_a_restart_waits_for_a_queue_that_has_gone(oarlock, kueue):
    lab = kueue
    job = lab.submit("x")
    lab.says(job, "Workload")
    lab.kubectl("delete", "localqueue", "default")
    lab.kubectl("delete", "pods", "--all", "--wait=false")
    lab.says(job, "no LocalQueue named default")
    assert (oarlock.client.status(job).attempt, lab.get("pods")) == (2, [])


class TestGangs(GangConformance):
    plugin = KueueGang

    @pytest.fixture
    def connect(self, kueue, context):
        return kueue.connector(context)


def test_a_wrong_queue_is_named_for_an_operators_job_too(kueue):
    kueue.kubectl("apply", "-f", ROOT / "plugins/manifests/rbac.yaml")
    kueue.configure(f'{KUEUE}operator = "kubeflow"')
    with defined(kueue, "kubeflow.org/v1", {"PyTorchJob": "pytorchjobs"}):
        job = kueue.submit("true", framework="pytorch", options={"kueue": {"queue": "typo"}})
        assert "Kueue has no LocalQueue named typo" in kueue.wait(job).reason
