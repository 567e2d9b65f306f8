"""What needs no cluster: names, refusals, manifests and finding the kubeconfig."""

import getpass
import json
import re
import subprocess
import sys
import time
import tomllib
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock import InputError, Job, JobSpec, Pod
from oarlock_kubernetes import _kubeconfig, _merging, _pod_security, _states, dns_label
from oarlock_kubernetes._admission import Admission
from oarlock_kubernetes._followers import LogCopier
from oarlock_kubernetes._logs import LogCopy
from oarlock_kubernetes._manifests import Manifests
from oarlock_kubernetes._names import label_key
from oarlock_kubernetes._options import KubernetesOptions
from oarlock_kubernetes._output_pods import literal

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
CONFIG = '[runtimes.prod]\ntype = "kubernetes"\n'


@pytest.fixture
def render(oarlock):
    def pod(options=None, config="", role=None, **keys):
        oarlock.configure(CONFIG + config)
        job = {"image": "i", "runtime": "prod", "options": {"kubernetes": options or {}}}
        job["roles"] = {"w": {"command": "x", "resources": {"memory": "1Gi"}, **(role or {})}}
        return oarlock.client.dry_run(job | keys)[-1]

    return pod


@quick
@given(st.text(min_size=1, max_size=100))
def test_any_text_gives_a_valid_name_and_key(text):
    assert re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", dns_label(text))
    assert dns_label(text) != dns_label(text + "!")
    name = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
    assert re.fullmatch(rf"([a-z0-9.-]+/)?{name}", label_key(text))


@quick
@given(st.text("$(A) ", max_size=12))
def test_text_survives_the_kubelets_expansion(text):
    expanded = re.sub(r"\$\$|\$\(A\)", lambda m: "$" if m[0] == "$$" else "value", literal(text))
    assert expanded == text


