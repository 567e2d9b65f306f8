"""The runtime client's own verbs and listeners."""

import contextlib
import json
import queue
import threading

import pytest

from lab import api_server_down
from oarlock import FrameworkVersion, InputError, NotFoundError, Resources, UnavailableError
from oarlock_kubernetes import _api, _informer
from oarlock_kubernetes._informer import Informer
from scratch import eventually

CONFIG_MAP = FrameworkVersion("ConfigMap", "v1")
WIDGET = FrameworkVersion("Widget", "test.example/v1")


@pytest.fixture
def runtime(oarlock, lab):
    return oarlock.client._connection.current_host().plugins.runtime("prod")


@pytest.fixture
def stop():
    yield (event := threading.Event())
    event.set()


def test_verbs_work_on_a_custom_resource(lab, runtime, monkeypatch):
    with pytest.raises(InputError, match="its CRD is not installed"):
        runtime.get(WIDGET, "a")
    lab.define("Widget", "widgets", "test.example/v1")
    lab.kubectl("create", "role", "w", "--verb=*", "--resource=widgets")
    lab.kubectl(
        "create", "rolebinding", "w", "--role=w", f"--serviceaccount={lab.namespace}:oarlock"
    )
    eventually(lambda: not runtime.denied(WIDGET, ["create"]))

    for name in "abcde":
        runtime.create(WIDGET, {"metadata": {"name": name, "labels": {"k": "v"}}, "spec": {"x": 1}})
    assert runtime.create(WIDGET, {"metadata": {"name": "a"}})["spec"] == {"x": 1}
    assert runtime.patch(WIDGET, "a", {"spec": {"x": None, "y": 2}})["spec"] == {"y": 2}
    assert runtime.update(WIDGET, {"metadata": {"name": "b"}, "spec": {"z": 3}})["spec"] == {"z": 3}
    for _ in range(2):
        runtime.delete(WIDGET, "c")
    with pytest.raises(NotFoundError):
        runtime.patch(WIDGET, "c", {})
    monkeypatch.setattr(_api, "PAGE_SIZE", 1)
    assert [widget["metadata"]["name"] for widget in runtime.list(WIDGET, {"k": "v"})] == [*"ade"]


def test_a_watch_that_is_told_410_lists_again_and_reports_what_it_missed(lab, runtime, stop):
    lab.create("ConfigMap", "doomed")
    api, keys, lists = runtime._api, queue.SimpleQueue(), []
    real_list = api.list

    def list_then_fall_behind(*args, **options):
        items, version = real_list(*args, **options)
        lists.append(version)
        if len(lists) > 1:
            return items, version
        lab.kubectl("delete", "configmap", "doomed")
        with api_server_down():  # a new one remembers no earlier version
            return items, version

    api.list = list_then_fall_behind
    informer = Informer(api, CONFIG_MAP, {}, 60, keys.put)
    informer.start(stop)
    assert [keys.get(timeout=90) for _ in range(3)].count("doomed") == 2
    assert (informer.objects("doomed"), len(lists)) == ({}, 2)


def test_node_quota_counts_as_the_scheduler_does(oarlock, lab):
    assert "forbidden" in oarlock("nodes", "--runtime", "prod", status=1).stderr
    lab.grant("oarlock-nodes")
    total = {"cpu": "10", "memory": "8Gi", "pods": "10", "nvidia.com/gpu": "4"}
    for name, ready, cordoned in (
        ("ok", "True", False),
        ("down", "False", False),
        ("off", "True", True),
    ):
        status = {"allocatable": total, "conditions": [{"type": "Ready", "status": ready}]}
        spec = {"unschedulable": cordoned, "taints": [{"key": "fake", "effect": "NoSchedule"}]}
        lab.create("Node", f"fake-{name}", spec=spec, status=status, cluster_wide=True)
    overhead = {"handler": "runc", "overhead": {"podFixed": {"cpu": "250m"}}}
    lab.create("RuntimeClass", lab.namespace, "node.k8s.io/v1", cluster_wide=True, **overhead)

    def container(name, cpu, memory, **keys):
        return {
            "name": name,
            "image": "x",
            "resources": {"requests": {"cpu": cpu, "memory": memory}},
            **keys,
        }

    spec = {"nodeName": "fake-ok", "runtimeClassName": lab.namespace}
    spec["initContainers"] = [
        container("side", 1, "1Gi", restartPolicy="Always"),
        container("init", 4, "1Gi"),
    ]
    spec["containers"] = [container("a", 1, "1Gi"), container("b", "500m", "1Gi")]
    spec["containers"][1]["resources"]["limits"] = {"nvidia.com/gpu": 1}
    for name in ("counted", "finished"):
        lab.create("Pod", name, spec=spec)
    done = json.dumps({"status": {"phase": "Succeeded"}})
    lab.kubectl("patch", "pod", "finished", "--subresource=status", "--type=merge", "-p", done)
    nodes = {node.name: node for node in oarlock.client.nodes("prod").nodes}
    assert nodes.keys() == {"lab", "fake-ok"}
    assert nodes["fake-ok"].idle == Resources(cpu="4750m", memory="5Gi", gpu=3)


def test_after_a_sleep_the_cache_is_not_trusted_until_it_is_listed_again(
    lab, runtime, stop, monkeypatch
):
    informer = Informer(runtime._api, CONFIG_MAP, {}, 60, lambda _: None)
    informer.start(stop)
    eventually(lambda: informer.objects("kube-root-ca.crt") and informer._line.reply)
    later = _informer._skew() + 3600
    monkeypatch.setattr(_informer, "_skew", lambda: later)
    with pytest.raises(UnavailableError, match="catching up"):
        informer.objects("kube-root-ca.crt")

    def recovered():
        with contextlib.suppress(UnavailableError):
            return informer.objects("kube-root-ca.crt")

    eventually(recovered, 20)


def test_a_pod_runs_jobs_with_its_own_service_account(lab):
    config = f'[runtimes.prod]\ntype = "kubernetes"\nin_cluster = true\nimage = "{lab.image}"'
    # Cluster IPs do not route here, so the pod reaches the API server on the node's loopback.
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
    env |= {"OARLOCK_HOME": "/tmp", "CONFIG": config}
    script = """echo "$CONFIG" >/tmp/config.toml
        oarlock run --runtime prod --no-snapshot --name inner -n 2 -- echo hello &&
        oarlock delete inner"""
    container = {"name": "host", "image": lab.image, "command": ["sh", "-c", script]}
    container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    spec = {"hostNetwork": True, "serviceAccountName": "oarlock", "restartPolicy": "Never"}
    lab.create("Pod", "host", spec=spec | {"containers": [container]})

    def phase():
        return lab.get("pod", "host")["status"]["phase"]

    eventually(lambda: phase() in ("Succeeded", "Failed"), 120)
    ended, log = phase(), lab.kubectl("logs", "host")
    lab.kubectl("delete", "pod", "host")
    assert (ended, log.count("] hello\n")) == ("Succeeded", 2), log
