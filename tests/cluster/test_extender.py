"""A real Volcano scheduler obeys the policies, under the configuration that Oarlock prints."""

import contextlib
import json
import threading
from datetime import UTC, datetime

import pytest
import yaml

from lab import installed_crds, kubectl
from scratch import eventually
from volcano import running_scheduler, start_extender

HOUSE_RULES = """
    import oarlock

    class House(oarlock.Policy):
        name = "house"

        def prioritize(self, task, nodes):
            if task.labels.get("case") == "broken":
                raise RuntimeError("a bug")
            if wanted := task.labels.get("wants"):
                return {node.name: -5000 if node.name == wanted else -9000 for node in nodes}
            return {}

        def preemptable(self, evictor, evictees):
            return [task for task in evictees if "keep" not in task.labels]

    oarlock_policies = oarlock.hookimpl(lambda: [House])
"""
POLICIES = """
[policies.protect-gpu-nodes]
[policies.gpu-binpack]
[policies.house]
[policies.gpu-cap]
max = 100
overrides = { ann = 2 }
"""
NODES = {"made-gpu-a": 4, "made-gpu-b": 4, "made-gpu-c": 4, "made-cpu": 0}


class Cluster:
    """Nodes without kubelets, and pods that are not Oarlock's."""

    def __init__(self, lab):
        self.lab = lab

    def add_node(self, name, gpus):
        capacity = {"cpu": "8", "memory": "32Gi", "pods": "110", "nvidia.com/gpu": str(gpus)}
        ready = [{"type": "Ready", "status": "True"}]
        self.lab.create(
            "Node",
            name,
            cluster_wide=True,
            metadata={"name": name, "labels": {"made": "yes", "name": name}},
            spec={"taints": [{"key": "made", "effect": "NoSchedule"}]},
            status={"capacity": capacity, "allocatable": capacity, "conditions": ready},
        )

    @contextlib.contextmanager
    def heartbeats(self):
        """Without them, the nodes stop being ready within a minute."""
        stop = threading.Event()

        def beat():
            while not stop.wait(15):
                now = datetime.now(UTC).strftime("%FT%TZ")
                ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now}
                patch = json.dumps({"status": {"conditions": [ready]}})
                kubectl("patch", "node", *NODES, "--subresource=status", "-p", patch)

        thread = threading.Thread(target=beat)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def gang(self, name, gpu, size=1, labels=None, user="bob", least=None, on=None, **spec):
        group = {
            "apiVersion": "scheduling.volcano.sh/v1beta1",
            "kind": "PodGroup",
            "metadata": {"name": name, "labels": {"oarlock/user": user}},
            "spec": {
                "queue": "default",
                "minMember": least or size,
                "minResources": {"cpu": "100m", "nvidia.com/gpu": gpu * (least or size)},
                **spec,
            },
        }
        resources = {"limits": {"cpu": "1", "nvidia.com/gpu": gpu}}
        pods = [
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {
                    "name": f"{name}-{index}",
                    "labels": {"gang": name, **(labels or {})},
                    "annotations": {"scheduling.k8s.io/group-name": name},
                },
                "spec": {
                    "schedulerName": "volcano",
                    "serviceAccountName": "oarlock",
                    "terminationGracePeriodSeconds": 0,
                    "nodeSelector": {"name": on} if on else {"made": "yes"},
                    "tolerations": [{"operator": "Exists"}],
                    "containers": [{"name": "main", "image": "none", "resources": resources}],
                    **spec,
                },
            }
            for index in range(size)
        ]
        listing = {"apiVersion": "v1", "kind": "List", "items": [group, *pods]}
        self.lab.kubectl("create", "-f", "-", input=json.dumps(listing))

    def pods(self, gang):
        return self.lab.get("pods", "-l", f"gang={gang}")

    def nodes(self, gang):
        return [pod["spec"].get("nodeName") for pod in self.pods(gang)]

    def bound(self, gang):
        try:
            return eventually(lambda: all(nodes := self.nodes(gang)) and nodes)
        except AssertionError:
            print([o.get("status") for o in (self.lab.get("podgroup", gang), *self.pods(gang))])
            raise

    def phase(self, gang):
        return self.lab.get("podgroup", gang).get("status", {}).get("phase")

    def remove(self, gang):
        self.lab.kubectl("delete", "pods", "-l", f"gang={gang}", "--force")
        self.lab.kubectl("delete", "podgroup", gang)


