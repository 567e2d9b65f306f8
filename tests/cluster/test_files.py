"""A framework's files, secret, readiness check and grace period, in real pods."""

import json

import pytest

from scratch import eventually

ODD = "$(HOME) $$ it's caf\u00e9 $"
PLUGIN = f"""
import oarlock

class Pair(oarlock.ReplicatedJob):
    framework = "pair"
    roles = {{
        "head": oarlock.Role(ports=["http"], service=True, grace_period=1),
        "worker": oarlock.Role(),
    }}

    def shares(self, replica):
        return "SHARE" in replica.job.spec.env

    def environment(self, replica, peers):
        return {{"TOKEN": {ODD!r} + replica.secret}} if self.shares(replica) else {{}}

    def replica_files(self, replica):
        files = {{"name": {ODD!r} + replica.name}}
        files["show"] = "#!/bin/sh\\ncat " + replica.file("name")
        if self.shares(replica):
            files["key"] = "#!/bin/sh\\necho " + replica.secret
        return files

    def ready_command(self, replica):
        fetch = "import sys, urllib.request as r; sys.stderr = None; r.urlopen(sys.argv[1])"
        heads = replica.peers["head"] if replica.role == "worker" else ()
        return heads and ["python", "-c", fetch, f"http://{{heads[0].address()}}/ready"]

@oarlock.hookimpl
def oarlock_jobs():
    return [Pair]
"""
# It ignores TERM, and is ready only after it has refused a request.
HEAD = """trap '' TERM; echo "$TOKEN"; cd /tmp; python -m http.server $OARLOCK_PORT 2>requests &
until grep -qs 404 requests; do sleep 0.1; done; echo yes >ready; exec sleep 600"""
WORKER = """id -u; $OARLOCK_FILES_DIR/show; echo; $OARLOCK_FILES_DIR/key; echo "$TOKEN"
python -c 'import os, urllib.request as r
print(r.urlopen("http://%s/ready" % os.environ["OARLOCK_PEERS_HEAD"]).read().decode().strip())'
until [ -e /gate/go ]; do sleep 0.1; done"""


@pytest.fixture
def submit(oarlock, lab, monkeypatch):
    for name, value in oarlock.install("pair", PLUGIN).items():
        monkeypatch.setenv(name, value)

    def submit(roles, *flags, **keys):
        job = {"framework": "pair", "runtime": "prod", "snapshot": False, "roles": roles, **keys}
        return oarlock.submit(oarlock.write("job.json", json.dumps(job)), *flags)

    return submit


def test_replicas_share_a_secret_that_no_other_object_shows(oarlock, lab, submit):
    main = {"name": "main", "securityContext": {"runAsUser": 1000}}
    roles = {"head": {"command": HEAD}, "worker": {"command": WORKER, "replicas": 2}}
    oarlock.folder.chmod(0o755)
    options = {"volumes": [{"path": "/gate", "host_path": str(oarlock.folder)}]}
    options["pod_patch"] = {"spec": {"containers": [main]}}
    keys = {"env": {"SHARE": "1"}, "grace_period": "1h", "options": {"kubernetes": options}}
    job = submit(roles, **keys)
    eventually(lambda: oarlock.log(job).count("yes\n") == 2, 120)
    token = oarlock.log(job, replica="head-0").splitlines()[0]
    secret = token.removeprefix(ODD)
    assert len(bytes.fromhex(secret)) == 32
    for name in ("worker-0", "worker-1"):
        said = oarlock.log(job, replica=name).splitlines()
        assert said == ["1000", ODD + name, secret, token, "yes"]

    dry = submit(roles, "--dry-run", **keys)
    lab.kubectl("apply", "--dry-run=server", "-f", "-", input=dry, kubeconfig=lab.kubeconfig)
    assert (".secret.invalid" in dry, secret in dry) == (True, False)
    assert secret not in json.dumps(lab.get("pods,configmaps,services,events"))
    [stored] = lab.get("secrets")
    assert stored["metadata"]["ownerReferences"][0]["name"] == f"{job}-1"

    oarlock.write("go", "")
    assert lab.wait(job).status == "succeeded"  # long before the job's own grace period is over
    assert lab.leftovers() == []


def test_only_a_job_with_a_secret_needs_permission_for_it(oarlock, lab, submit):
    rules = [
        rule for rule in lab.get("role", "oarlock")["rules"] if rule["resources"] != ["secrets"]
    ]
    lab.kubectl("patch", "role", "oarlock", "-p", json.dumps({"rules": rules}))
    eventually(lambda: "may not create secrets" in oarlock("doctor").stdout)
    roles = {"worker": {"command": "$OARLOCK_FILES_DIR/show"}}
    plain = submit(roles)
    refusal = oarlock("submit", "job.json", "-e", "SHARE=1", status=2).stderr
    assert "needs permission to create, get and delete secrets" in refusal
    assert (lab.wait(plain).status, oarlock.log(plain).strip()) == ("succeeded", f"{ODD}worker-0")
    assert lab.leftovers() == []
