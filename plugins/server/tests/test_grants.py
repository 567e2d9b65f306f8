"""What manifests, labels and claims need. Each case is a job as the server would store it."""

import json

import pytest

import oarlock as api
from granting import check_job, plugin_classes
from oarlock_kubernetes import KubernetesRuntime
from oarlock_kubernetes._grants import VOLUME
from oarlock_server import _grants
from oarlock_server._options import ServerOptions
from oarlock_server._tokens import Token

CONFIG = """
[runtimes.prod]
type = "kubernetes"
gang_scheduler = "none"
image = "train"

[options.server]
private_claims = ["home"]
"""
PATCH = "options.kubernetes.pod_patch"
MAIN = "spec.containers.0"


def refusal(*grants, **keys):
    token = Token(id="1", user="ana", role="user", queues=("q",), grants=grants)
    spec = api.JobSpec.model_validate({"queue": "q", "roles": {"w": {}}, **keys})
    try:
        check_job(token, spec, "kubernetes", ["home"])
    except api.InputError as error:
        return error.field, error.message.partition("the grant ")[2].partition(";")[0]
    return None


def pod(**spec):
    return {"spec": spec}


def main(**keys):
    return pod(containers=[{"name": "main", **keys}])


def volume(**source):
    return pod(volumes=[{"name": "v", **source}])


def variable(source):
    return main(env=[{"name": "A", "valueFrom": {source: {"name": "s", "key": "k"}}}])


@pytest.mark.parametrize(
    ("patch", "field", "grant"),
    [
        (variable("secretKeyRef"), f"{MAIN}.env.0.valueFrom.secretKeyRef", "secrets"),
        (variable("configMapKeyRef"), f"{MAIN}.env.0.valueFrom.configMapKeyRef", "secrets"),
        (main(envFrom=[{"secretRef": {"name": "s"}}]), f"{MAIN}.envFrom", "secrets"),
        (pod(imagePullSecrets=[{"name": "s"}]), "spec.imagePullSecrets", "secrets"),
        (volume(secret={"secretName": "s"}), "spec.volumes.0.secret", "secrets"),
        (volume(configMap={"name": "s"}), "spec.volumes.0.configMap", "secrets"),
        (volume(hostPath={"path": "/"}), "spec.volumes.0.hostPath", "host-paths"),
        (pod(serviceAccountName="s"), "spec.serviceAccountName", "service-accounts"),
        (pod(serviceAccount="s"), "spec.serviceAccount", "pod-patch"),
        (pod(hostNetwork=True), "spec.hostNetwork", "pod-patch"),
        (pod(priorityClassName="top"), "spec.priorityClassName", "pod-patch"),
        (pod(initContainers=[{"name": "i"}]), "spec.initContainers", "pod-patch"),
        (pod(containers=[{"name": "sidecar"}]), MAIN, "pod-patch"),
        (volume(projected={}), "spec.volumes.0.projected", "pod-patch"),
        (main(securityContext={}), f"{MAIN}.securityContext", "pod-patch"),
        (main(ports=[{"hostPort": 80}]), f"{MAIN}.ports.0.hostPort", "pod-patch"),
        (
            main(livenessProbe={"httpGet": {"host": "h"}}),
            f"{MAIN}.livenessProbe.httpGet.host",
            "pod-patch",
        ),
        (main(volumeMounts=[{"name": "oarlock-0"}]), f"{MAIN}.volumeMounts.0.name", "pod-patch"),
        (
            {"spec": volume()["spec"] | main(volumeMounts=[{"name": "v"}])["spec"]},
            f"{MAIN}.volumeMounts.0.name",
            "pod-patch",
        ),
        (volume(persistentVolumeClaim={}), "spec.volumes.0.persistentVolumeClaim", "pod-patch"),
        (volume(emptyDir=None), "spec.volumes.0.emptyDir", "pod-patch"),
        (pod(nodeSelector={"pool": None}), "spec.nodeSelector.pool", "pod-patch"),
        (pod(volumes=[]), "spec.volumes", "pod-patch"),
        (pod(volumes=["v"]), "spec.volumes.0", "pod-patch"),
        ({"metadata": {"labels": 1}}, "metadata.labels", "pod-patch"),
        ({"metadata": {"labels": {"oarlock/a": "b"}}}, "metadata.labels.oarlock/a", "pod-patch"),
        (
            volume(persistentVolumeClaim={"claimName": "home"}),
            "spec.volumes.0.persistentVolumeClaim",
            "pod-patch",
        ),
    ],
)
def test_a_template_needs_what_the_job_files_own_keys_would(patch, field, grant):
    options = {"kubernetes": {"pod_patch": patch}}
    assert refusal("pod-template", options=options) == (f"{PATCH}.{field}", grant)
    in_role = refusal("pod-template", roles={"w": {"options": options}})
    assert in_role == (f"roles.w.{PATCH}.{field}", grant)
    assert refusal("pod-template", grant, options=options) is None
    assert refusal("pod-patch", options=options) is None
    if grant != "pod-patch":
        assert refusal(grant, options=options) == (PATCH, "pod-patch")


