"""The hand-off, against Kubeflow's CRDs. No operator runs: these tests play its part."""

import json
import re

import pytest

from lab import installed_crds
from scratch import ROOT, eventually

OPERATOR = 'operator = "kubeflow"\ngang_scheduler = "none"\n'


@pytest.fixture(scope="module")
def crds():
    with installed_crds("kubeflow.org_"):
        yield


class Operator:
    def __init__(self, lab):
        self.lab = lab
        lab.kubectl("apply", "-f", ROOT / "plugins/manifests/rbac.yaml")
        lab.configure(OPERATOR)

    def resources(self):
        return self.lab.get("pytorchjobs,paddlejobs")

    def resource(self, job, attempt=1):
        name = f"{job}-{attempt}"
        return eventually(lambda: [r for r in self.resources() if r["metadata"]["name"] == name])[0]

    def report(self, resource, message="", replicas=None, **conditions):
        listed = [
            {"type": name, "status": str(holds), "message": message}
            for name, holds in conditions.items()
        ]
        patch = json.dumps({"status": {"conditions": listed, "replicaStatuses": replicas or {}}})
        target = resource["kind"], resource["metadata"]["name"]
        self.lab.kubectl("patch", *target, "--subresource=status", "--type=merge", "-p", patch)

    def start_pods(self, resource):
        """With the names and labels that Kubeflow gives them."""
        [specs] = [value for key, value in resource["spec"].items() if key.endswith("Specs")]
        for kind, spec in specs.items():
            for index in range(spec["replicas"]):
                name = f"{resource['metadata']['name']}-{kind.lower()}-{index}"
                labels = spec["template"]["metadata"]["labels"]
                labels = labels | {"training.kubeflow.org/replica-index": str(index)}
                metadata = spec["template"]["metadata"] | {"name": name, "labels": labels}
                self.lab.create("Pod", name, metadata=metadata, spec=spec["template"]["spec"])


@pytest.fixture
def operator(crds, lab):
    return Operator(lab)


def test_resources_pass_strict_validation(oarlock, lab, operator):
    role = {"command": "x", "replicas": 2, "resources": {"cpu": 1, "gpu": 2}}
    pods = {"volumes": [{"path": "/d", "claim": "c"}], "tolerations": [{"key": "a"}]}
    keys = {"runtime": "prod", "timeout": "1h", "labels": {"a b": "c d"}}
    keys["options"] = {"kubernetes": pods}
    jobs = [
        {"framework": "pytorch", "roles": {"master": role | {"replicas": 1}, "worker": role}},
        {"framework": "paddle", "roles": {"pserver": role, "trainer": role}},
    ]
    made = [resource for job in jobs for resource in oarlock.client.dry_run(job | keys)]
    made += oarlock.client.dry_run(ROOT / "examples/manifests/paddlejob.yaml", runtime="prod")
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": made})
    said = lab.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", input=text)
    assert re.findall(r"(?m)^\w+", said) == ["pytorchjob", "paddlejob", "paddlejob"]


def test_status_follows_the_conditions(oarlock, lab, operator):
    job = lab.submit("x", 2, framework="pytorch", max_restarts=1, labels={"old": "1"})
    first = operator.resource(job)
    lab.says(job, "waiting for the operator")
    operator.report(first, "held back", Created=True, Suspended=True)
    lab.says(job, "held back")
    operator.report(first, Created=True, Running=True)
    oarlock.until(job, "running")
    oarlock.client.update(job, labels={"team": "a", "old": None})
    eventually(lambda: operator.resource(job)["metadata"]["labels"].get("team") == "a")
    assert "old" not in operator.resource(job)["metadata"]["labels"]
    operator.report(first, "a worker died", Running=False, Failed=True)
    operator.resource(job, 2)
    lab.kubectl("delete", "pytorchjob", f"{job}-2")  # a disruption, which costs no restart
    operator.report(operator.resource(job, 3), "it died again", Failed=True)
    assert "its PyTorchJob failed: it died again" in lab.wait(job).reason
    assert operator.resources() == []


def test_a_job_with_pservers_ends_with_its_trainers(oarlock, lab, operator):
    roles = {"pserver": {"command": "x"}, "trainer": {"command": "x", "replicas": 2}}
    job = oarlock.client.submit({"framework": "paddle", "runtime": "prod", "roles": roles}).id
    operator.report(operator.resource(job), replicas={"Worker": {"succeeded": 2}}, Running=True)
    assert lab.wait(job).status == "succeeded"


def test_pods_run_the_shipped_code_and_their_logs_outlast_them(oarlock, lab, operator):
    oarlock.write("say.sh", 'echo "rank $RANK of $WORLD_SIZE"')
    job = lab.submit("sh say.sh", 2, framework="pytorch")
    resource = operator.resource(job)
    operator.start_pods(resource)
    eventually(lambda: {r.status for r in oarlock.client.status(job).replicas} == {"succeeded"})
    operator.report(resource, Succeeded=True)
    assert lab.wait(job).status == "succeeded"
    assert lab.get("pods") == []
    assert oarlock.log(job) == "rank 0 of 2\nrank 1 of 2\n"
    assert [used.replicas for used in oarlock.client.status(job).usage] == [2]


def test_stop_and_delete(oarlock, lab, operator):
    job = lab.submit("echo trainer $PADDLE_TRAINER_ID; sleep 600", framework="paddle")
    operator.start_pods(operator.resource(job))
    eventually(lambda: oarlock.log(job))
    eventually(lambda: oarlock.client.status(job).replicas[0].status == "running")
    assert oarlock("exec", job, "--", "printenv", "OARLOCK_INDEX").stdout == "0\n"
    assert oarlock.client.stop(job).status == "terminated"
    assert (operator.resources(), lab.get("pods"), oarlock.log(job)) == ([], [], "trainer 0\n")
    oarlock.client.delete(job)
    assert oarlock.client.list() == []
