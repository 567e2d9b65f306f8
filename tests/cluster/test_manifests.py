"""Manifests as pods, on a cluster that has no operator."""

import json
from functools import partial

import pytest

from foreign import (
    EXAMPLES,
    REFUSED,
    assert_trained,
    install_frameworks,
    public_examples,
    replica,
    volcano,
)
from kinds import TRAINER, gossiping_job_set, indexed, label, pod, runtime, step, train_job
from mpi_installs import mpi_path
from ray_jobs import require_private_network
from scratch import ROOT, eventually


@pytest.mark.parametrize(
    "name", ["pytorchjob.yaml", "paddlejob.yaml", "job.yaml", "jobset.yaml", "trainjob.yaml"]
)
def test_the_example_trains(oarlock, lab, name):
    flags = ["--runtime", "prod", "--snapshot", "--image", lab.image]
    assert_trained(oarlock("run", EXAMPLES / name, *flags).stdout, 2)


def test_the_api_server_accepts_every_pod_of_the_public_examples(oarlock, lab):
    examples = {path: n for path, n in public_examples().items() if path.name not in REFUSED}
    flags = ["--runtime", "prod", "--queue", "default", "--dry-run"]
    made = oarlock.json("submit", *examples, *flags, env=install_frameworks(oarlock))
    pods = {"apiVersion": "v1", "kind": "List", "items": [m for m in made if m["kind"] == "Pod"]}
    check = ["--dry-run=server", "--validate=strict", "-f", "-"]
    accepted = lab.kubectl("create", *check, input=json.dumps(pods)).splitlines()
    assert len(accepted) == sum(int(n) for counts in examples.values() for _, n in counts)


def test_host_files_references_and_the_images_own_entrypoint(oarlock, lab):
    lab.create("Secret", "key", stringData={"k": "s3cret"})
    env = [
        {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "key", "key": "k"}}},
        {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "BOTH", "value": "$(KEY)/$(VC_TASK_INDEX) $$(KEY)"},
    ]
    script = """set -e; echo "$BOTH"
        [ "$(tr '\\n' , </etc/volcano/my_work.host)" = "$(VC_MY_WORK_HOSTS)" ]
        line=$((VC_TASK_INDEX + 1))
        getent hosts "$(sed -n ${line}p /etc/volcano/my_work.host)" | grep "^$(IP) "
    """
    # The image has no entrypoint, so its arguments are the command.
    work = replica(2, image=lab.image, command=None, args=["sh", "-c", script], env=env)
    job = json.dumps(volcano({"my-work": work}, plugins={"env": [], "svc": []}))
    job = oarlock.submit("-", "--runtime", "prod", input=job)
    ended = lab.wait(job)
    assert ended.status == "succeeded", ended.reason
    said, found = oarlock.log(job, replica="my-work-1").splitlines()
    assert said == "s3cret/1 $(KEY)"
    assert f"my-work-1.{job}-1" in found


def test_a_job_sets_pods_know_their_labels_and_each_other(oarlock, lab):
    job = json.dumps(gossiping_job_set(image=lab.image))
    job = oarlock.submit("-", "--runtime", "prod", input=job)
    assert lab.wait(job).status == "succeeded"
    labels, hosts = oarlock.log(job, replica="work-1-1").splitlines()
    assert labels == "demo work 1 2 1 0"
    replicas = ["work-1-1", "work-1-0", "boss-0", "work-0-1", "work-1-0", "work-1-1"]
    assert hosts.split() == [f"{replica}.{job}-1" for replica in replicas]


@pytest.mark.parametrize("parallelism", [2, 1], ids=["gang", "sweep"])
def test_a_jobs_init_containers_have_its_index(oarlock, lab, parallelism):
    shared = {"image": lab.image, "volumeMounts": [{"name": "in", "mountPath": "/in"}]}
    write = ["sh", "-c", "echo $NAME $JOB_COMPLETION_INDEX > /in/said"]
    init = {"name": "init", "command": write, "env": [label("NAME", "job-name")], **shared}
    spec = {"initContainers": [init], "volumes": [{"name": "in", "emptyDir": {}}]}
    job = indexed(2, pod(spec, command=["cat", "/in/said"], **shared), parallelism=parallelism)
    oarlock("run", "-", "--runtime", "prod", input=json.dumps(job))
    logs = "".join(oarlock.log(each.id) for each in oarlock.client.list())
    assert sorted(logs.splitlines()) == ["demo 0", "demo 1"]


def test_a_train_jobs_runtime_comes_from_the_cluster(oarlock, lab):
    def submit(name, kind=None, status=0):
        job = train_job(name, kind=kind, command=["true"])
        job["spec"]["suspend"] = True
        flags = ["--runtime", "prod", "--json"]
        return oarlock("submit", "-", *flags, input=json.dumps(job), status=status)

    def size(result):
        return len(json.loads(result.stdout)["replicas"])

    lab.define("TrainingRuntime", "trainingruntimes", TRAINER)
    lab.define("ClusterTrainingRuntime", "clustertrainingruntimes", TRAINER, scope="Cluster")
    node = step("node", "trainer", image=lab.image)
    for name, kind, nodes in [("mine", "", 2), ("torch-distributed", "Cluster", 3)]:
        made = runtime(name, node, kind=f"{kind}TrainingRuntime", numNodes=nodes, torch={})
        lab.kubectl("create", "-f", "-", input=json.dumps(made))
    assert "trainingruntimes" in submit("mine", "TrainingRuntime", status=2).stderr
    stock = submit("torch-distributed")
    assert (size(stock), "the built-in torch-distributed is used" in stock.stderr) == (1, True)

    lab.kubectl("apply", "-f", ROOT / "plugins/manifests/rbac-trainjob.yaml")
    lab.grant("oarlock-training-runtimes")
    account = ["--as", f"system:serviceaccount:{lab.namespace}:oarlock"]
    for plural in ("trainingruntimes", "clustertrainingruntimes"):
        ask = partial(lab.kubectl, "auth", "can-i", "get", plural, *account, check=False)
        eventually(lambda ask=ask: "yes" in ask())
    assert size(submit("mine", "TrainingRuntime")) == 2
    assert size(submit("torch-distributed")) == 3


@pytest.mark.nodes
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["mpijob.yaml", "rayjob.yaml"])
def test_the_example_that_launches_trains(oarlock, lab, name):
    require_private_network()
    flags = ["--runtime", "prod", "--snapshot", "--image", lab.image]
    flags += ["--env", f"PATH={mpi_path('mpich')}"] if name == "mpijob.yaml" else []
    assert_trained(oarlock("run", EXAMPLES / name, *flags, timeout=800).stdout, 2)