@pytest.mark.parametrize(("timeout", "seconds"), [("8s", 10), ("0.5s", 3)])
def test_the_kubelets_deadline_comes_after_the_hosts(render, timeout, seconds):
    on_claim = render({"output_claim": "c"}, timeout=timeout)["spec"]
    assert (on_claim["activeDeadlineSeconds"], len(on_claim["containers"])) == (seconds, 1)
    held = render(timeout=timeout)["spec"]  # a deadline would end the sidecar, and its files
    assert "activeDeadlineSeconds" not in held
    assert held["containers"][0]["livenessProbe"]["initialDelaySeconds"] == seconds


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({}, {"image": None}, "image: is required on Kubernetes"),
        ({"volume": []}, {}, "options.kubernetes.volume: unknown key; did you mean 'volumes'"),
        ({"volumes": [{"path": "/a", "claim": "c", "secret": "s"}]}, {}, "both claim and secret"),
        ({"limits": {"memory": "1Mi"}}, {}, "limits.memory: must be at least"),
        ({"volumes": [{"path": "/a", "claim": "Bad_Name"}]}, {}, "claim: 'Bad_Name' is not a name"),
        ({"volumes": [{"path": "/a", "sub_path": "x/../.."}]}, {}, "a relative path without .."),
        ({"volumes": [{"path": "/oarlock/code"}]}, {}, "/oarlock is taken"),
        ({"node_selector": {"a b": "c"}}, {}, "'a b' is not a label"),
        ({"pod_patch": {"spec": {"volumes": 3}}}, {}, "spec.volumes: expected a list of tables"),
        (
            {"pod_patch": {"spec": {"containers": [{"name": "main", "resources": {}}]}}},
            {},
            "would hide resources",
        ),
        ({"limits": {"gpu": 1}}, {}, "limits.gpu: must be equal to"),
        ({"pod_patch": {"containers": []}}, {}, "a patch has only metadata and spec"),
        ({"pod_patch": {"spec": {"containers": [{"image": "x"}]}}}, {}, "needs a name"),
        ({"pod_patch": {"spec": {"containers": []}}}, {}, "would remove the replica's container"),
        ({"pod_patch": {"spec": {"initContainers": [{"name": []}]}}}, {}, "0.name: expected text"),
        ({"pod_patch": {"metadata": {"labels": "a"}}}, {}, "metadata.labels: expected a table"),
        ({"secret_env": {"A": {"secret": "s", "key": "k"}}}, {"env": {"A": 1}}, "is also in env"),
    ],
)
def test_refusals(render, options, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        render(options, **keys)


def test_defaults(render):
    pod = render(priority="very-high", snapshot=False)
    assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    assert not {"priorityClassName", "initContainers", "activeDeadlineSeconds"} & pod["spec"].keys()
    assert {"name": "oarlock-shm", "emptyDir": {"medium": "Memory"}} in pod["spec"]["volumes"]
    main, sidecar = pod["spec"]["containers"]
    assert {"name": "OARLOCK_OUTPUT_DIR", "value": "/oarlock/output"} in main["env"]
    assert sidecar["resources"]["requests"] == {"cpu": "0", "memory": "0"}


def test_the_sidecar_keeps_a_pod_guaranteed_and_can_be_patched(render):
    patch = {"spec": {"containers": [{"name": "oarlock-outputs", "image": "small"}]}}
    role = {"resources": {"cpu": 2, "memory": "1Gi"}}
    _, sidecar = render({"limits": {"cpu": 2}, "pod_patch": patch}, role=role)["spec"]["containers"]
    assert (sidecar["image"], sidecar["resources"]["limits"]["cpu"]) == ("small", "100m")
    assert sidecar["resources"]["limits"] == sidecar["resources"]["requests"]


def test_outputs_that_nothing_could_copy_are_refused(render):
    assert render(role={"command": None}, outputs="out")  # the sidecar sees the snapshot
    with pytest.raises(InputError, match="outputs: cannot be copied out of the image's own folder"):
        render(role={"command": None}, outputs="out", snapshot=False)
    with pytest.raises(InputError, match="outputs: cannot be copied to the output_claim"):
        render({"init_image": "i", "output_claim": "c"}, role={"command": ["x"]}, outputs="out")
    roles = {"worker": {"command": "x"}}
    with pytest.raises(InputError, match="outputs: cannot come home from the operator's pods"):
        render(config='operator = "kubeflow"', framework="pytorch", roles=roles, outputs="out")


def test_merging_never_follows_a_link_that_a_pod_made(tmp_path):
    home, outside, first, second = (tmp_path / name for name in ("home", "outside", "0", "1"))
    for folder in (home, outside, first / "earlier", second / "link"):
        folder.mkdir(parents=True)
    for link in (home / "earlier", home / "file", first / "link"):
        link.symlink_to(outside)
    for path in (first / "earlier/a", first / "file", second / "link/b"):
        path.write_text("x")
    merge = _merging.choose([_merging.Layer(p.name, ".", p) for p in (first, second)], home)
    for _ in range(2):
        _merging.move(merge.sources, home)
    assert ([*outside.iterdir()], merge.clashes) == ([], ["link"])
    assert [(home / name).read_text() for name in ("earlier/a", "file")] == ["x", "x"]


def test_the_users_own_shm_and_the_images_own_command_are_left_alone(render):
    pod = render({"volumes": [{"path": "/dev/shm", "host_path": "/x"}]}, role={"command": None})
    assert "oarlock-shm" not in json.dumps(pod)
    assert "command" not in pod["spec"]["containers"][0]


def test_what_needs_the_supervisor_is_left_out_or_refused_without_it(render):
    assert "sitecustomize" in json.dumps(render())
    for options, command in (({}, None), ({"init_image": "i"}, ["x"])):
        assert "sitecustomize" not in json.dumps(render(options, role={"command": command}))
        with pytest.raises(InputError, match="warn_signal: cannot be used, as w runs with no"):
            render(options, role={"command": command}, warn_signal="USR1")


def test_usage_shares_the_termination_log_with_reports():
    def pod(message):
        ended = {"exitCode": 1, "reason": "Other", "message": message}
        state = {"name": "main", "state": {"terminated": ended}}
        return {"metadata": {}, "status": {"containerStatuses": [state]}}

    measured, blank = pod("oarlock-usage: 1500000   2048  \nsaid\n"), pod("oarlock-usage:    \n")
    assert (_states.usage(measured), _states.report(measured)) == ((1.5, 2048), "said\n")
    assert _states.replica_state(measured, "w", 0).reason == "said\n"
    assert (_states.usage(blank), _states.report(blank)) == (None, "")


def test_a_log_that_nobody_follows_is_neither_fetched_nor_called_silent(tmp_path):
    log = LogCopy(tmp_path, "pod", 1 << 20)
    log.mark("started")
    before = time.time()
    assert LogCopier().last_output_at(pytest.fail, [log], None) >= before
    with log.writing():  # as another process's follower does
        assert LogCopier().last_output_at(pytest.fail, [log], None) is None


def test_options_add_up_and_one_claim_is_one_volume(render):
    pod = render(
        {"node_selector": {"a": "job", "b": "job"}, "volumes": [{"path": "/d", "claim": "c"}]},
        'output_claim = "c"\npods = { pull_secrets = ["all"], node_selector = { c = "all" } }',
        {"options": {"kubernetes": {"node_selector": {"b": "role"}, "pull_secrets": ["own"]}}},
    )
    assert pod["spec"]["nodeSelector"] == {"a": "job", "b": "role", "c": "all"}
    assert pod["spec"]["imagePullSecrets"] == [{"name": "all"}, {"name": "own"}]
    assert json.dumps(pod).count("claimName") == 1


def test_a_limit_of_zero_is_none_and_a_patch_adds_tolerations(render):
    patch = {"spec": {"tolerations": [{"key": "b"}]}}
    pod = render({"limits": {"memory": 0}, "tolerations": [{"key": "a"}], "pod_patch": patch})
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {}
    lost = ["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"]
    assert [toleration["key"] for toleration in pod["spec"]["tolerations"]] == [*lost, "a", "b"]


def test_neither_a_patch_nor_a_label_can_hide_a_pod_from_its_home(render):
    patch = {"metadata": {"name": "x", "labels": {"oarlock/home": "x"}}}
    pod = render(
        {"pod_patch": patch | {"spec": {"restartPolicy": "Always"}}}, labels={"oarlock/job": "x"}
    )
    assert "x" not in (pod["metadata"]["name"], *pod["metadata"]["labels"].values())
    assert pod["spec"]["restartPolicy"] == "Never"


def test_a_patch_cannot_pass_a_pod_off_as_another_users(render):
    pod = render({"pod_patch": {"metadata": {"annotations": {"oarlock/user": "other"}}}})
    assert pod["metadata"]["annotations"]["oarlock/user"] == getpass.getuser()


def test_a_runtimes_own_patch_is_checked_too(render):
    with pytest.raises(InputError, match=r"prod\.pods\.pod_patch\.spec\.volumes: expected a list"):
        render(config="pods.pod_patch.spec.volumes = 3")


@pytest.mark.parametrize(
    ("priority", "expected"), [(-1, None), (0, "usual"), ("very-high", "urgent")]
)
def test_priority_classes(render, priority, expected):
    pod = render(config="priority_classes = { urgent = 100, usual = 0 }", priority=priority)
    assert pod["spec"].get("priorityClassName") == expected


@pytest.fixture
def job(tmp_path):
    spec = JobSpec(roles={"w": {"command": "x", "replicas": 3}}, image="i", grace_period=30)
    return Job(id="j", spec=spec, attempt=1, sizes={"w": 3}, folder=tmp_path)


def manifests(job):
    return Manifests(KubernetesOptions(), "home", None, job)


@pytest.mark.parametrize(("own", "seconds"), [(None, 30), (2.5, 3), (0, 1)])
def test_a_pods_own_grace_period_replaces_the_jobs(job, own, seconds):
    pod = Pod(role="w", index=0, command=("x",), env={}, grace_period=own)
    assert manifests(job).pod(pod, 0)["spec"]["terminationGracePeriodSeconds"] == seconds


def test_pods_with_equal_files_share_a_config_map(job):
    pod = Pod(role="w", index=0, command=("x",), env={})
    pods = [replace(pod, index=n, files={"f": text}) for n, text in enumerate("aab")]
    assert [made["data"] for made in manifests(job).files(pods)] == [{"f": "a"}, {"f": "b"}]


def test_a_variable_can_refer_to_one_that_holds_the_secret(job):
    secret = job.placeholder("secret")
    env = {"MINE": f"is {secret}", "TOKEN": secret}
    pod = Pod(role="w", index=0, command=("x",), env=env, written_env={"MINE": "is $(TOKEN)"})
    *_, token, mine = manifests(job).pod(pod, 0)["spec"]["containers"][0]["env"]
    assert mine == {"name": "MINE", "value": "is $(TOKEN)"}
    key = token["valueFrom"]["secretKeyRef"]["key"]
    assert manifests(job).secret([pod], "value")["stringData"] == {key: "value"}


def kubeconfig(path, name):
    contexts = [{"name": name, "context": {"cluster": name, "namespace": f"{name}-space"}}]
    clusters = [{"name": name, "cluster": {"server": f"https://127.0.0.1:1/{name}"}}]
    path.write_text(
        json.dumps({"current-context": name, "contexts": contexts, "clusters": clusters})
    )
    return str(path)


def test_the_kubeconfig_is_found_as_kubectl_finds_it(tmp_path, monkeypatch):
    def resolve(**options):
        return _kubeconfig.resolve(KubernetesOptions(**options), tmp_path)

    files = [kubeconfig(tmp_path / name, name) for name in "ab"]
    monkeypatch.setenv("KUBECONFIG", ":".join([str(tmp_path / "absent"), *files]))
    assert (resolve().context, resolve().namespace) == ("a", "a-space")
    assert resolve(context="b", namespace="n").namespace == "n"
    assert resolve(kubeconfig="b").kubeconfig == files[1]
    with pytest.raises(InputError, match="has no context 'c'; set context to one of: a, b"):
        resolve(context="c")
    (tmp_path / "bad").write_text("token: [s3cret")
    with pytest.raises(InputError, match=r"bad is not a valid kubeconfig; try it with kubectl$"):
        resolve(kubeconfig="bad")


def test_submitting_without_a_kubeconfig_is_refused(oarlock):
    oarlock.configure(CONFIG)
    refusal = oarlock("submit", "--runtime", "prod", "--image", "i", "--", "x", status=2).stderr
    assert "there is no kubeconfig at" in refusal


def test_loading_the_plugin_imports_only_what_describes_it():
    script = "import sys, oarlock_kubernetes as k; k.oarlock_runtimes(); print(*sys.modules)"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    loaded = set(re.findall(r"oarlock_kubernetes\._(\w+)", said))
    assert loaded == {
        "cluster",
        "grants",
        "lazy",
        "names",
        "options",
        "patch_grants",
        "patches",
        "runtime",
    }


def test_local_commands_never_import_the_client(oarlock):
    oarlock.configure(f'{CONFIG}gang_scheduler = "volcano"\n[queues.far]\nruntime = "prod"')
    for args in (["run", "--", "true"], ["list"], ["queue", "list"], ["nodes"], ["plugins"]):
        command = [sys.executable, "-X", "importtime", "-m", "oarlock", *args]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert re.search(r"\| +click\b", report)
        assert not re.search(r"\| +(kubernetes|urllib3)\b", report)
    assert not re.search(r"\| +kubernetes\b", (oarlock.home / "driver.log").read_text())


def hidden(pod):
    """The containers that are kept from GPUs."""
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    void = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    return {container["name"] for container in containers if void in container.get("env", ())}


def patched(**spec):
    return {"pod_patch": {"spec": spec}}


CLAIMS = patched(
    resourceClaims=[{"name": "g", "resourceClaimTemplateName": "t"}],
    containers=[{"name": "main", "resources": {"claims": [{"name": "g"}]}}],
)
ALL_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}


