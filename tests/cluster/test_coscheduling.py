"""The PodGroups of scheduler-plugins. Its scheduler does not run; the default one stands in."""

import json

import pytest

from kueue import defined
from lab import installed_crds
from oarlock.testing import GangConformance
from oarlock_kueue import CoschedulingGang
from scratch import eventually

COSCHEDULING = 'gang_scheduler = "coscheduling"\n'
GROUPS = "podgroups.scheduling.x-k8s.io"


def test_without_its_crd_the_job_is_refused(oarlock, lab):
    lab.configure(COSCHEDULING)
    refusal = oarlock("submit", "--runtime", "prod", "--", "true", status=2).stderr
    assert "its CRD is not installed; install scheduler-plugins" in refusal
    assert "CRD is not installed" in oarlock("doctor", status=1).stdout


def test_the_group_passes_strict_validation(oarlock, lab):
    lab.configure(f'{COSCHEDULING}[options.coscheduling]\nschedule_timeout = "2m"')
    role = {"command": "x", "replicas": 2, "resources": {"cpu": "500m", "gpu": 1}}
    with installed_crds("coscheduling-"):
        group, *_ = oarlock.client.dry_run({"roles": {"worker": role}, "runtime": "prod"})
        flags = ["--dry-run=server", "--validate=strict", "-o", "json", "-f", "-"]
        made = json.loads(lab.kubectl("create", *flags, input=json.dumps(group)))
    assert made["spec"] == group["spec"]
    assert made["spec"]["scheduleTimeoutSeconds"] == 120


@pytest.fixture
def coscheduling(lab):
    with defined(lab, "scheduling.x-k8s.io/v1alpha1", {"PodGroup": "podgroups"}):
        lab.configure(COSCHEDULING)
        yield lab


def test_the_group_is_exact_and_follows_the_job(oarlock, coscheduling):
    lab = coscheduling

    def groups():
        return {group["metadata"]["name"]: group["spec"] for group in lab.get(GROUPS)}

    job = lab.submit("x", 2, {"max_replicas": 3, "resources": {"cpu": "500m", "gpu": 1}})
    lab.says(job, "scheduler-plugins-scheduler places the whole gang of 2")
    least = {"cpu": "1", "nvidia.com/gpu": "2"}
    assert groups() == {f"{job}-1": {"minMember": 2, "minResources": least}}
    pods = lab.get("pods", "-l", f"scheduling.x-k8s.io/pod-group={job}-1")
    assert [pod["spec"]["schedulerName"] for pod in pods] == ["scheduler-plugins-scheduler"] * 2

    lab.kubectl("delete", GROUPS, f"{job}-1")
    assert oarlock.until(job, "pending", attempt=2).restarts == 0
    oarlock("scale", job, 3)
    eventually(lambda: [spec["minMember"] for spec in groups().values()] == [3])
    oarlock("suspend", job)
    assert groups() == {}

    lab.configure(f'{COSCHEDULING}[options.coscheduling]\nscheduler_name = "default-scheduler"')
    assert lab.wait(lab.submit("true", 2)).status == "succeeded"
    assert groups() == {}


class TestGangs(GangConformance):
    plugin = CoschedulingGang

    @pytest.fixture
    def connect(self, coscheduling, context):
        return coscheduling.connector(context)
