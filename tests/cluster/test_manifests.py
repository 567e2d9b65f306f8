"""Manifests as pods, on a cluster that has no operator."""

import json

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


@pytest.mark.parametrize("name", ["pytorchjob.yaml", "paddlejob.yaml"])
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