@pytest.mark.parametrize(
    ("keys", "is_hidden"),
    [
        ({}, True),
        ({"role": {"resources": {"rdma/hca": 1, "hugepages-2Mi": "2Mi"}}}, True),
        ({"options": patched(containers=[{"name": "monitor", "image": "m"}])}, True),
        ({"role": {"resources": {"gpu": 1}}}, False),
        ({"role": {"resources": {"gpu": 1}}, "config": 'gpu_resource = "amd.com/gpu"'}, False),
        ({"role": {"resources": {"nvidia.com/mig-1g.5gb": 1}}}, False),
        ({"annotations": {"gpu-fraction": "0.5"}}, False),
        ({"options": CLAIMS}, False),
        ({"env": {"NVIDIA_VISIBLE_DEVICES": "all"}}, False),
        ({"options": patched(containers=[{"name": "main", "env": [ALL_GPUS]}])}, False),
    ],
)
def test_only_a_container_that_asks_for_gpus_sees_any(render, keys, is_hidden):
    assert hidden(render(**keys)) == {"oarlock-init", "oarlock-outputs", *["main"] * is_hidden}


def test_autoscalers_leave_pods_alone_unless_the_job_says_otherwise(render):
    keys = ("karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict")
    assert [*map(render()["metadata"]["annotations"].get, keys)] == ["true", "false"]
    patch = {"pod_patch": {"metadata": {"annotations": {keys[1]: None}}}}
    pod = render(patch, annotations={keys[0]: "false"})
    assert [*map(pod["metadata"]["annotations"].get, keys)] == ["false", None]