@pytest.mark.parametrize("table", ["labels", "annotations"])
def test_a_key_with_a_domain_needs_a_grant(table):
    for key in ("kueue.x-k8s.io/queue-name", "sidecar.istio.io/injectAll"):
        assert refusal(**{table: {key: "x"}}) == (f"{table}.{key}", "pod-patch")
    for key in ("team", "app.kubernetes.io/name", "prometheus.io/port", "sidecar.istio.io/inject"):
        assert refusal(**{table: {key: "x"}}) is None


def test_only_the_strategy_that_holds_whole_machines_needs_a_grant():
    assert refusal(options={"placement": {"strategy": "spread"}}) is None
    whole = {"placement": {"strategy": "exclusive"}}
    assert refusal(options=whole) == ("options.placement.strategy", "options.placement")
    assert refusal("options.placement", options=whole) is None


def test_every_first_party_option_has_been_judged(shared_server):
    schema = shared_server.client.schema("job")

    def keys(table):
        if "$ref" in table:
            table = schema["$defs"][table["$ref"].rpartition("/")[2]]
        return table.get("properties", {})

    tables = keys(schema["properties"]["options"])
    of_roles = keys(keys(schema["properties"]["roles"]["additionalProperties"])["options"])
    options = {n: {*keys(tables.get(n, {})), *keys(of_roles.get(n, {}))} for n in tables | of_roles}
    assert {name: names for name, names in options.items() if names} == {
        cls.name: {*cls.option_grants} for cls in plugin_classes() if cls.option_grants
    }
    assert keys(keys(tables["kubernetes"])["volumes"]["items"]).keys() == VOLUME.keys()


def test_a_private_claim_is_refused_wherever_it_is_named(shared_server):
    ana = shared_server.client_as(shared_server.create_token("ana"))

    def validate(**table):
        job = {"roles": {"w": {"command": "true"}}, "options": {"kubernetes": table}}
        return ana.validate(job, runtime="prod")

    assert validate(output_claim="data", volumes=[{"path": "/d", "claim": "data"}])
    with pytest.raises(api.OarlockError, match="output_claim: home is private"):
        validate(output_claim="home")
    with pytest.raises(api.OarlockError, match=r"volumes\.0\.claim: home is private"):
        validate(volumes=[{"path": "/d", "claim": "home"}])


def test_an_ordinary_manifest_needs_only_the_narrow_grant(oarlock, shared_server):
    container = {
        "name": "pytorch",
        "image": "train",
        "imagePullPolicy": "Always",
        "args": ["--epochs", "1"],
        "ports": [{"name": "pytorchjob-port", "containerPort": 23456}],
        "env": [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    spec = {"containers": [container], "volumes": [{"name": "shm", "emptyDir": {}}]}
    template = {"metadata": {"annotations": {"sidecar.istio.io/inject": "false"}}, "spec": spec}

    def validate(*grants):
        tasks = [{"name": "w", "replicas": 2, "template": template}]
        manifest = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job"}
        manifest |= {"metadata": {"name": "m"}, "spec": {"tasks": tasks, "plugins": {"svc": []}}}
        token = shared_server.create_token("bo", grants=grants)
        client = shared_server.client_as(token, warn=lambda _: None)
        return client.validate(oarlock.write("m.json", json.dumps(manifest)), runtime="prod")

    with pytest.raises(api.OarlockError, match="the narrower pod-template will do"):
        validate("secrets")
    assert validate("pod-template")
    container["securityContext"] = {"privileged": True}
    with pytest.raises(api.OarlockError, match=r"0\.securityContext: needs the grant pod-patch"):
        validate("pod-template")


def test_a_subclass_has_its_bases_grants_only_under_the_same_name():
    def check(name):
        runtime = type("Mine", (KubernetesRuntime,), {"name": name})
        options = {name: {"tolerations": [{"key": "a"}]}}
        spec = api.JobSpec(queue="q", roles={"w": {}}, options=options)
        token = Token(id="1", user="ana", role="user", queues=("q",), grants=("runtime.gke",))
        _grants.check_job(_grants.Submitter(token, name, ServerOptions()), spec, [runtime])

    check("kubernetes")
    with pytest.raises(api.InputError, match=r"needs the grant options\.gke"):
        check("gke")
