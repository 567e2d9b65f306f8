"""A server in front of the cluster, and the manifest that would put one inside it."""

import json
import tomllib

import pytest
import yaml

import oarlock as api
from scratch import ROOT
from serving import server

__all__ = ["server"]
MANIFEST = ROOT / "plugins/server/deploy/kubernetes.yaml"


def test_the_manifest_passes_the_api_servers_dry_run(oarlock, lab):
    label = "pod-security.kubernetes.io/enforce=restricted"
    lab.kubectl("label", "namespace", lab.namespace, label)
    assert "statefulset.apps/oarlock" in lab.kubectl("apply", "--dry-run=server", "-f", MANIFEST)
    ours = {document["kind"]: document for document in yaml.safe_load_all(MANIFEST.read_text())}
    assert ours["Role"]["rules"] == lab.get("role", "oarlock")["rules"]
    # The API server checks a template only loosely, until it becomes a pod.
    pod = ours["StatefulSet"]["spec"]["template"]["spec"]
    pod["volumes"].append({"name": "home", "persistentVolumeClaim": {"claimName": "home"}})
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "oarlock-0"}, "spec": pod}
    lab.kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(manifest))
    text = ours["ConfigMap"]["data"]["host.toml"]
    oarlock.configure(text)
    queues = {queue.runtime for queue in api.Client(oarlock.home).queues.list()}
    assert queues >= {tomllib.loads(text)["default_runtime"]}
    lab.configure()


def test_no_job_can_join_the_servers_service_or_mount_its_home(oarlock, lab):
    ours = {document["kind"]: document for document in yaml.safe_load_all(MANIFEST.read_text())}
    selector, stateful = ours["Service"]["spec"]["selector"], ours["StatefulSet"]
    assert selector.items() <= stateful["spec"]["template"]["metadata"]["labels"].items()
    job = {"runtime": "prod", "labels": selector, "roles": {"worker": {"command": "true"}}}
    [pod] = [m for m in oarlock.client.dry_run(job) if m["kind"] == "Pod"]
    assert not selector.items() <= pod["metadata"]["labels"].items()
    [home] = stateful["spec"]["volumeClaimTemplates"]
    options = tomllib.loads(ours["ConfigMap"]["data"]["host.toml"])["options"]["server"]
    claim = f"{home['metadata']['name']}-{stateful['metadata']['name']}-0"
    assert options["private_claims"] == [claim]


def test_a_user_ships_code_to_the_cluster_within_their_grants(oarlock, lab, server):
    server.start()
    token = server.create_token("ana")
    oarlock.write("hello.sh", 'echo "hello from $OARLOCK_INDEX"; env | grep -c TOKEN || true')
    env = server.env | {"OARLOCK_TOKEN": token}
    printed = oarlock("run", "--runtime", "prod", "--", "sh", "hello.sh", env=env).stdout
    assert printed == "hello from 0\n0\n"
    assert oarlock.client.status("hello").user == "ana"

    ana = server.client_as(token)
    volumes = [{"path": "/host", "host_path": str(oarlock.folder)}]
    job = {"runtime": "prod", "roles": {"worker": {"command": "ls /host"}}, "snapshot": False}
    mounting = job | {"options": {"kubernetes": {"volumes": volumes}}}
    with pytest.raises(api.OarlockError, match=r"volumes\.0\.host_path: needs the grant host-p"):
        ana.submit(mounting)
    # The cluster is asked only after the grants, or it would tell which accounts exist.
    with pytest.raises(api.OarlockError, match="needs the grant service-accounts"):
        ana.submit(job | {"options": {"kubernetes": {"service_account": "nobody"}}})
    waiting = ana.submit(job, suspend=True).id
    with pytest.raises(api.OarlockError, match="grant pod-patch"):
        ana.update(waiting, annotations={"k8s.v1.cni.cncf.io/networks": "other"})
    with pytest.raises(api.OarlockError, match=r"labels\.kueue.*grant pod-patch"):
        ana.update(waiting, labels={"kueue.x-k8s.io/queue-name": "other"})
    ana.stop(waiting)
    trusted = server.client_as(server.create_token("bo", grants=["host-paths"]))
    assert oarlock.log(trusted.run(mounting).id) == "hello.sh\n"

    path = oarlock.write("job.json", json.dumps(job))
    ana.stop(ana.submit(path, suspend=True).id)  # it is for the image's code, so none is uploaded
    assert len([*(oarlock.home / "server/uploads").glob("*/*")]) == 1