@pytest.mark.parametrize(
    ("spec", "policy"),
    [
        ({}, None),
        ({"hostNetwork": True}, "ClusterFirstWithHostNet"),
        ({"hostNetwork": True, "dnsPolicy": "ClusterFirst"}, "ClusterFirstWithHostNet"),
        ({"hostNetwork": True, "dnsPolicy": "None"}, "None"),
    ],
)
def test_a_pod_on_its_nodes_network_uses_the_clusters_dns(render, spec, policy):
    assert render(patched(**spec))["spec"].get("dnsPolicy") == policy


def test_a_gang_that_needs_more_ports_than_a_node_has_is_refused(render):
    role = {"replicas": 1000, "ports": [f"p{n}" for n in range(10)]}
    with pytest.raises(InputError, match="roles: need 10000 ports with hostNetwork"):
        render(patched(hostNetwork=True), role=role)


@pytest.mark.parametrize(
    ("config", "own_claim", "image"),
    [("", False, None), ("", True, "i"), ('image = "i"', False, "i")],
)
def test_only_an_image_that_may_see_the_whole_claim_is_given_it(render, config, own_claim, image):
    options = patched(securityContext={"runAsNonRoot": True})
    options |= {"output_claim": "c"} if own_claim else {}
    pod = render(options, config := f'output_claim = "c"\n{config}', snapshot=False)
    spec = JobSpec(roles={"w": {"command": "x"}}, options={"kubernetes": options})
    fitted = Admission(KubernetesOptions(**tomllib.loads(config)), spec).fitted(pod)["spec"]
    assert [init["image"] for init in fitted["initContainers"]] == [image] * bool(image)
    assert '"runAsUser": 0' not in json.dumps(fitted)
    assert "fsGroup" not in fitted["securityContext"]


