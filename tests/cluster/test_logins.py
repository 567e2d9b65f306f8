"""Whose credentials a job uses, how they are renewed, and the ways to the API server."""

import json

import pexpect
import pytest

from lab import kubectl
from logins import Tunnel, plugin, runs
from scratch import BIN, alive, eventually
from serving import Server

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not work|webhook|gang scheduler)")
GATED = "until [ -e /tmp/go ]; do sleep 0.05; done"


def account(lab, name):
    """The token of another account with the shipped permissions."""
    lab.kubectl("create", "serviceaccount", name)
    subject = f"--serviceaccount={lab.namespace}:{name}"
    lab.kubectl("create", "rolebinding", name, "--role=oarlock", subject)
    return lab.kubectl("create", "token", name).strip()


def admission(lab, kind, name, **keys):
    version = "admissionregistration.k8s.io/v1"
    lab.create(kind, name, version, cluster_wide=True, **keys)


def only_here(lab, *resources, operations=("CREATE",)):
    selector = {"matchLabels": {"kubernetes.io/metadata.name": lab.namespace}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": operations}
    return selector, [rule | {"resources": resources}]


def require(lab, expression, *resources):
    """Refuse pods, and ways into them, unless the request meets it."""
    selector, rules = only_here(lab, *resources, operations=("CREATE", "CONNECT"))
    spec = {"matchConstraints": {"namespaceSelector": selector, "resourceRules": rules}}
    spec["validations"] = [{"expression": expression, "message": "the wrong user"}]
    admission(lab, "ValidatingAdmissionPolicy", lab.namespace, spec=spec)
    binding = {"policyName": lab.namespace, "validationActions": ["Deny"]}
    admission(lab, "ValidatingAdmissionPolicyBinding", lab.namespace, spec=binding)
    until_pods_are_refused(lab)


def until_pods_are_refused(lab):
    eventually(lambda: lab.kubectl("get", "serviceaccount", "default", check=False))
    trial = ["run", "trial", "--image=x", "--env=WHO=x", "--dry-run=server"]
    eventually(lambda: not lab.kubectl(*trial, check=False))


def submit(lab, script, *flags, **env):
    return lab.oarlock.submit("--runtime", "prod", *flags, "--", "sh", "-c", script, env=env)


def test_each_job_acts_as_the_profile_that_submitted_it(oarlock, lab, tmp_path):
    for name in ("ann", "bob"):
        (tmp_path / name).write_text(account(lab, name))
        subject = f"--serviceaccount={lab.namespace}:{name}"
        role = "--clusterrole=oarlock-nodes"  # so that placement is used
        kubectl("create", "clusterrolebinding", f"{lab.namespace}-{name}", role, subject)
    lab.write_kubeconfig(user=plugin(tmp_path, "TOKEN=$(cat $AWS_PROFILE)"))
    owner = "e.name == 'WHO' && request.userInfo.username.endsWith(':' + e.value)"
    require(
        lab, f"object.spec.containers.exists(c, has(c.env) && c.env.exists(e, {owner}))", "pods"
    )

    first = submit(lab, GATED, "-e", "WHO=ann", AWS_PROFILE="ann")
    oarlock.until(first, "running")
    controller = oarlock.controller()
    second = submit(lab, "echo a >$OARLOCK_OUTPUT_DIR/a", "-e", "WHO=bob", AWS_PROFILE="bob")
    assert lab.wait(second).status == "succeeded"
    again = oarlock("rerun", "--resume", second, env={"AWS_PROFILE": "bob", "NEW": "shell"})
    assert lab.wait(again.stdout.strip()).status == "succeeded"
    assert oarlock.controller() == controller
    oarlock("exec", first, "--", "touch", "/tmp/go", status=None)  # with no profile at all
    assert lab.wait(first).status == "succeeded"


def test_an_expired_login_says_how_to_renew_it_and_a_new_shell_does(oarlock, lab, tmp_path):
    lab.write_kubeconfig(user=plugin(tmp_path, "TOKEN=$AWS_SESSION_TOKEN"))
    lab.configure('watch_timeout = "2s"')
    old = account(lab, "old")
    job = submit(lab, GATED, AWS_PROFILE="dev", AWS_SESSION_TOKEN=old)
    oarlock.until(job, "running")
    lab.kubectl("delete", "serviceaccount", "old")
    said = lab.says(job, "the login of context lab does not work (the cluster refuses it)")
    assert said.endswith("run `oarlock doctor` in that terminal with AWS_PROFILE=dev")
    assert "`oarlock doctor`" in oarlock("exec", job, "--", "true", status=None).stderr

    controller = oarlock.controller()
    oarlock("doctor", env={"AWS_PROFILE": "dev", "AWS_SESSION_TOKEN": lab.token}, status=None)
    eventually(lambda: "login" not in oarlock.client.status(job).reason)
    assert oarlock.controller() == controller
    oarlock("exec", job, "--", "touch", "/tmp/go", status=None)
    info = lab.wait(job)
    assert (info.status, info.attempt) == ("succeeded", 1)
    for path in oarlock.home.rglob("*"):
        if path.is_file() and path.parent.name != "kubernetes-logins":
            assert not any(token.encode() in path.read_bytes() for token in (old, lab.token)), path


def test_a_prompt_is_answered_in_the_command_and_never_holds_the_controller(oarlock, lab, tmp_path):
    (tmp_path / "token").write_text(lab.token)
    script = "printf 'File: ' >&2; read name || exec sleep 600; TOKEN=$(cat $name)"
    lab.write_kubeconfig(user=plugin(tmp_path, script))
    lab.configure('request_timeout = "4s"\ngang_scheduler = "none"')

    def answering(*args):
        with pexpect.spawn(str(BIN / "oarlock"), [*args], timeout=120) as terminal:
            terminal.expect("File: ")
            terminal.sendline("token")
            return terminal.read().decode()

    assert "trained" in answering("run", "--runtime", "prod", "--", "echo", "trained")
    assert len(runs(tmp_path)) == 1

    job = submit(lab, "true", AWS_PROFILE="unattended")
    lab.says(job, "cloud-login gave no answer in 4 seconds: File:")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_PROFILE", "unattended")
        answering("doctor")
    assert lab.wait(job).status == "succeeded"
    eventually(lambda: not any(map(alive, runs(tmp_path))))


def test_through_a_server_its_own_login_applies(oarlock, lab, tmp_path):
    lab.write_kubeconfig(user=plugin(tmp_path))
    server = Server(oarlock).start(env={"TOKEN": lab.token})
    try:
        job = submit(lab, "true", TOKEN="the-clients-own", **server.env)
        assert server.client.wait(job, timeout=200).status == "succeeded"
        assert lab.token not in oarlock("status", job, "--json", env=server.env).stdout
    finally:
        server.close()
    saved = [path.read_text() for path in oarlock.home.glob("*/kubernetes-logins/*")]
    assert [json.loads(text)["env"]["TOKEN"] for text in saved] == [lab.token]


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_job_runs_as_the_impersonated_user_through_a_proxy(oarlock, lab, scheme):
    """The token's own account may only impersonate, so a request without `as` would fail."""
    lab.kubectl("create", "serviceaccount", "proxy")
    everyone = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["impersonate"]}
    version = "rbac.authorization.k8s.io/v1"
    lab.create("ClusterRole", lab.namespace, version, cluster_wide=True, rules=[everyone])
    subject = f"--serviceaccount={lab.namespace}:proxy"
    kubectl("create", "clusterrolebinding", lab.namespace, "--clusterrole", lab.namespace, subject)
    lab.kubectl("create", "rolebinding", "team", "--role=oarlock", "--group=trainers")
    checks = ["username == 'zoë'", "uid == '7'", "extra['acme.com/team'] == ['a', 'b']"]
    require(lab, " && ".join(f"request.userInfo.{c}" for c in checks), "pods", "pods/exec")
    user = {"token": lab.kubectl("create", "token", "proxy").strip(), "as": "zoë", "as-uid": "7"}
    user |= {"as-groups": ["staff", "trainers"], "as-user-extra": {"acme.com/team": ["a", "b"]}}
    lab.write_kubeconfig(port=1, user=user)
    with Tunnel(6443) as tunnel:
        config = json.loads(lab.kubeconfig.read_text())
        config["clusters"][0]["cluster"]["proxy-url"] = tunnel.url(scheme)
        lab.kubeconfig.write_text(json.dumps(config))
        job = submit(lab, f"echo begun; {GATED}; mv /tmp/go $OARLOCK_OUTPUT_DIR")
        oarlock.until(job, "running")
        oarlock(
            "exec",
            job,
            "--",
            "sh",
            "-c",
            "cat >/tmp/a; mv /tmp/a /tmp/go",
            input="sent",
            status=None,
        )
        assert lab.wait(job).status == "succeeded"
        assert oarlock.log(job) == "begun\n"
    assert (oarlock.home / "jobs" / job / "output/go").read_text() == "sent"


def test_a_webhook_that_is_down_is_named_and_waited_for(oarlock, lab):
    selector, rules = only_here(lab, "pods")
    hook = {"name": "policy.example.test", "namespaceSelector": selector, "rules": rules}
    hook |= {"clientConfig": {"url": "https://127.0.0.1:1"}, "sideEffects": "None"}
    hook |= {"admissionReviewVersions": ["v1"], "failurePolicy": "Fail"}
    admission(lab, "ValidatingWebhookConfiguration", lab.namespace, webhooks=[hook])
    until_pods_are_refused(lab)
    job = lab.submit("true", 2)
    said = lab.says(job, "the cluster's admission webhook policy.example.test is down")
    assert "connection refused" in said
    assert "unreachable" not in said
    kubectl("delete", "ValidatingWebhookConfiguration", lab.namespace)
    info = lab.wait(job)
    assert (info.status, info.attempt) == ("succeeded", 1)