@pytest.fixture(scope="module")
def crds():
    with installed_crds("volcano-"):
        yield


@pytest.fixture
def cluster(oarlock, crds, lab, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", oarlock.install("house", HOUSE_RULES)["PYTHONPATH"])
    lab.configure(POLICIES)
    cluster = Cluster(lab)
    url, _ = start_extender(oarlock)
    settings = yaml.safe_load(oarlock("extender", "config", "--url", url).stdout)
    settings["actions"] += ", preempt"
    with running_scheduler(lab, yaml.safe_dump(settings)) as scheduler:
        for name, gpus in NODES.items():
            cluster.add_node(name, gpus)
        with cluster.heartbeats():
            yield cluster
        assert scheduler.poll() is None, "the scheduler crashed"
    # The next test needs these gone, and the lab does not wait.
    lab.kubectl("delete", "pods,podgroups", "--all", "--force")
    kubectl("delete", "node", *NODES)
    kubectl("delete", "crd", "numatopologies.nodeinfo.volcano.sh")
    lab.configure()


def test_it_obeys_a_refusal_a_score_and_an_admission_veto(cluster):
    # Left alone, Volcano spreads pods, and lets any of them onto a GPU node.
    cluster.gang("packed", gpu=1, size=3)
    cluster.gang("plain", gpu=0, size=3)
    cluster.gang("refused", gpu=0, on="made-gpu-a")
    cluster.gang("too-large", gpu=1, size=3, user="ann")
    assert len(set(cluster.bound("packed"))) == 1
    assert cluster.bound("plain") == ["made-cpu"] * 3
    why = "policy protect-gpu-nodes: GPU nodes are kept for tasks that ask for a GPU"
    eventually(lambda: why in str(cluster.pods("refused")[0]["status"]))

    cluster.remove("packed")
    for name in ("first", "second"):
        cluster.gang(name, gpu=1, size=2, user="ann")
    cluster.bound("first")
    # Scores that are all negative, and a policy that raises, must not crash it.
    [taken] = set(cluster.nodes("first"))
    wanted = min(name for name, gpus in NODES.items() if gpus and name != taken)
    cluster.gang("negative", gpu=1, labels={"wants": wanted})
    cluster.gang("unscored", gpu=1, labels={"case": "broken"})
    assert cluster.bound("negative") == [wanted]
    cluster.bound("unscored")

    assert cluster.nodes("refused") == [None]
    for name in ("too-large", "second"):
        assert (cluster.phase(name), any(cluster.nodes(name))) == ("Pending", False)
    cluster.remove("first")
    cluster.bound("second")


def test_it_evicts_only_the_victims_that_are_allowed(cluster):
    lab = cluster.lab
    lab.create("PriorityClass", lab.namespace, "scheduling.k8s.io/v1", value=9, cluster_wide=True)
    running = ["--subresource=status", "--type=merge", "-p", '{"status":{"phase":"Running"}}']
    # Volcano evicts only what a gang has beyond its minimum.
    for name, node, labels in (("kept", "made-gpu-a", {"keep": "1"}), ("low", "made-gpu-b", {})):
        cluster.gang(name, gpu=2, size=2, least=1, on=node, labels=labels)
    for name in ("kept", "low"):
        cluster.bound(name)
        for index in range(2):
            lab.kubectl("patch", "pod", f"{name}-{index}", *running)
    for node in ("made-gpu-a", "made-gpu-b"):
        cluster.gang(f"for-{node}", gpu=2, on=node, priorityClassName=lab.namespace)
    assert cluster.bound("for-made-gpu-b") == ["made-gpu-b"]
    assert [len(cluster.pods(name)) for name in ("kept", "low")] == [2, 1]
    assert cluster.nodes("for-made-gpu-a") == [None]