def test_restricting_a_pod_keeps_what_its_user_has_chosen(render):
    own = {"runAsNonRoot": True, "capabilities": {"add": ["NET_BIND_SERVICE"]}}
    containers = [{"name": "main", "securityContext": own}, {"name": "other", "image": "o"}]
    spec = _pod_security.restricted(render(patched(containers=containers))["spec"])
    every = [*spec["initContainers"], *spec["containers"]]
    users = {one["name"]: one["securityContext"].get("runAsUser") for one in every}
    assert users == {"oarlock-init": None, "main": None, "other": 65534, "oarlock-outputs": None}
    main = spec["containers"][0]
    assert main["securityContext"]["capabilities"] == {"drop": ["ALL"], **own["capabilities"]}
    assert "HOME" not in [variable["name"] for variable in main["env"]]


@pytest.mark.parametrize(("image", "as_root"), [("site", True), ("mine", False)])
def test_only_the_runtimes_image_is_root_against_its_security_context(render, image, as_root):
    config = 'image = "site"\noutput_claim = "c"\npods.pod_patch.spec.securityContext.runAsUser = 7'
    options = KubernetesOptions.model_validate(tomllib.loads(config))
    spec = JobSpec.model_validate({"roles": {"w": {"command": "x"}}})
    pod = Admission(options, spec).fitted(render(config=config, image=image))
    users = [c.get("securityContext", {}).get("runAsUser") for c in pod["spec"]["initContainers"]]
    assert (0 in users) == as_root
