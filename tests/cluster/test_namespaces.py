"""Namespaces with Pod Security, limit ranges, quotas and webhooks, and pods on a node's network."""

import json
import os
import re
import socket
from contextlib import closing

import pytest

import kueue
import namespaces
from namespaces import enforce, limit_range, quota, webhook
from oarlock import InputError, Job, JobSpec, Pod, Resources, RuntimeContext, UnavailableError
from scratch import eventually

pytestmark = pytest.mark.filterwarnings("ignore:the namespace")
URGENT = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["up"]}]}
# They are stored, and so have passed admission, but no node spends time on them.
UNSCHEDULED = 'pods.pod_patch.spec.schedulerName = "nobody"'


def patch(**spec):
    return {"kubernetes": {"pod_patch": {"spec": spec}}}


def main(**keys):
    return patch(containers=[{"name": "main", **keys}])


def pods(lab, job, count=1):
    def found():
        status = lab.oarlock.client.status(job)
        assert status.status != "failed", status.reason
        return len(made := lab.get("pods", "-l", f"oarlock/job={job}")) == count and made

    return eventually(found)


def amounts(pod, container=0):
    resources = pod["spec"]["containers"][container]["resources"]
    return resources.get("requests", {}), resources.get("limits", {})


def doctor(oarlock, name):
    checks = {check.name: check for check in oarlock.client.doctor()}
    return checks.get(f"runtime prod: {name}")


def succeeded(lab, job):
    info = lab.wait(job)
    assert info.status == "succeeded", (info.reason, lab.oarlock.log(job))
    return lab.oarlock.log(job)


def test_a_root_image_runs_where_pod_security_is_restricted(oarlock, lab):
    enforce(lab, "restricted")
    check = doctor(oarlock, "admission")
    assert (check.ok, "pods run as user 65534" in check.detail) == (True, True)
    (oarlock.folder / "pkg").mkdir()
    oarlock.write("pkg/kept", "")
    command = "touch ~/cache pkg/new && id -u | tee $OARLOCK_OUTPUT_DIR/$OARLOCK_INDEX"
    with pytest.warns(UserWarning, match="forbids root, so pods run as user 65534"):
        gang = lab.submit(command, 2)
    own = lab.submit("touch pkg/new && id -u", options=main(securityContext={"runAsUser": 1000}))
    assert (succeeded(lab, gang), succeeded(lab, own)) == ("65534\n" * 2, "1000\n")
    assert sorted(p.name for p in (oarlock.home / "jobs" / gang / "output").iterdir()) == ["0", "1"]
    with pytest.raises(InputError, match=r'violates PodSecurity "restricted.*runAsUser=0'):
        lab.submit("true", options=main(securityContext={"runAsUser": 0}))


def test_pods_are_left_alone_where_less_is_demanded(oarlock, lab):
    lab.configure(UNSCHEDULED)
    enforce(lab, "baseline")
    lab.kubectl("label", "namespace", lab.namespace, "pod-security.kubernetes.io/warn=restricted")
    [pod] = pods(lab, lab.submit("true", role={"resources": {"cpu": 1}}))
    assert "runAs" not in json.dumps(pod["spec"])
    assert amounts(pod) == ({"cpu": "1"}, {})
    assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    assert doctor(oarlock, "admission")[1:] == (True, "a dry run of a job is accepted")
    with pytest.raises(InputError, match=r'violates PodSecurity "baseline.*hostPath'):
        lab.submit("true", options={"kubernetes": {"volumes": [{"path": "/h", "host_path": "/h"}]}})
    assert len(oarlock.client.list()) == 1


def test_a_non_root_image_writes_to_its_code_and_to_a_claim_that_root_owns(oarlock, lab):
    image, claim = namespaces.non_root_image(lab), lab.claim()
    claim.chmod(0o755)
    (claim / "data").touch()
    before = (claim / "data").stat()
    (oarlock.folder / "pkg").mkdir()
    oarlock.write("pkg/old", "")
    command = "touch pkg/new pkg/old $OARLOCK_OUTPUT_DIR/a && echo $(id -u) $NVIDIA_VISIBLE_DEVICES"
    options = {"kubernetes": {"output_claim": "outputs", "init_image": lab.image}}
    on_claim = lab.submit(command, image=image, options=options)
    at_home = lab.submit(command, role={"resources": {"gpu": 1}}, image=image)
    assert succeeded(lab, on_claim) == f"{namespaces.IMAGE_USER} void\n"
    assert succeeded(lab, at_home) == f"{namespaces.IMAGE_USER} all\n"  # the device plugin's to set
    assert (claim / on_claim / "a").stat().st_uid == namespaces.IMAGE_USER
    assert ((claim / "data").stat(), claim.stat().st_mode & 0o7777) == (before, 0o755)


def test_without_root_the_jobs_user_makes_its_folder_and_a_reader_finds_it(oarlock, lab):
    enforce(lab, "restricted")
    limit_range(lab, {"min": {"cpu": "10m"}, "maxLimitRequestRatio": {"memory": "2"}})
    claim = lab.claim()
    claim.chmod(0o755)
    os.chown(claim, 65534, 65534)
    lab.configure('output_claim = "outputs"')
    job = lab.submit("umask 077; echo saved >$OARLOCK_OUTPUT_DIR/a", snapshot=False)
    other = lab.submit("true", snapshot=False, options=main(securityContext={"runAsUser": 1000}))
    assert succeeded(lab, job) == ""
    oarlock("cp", f"{job}:a", ".")
    assert (oarlock.folder / "a").read_text() == "saved\n"
    assert "user 1000 cannot write to the job's folder on the output_claim" in succeeded(lab, other)


def test_a_gang_runs_under_a_low_default_limit_and_a_quota_on_limits(lab):
    limit_range(lab, {"default": {"cpu": "50m"}})
    quota(lab, {"limits.cpu": "200m", "requests.memory": "1Gi"})
    assert succeeded(lab, lab.submit("echo ran", 2, {"resources": {"cpu": "100m"}})) == "ran\n" * 2


@pytest.mark.parametrize(
    ("ranges", "hard", "asked", "requests", "limits"),
    [
        ([{"default": {"cpu": 1, "memory": "1Gi"}}], {}, {"cpu": 2}, ("2", "1Gi"), ("2", "1Gi")),
        ([], {"limits.cpu": 9, "limits.memory": "9Gi"}, {"cpu": 2}, ("2", "256Mi"), ("2", "1Gi")),
        ([], {"cpu": 9, "requests.memory": "9Gi"}, {}, ("100m", "256Mi"), (None, None)),
        ([{"min": {"cpu": 2, "memory": "1Gi"}}], {}, {"cpu": 1}, ("2", "1Gi"), (None, None)),
        (
            [{"max": {"cpu": 8}, "maxLimitRequestRatio": {"cpu": 2, "memory": 2}}],
            *({}, {"cpu": 2}, ("2", "1Gi"), ("2", "1Gi")),
        ),
        ([{"type": "Pod", "min": {"cpu": 3}}], {}, {}, ("3", None), ("3", None)),
        (
            [{"max": {"cpu": 8}}, {"type": "Pod", "max": {"cpu": 4}}],
            *({}, {"cpu": 2}, ("2", None), ("2", None)),
        ),
    ],
    ids=["default", "limits", "requests", "minimum", "ratio", "pod-minimum", "pod-maximum"],
)
def test_pods_get_the_amounts_that_are_demanded(lab, ranges, hard, asked, requests, limits):
    lab.configure(UNSCHEDULED)
    if ranges:
        limit_range(lab, *ranges)
    else:
        quota(lab, hard)
    for pod in pods(lab, lab.submit("true", 3, {"resources": asked}), 3):
        assert [(t.get("cpu"), t.get("memory")) for t in amounts(pod)] == [requests, limits]


@pytest.mark.parametrize("readable", [False, True])
def test_a_gang_larger_than_the_quota_is_refused_and_one_that_must_wait_is_not(
    oarlock, lab, readable
):
    lab.configure(UNSCHEDULED)
    namespaces.quotas_readable(lab, readable)
    quota(lab, {"requests.nvidia.com/gpu": 4, "pods": 4})
    quota(lab, {"requests.nvidia.com/gpu": 0, "pods": 0}, "other", scopeSelector=URGENT)
    gpu = {"resources": {"gpu": 2}}
    roles = {"a": {"command": "true", **gpu}, "b": {"command": "true", "replicas": 2, **gpu}}
    needs = "needs requests.nvidia.com/gpu=6, and the quota team allows requests.nvidia.com/gpu=4"
    with pytest.raises(InputError, match=needs):
        lab.submit("", roles=roles)
    if readable:
        with pytest.raises(InputError, match="needs pods=5, and the quota team allows pods=4"):
            lab.submit("true", 5)
    else:  # a dry run cannot count pods
        lab.says(job := lab.submit("true", 5), "needs pods=5, and the quota team allows pods=4")
        oarlock("stop", job)
    assert lab.submit("true", 3, {"min_replicas": 2, "max_replicas": 3, **gpu}, suspend=True)
    pods(lab, first := lab.submit("true", 2, gpu), 2)
    with pytest.raises(InputError, match=needs):
        lab.submit("true", 3, gpu)
    lab.says(second := lab.submit("true", 1, gpu), "the namespace's quota is full")
    oarlock("stop", first)
    assert pods(lab, second)


def test_what_no_pod_could_meet_is_refused_and_doctor_shows_it(oarlock, lab):
    limit_range(lab, {"max": {"cpu": 2}})
    with pytest.raises(InputError, match="maximum cpu usage per Container is 2, but limit is 4"):
        lab.submit("true", role={"resources": {"cpu": 4}})
    with pytest.raises(InputError, match='serviceaccount "nobody" not found'):
        lab.submit("true", options={"kubernetes": {"service_account": "nobody"}})
    quota(lab, {"services": 0})
    check = doctor(oarlock, "admission")
    assert (check.ok, "the quota team allows services=0" in check.detail) == (False, True)
    assert "allows services=0" in oarlock("submit", "--runtime=prod", "--", "x", status=2).stderr
    oarlock("submit", "--runtime=prod", "--dry-run", "--", "x")
    assert (oarlock.client.list(), lab.leftovers()) == ([], [])


def test_a_policy_is_met_where_it_can_be_and_asked_once_for_a_sweep(oarlock, lab):
    def judge(pod):
        if "team" not in pod["metadata"].get("labels", {}):
            return "every pod needs a team"
        if not pod["metadata"].get("ownerReferences"):
            return "no bare pods"
        if "karpenter.sh/do-not-disrupt" in pod["metadata"]["annotations"]:
            return "karpenter.sh/do-not-disrupt is for administrators"
        return '"runAsUser": 0' in json.dumps(pod) and "no root here"

    lab.configure(f'output_claim = "outputs"\n{UNSCHEDULED}')
    with webhook(lab, judge) as seen:
        check = doctor(oarlock, "admission")
        assert (check.ok, "every pod needs a team" in check.detail) == (False, True)
        with pytest.raises(InputError, match=r'"policy.example.com" denied .*needs a team'):
            lab.submit("true")
        seen.clear()
        points = {"grid": {"n": [*range(200)]}}
        job = {"runtime": "prod", "labels": {"team": "a"}, "suspend": True, "sweep": points}
        file = oarlock.write("j.json", json.dumps(job | {"roles": {"w": {"command": "echo {n}"}}}))
        oarlock("validate", file)
        assert not seen
        oarlock("submit", file)
        assert [request["dryRun"] for request in seen] == [True] * 3
        assert pods(lab, lab.submit("true", labels={"team": "a"}))
    check = doctor(oarlock, "admission")
    assert (check.ok, "policy.example.com" in check.detail) == (False, True)
    assert lab.submit("true", suspend=True)  # a webhook that is down may come back


def test_a_gang_that_kueue_would_admit_pod_by_pod_is_refused(oarlock, lab):
    def as_kueue(pod):
        labels = {"kueue.x-k8s.io/queue-name": "default", "kueue.x-k8s.io/managed": "true"}
        gates = [{"name": "kueue.x-k8s.io/admission"}]
        labels |= pod["metadata"].get("labels", {})
        return {"/metadata/labels": labels, "/spec/schedulingGates": gates}

    earlier = lab.submit("true", 3, suspend=True)
    cause = 'admits each pod alone to the LocalQueue default.*set gang_scheduler = "kueue"'
    with webhook(lab, as_kueue) as seen:
        with pytest.raises(InputError, match=cause):
            lab.submit("true", 2)
        assert 'gangs need gang_scheduler = "kueue"' in doctor(oarlock, "admission").detail
        oarlock("resume", earlier)
        assert re.search(cause, lab.wait(earlier).reason)
        assert [request["dryRun"] for request in seen].count(False) == 1
        assert pods(lab, lab.submit("true"))


def test_kueues_own_webhook_is_recognised_and_lets_a_single_pod_through(oarlock, lab):
    earlier = lab.submit("true", 3, suspend=True)
    with kueue.kueue_crds(), kueue.running_manager(lab):
        lab.create("LocalQueue", "default", kueue.API, spec={"clusterQueue": "none"})
        try:
            eventually(lambda: "kueue.x-k8s.io/managed" in namespaces.try_pod(lab))
            with pytest.raises(InputError, match="admits each pod alone to the LocalQueue default"):
                lab.submit("true", 2)
            oarlock("resume", earlier)
            assert "admits each pod alone" in lab.wait(earlier).reason
            assert pods(lab, lab.submit("true"))[0]["spec"]["schedulingGates"]
        finally:  # while the manager can still take its finalizers off
            oarlock.close()
            lab.kubectl("delete", "workloads,localqueues", "--all", "--timeout=60s")
        eventually(lambda: not lab.get("pods"))


def test_a_silent_cluster_does_not_hold_up_a_submission(oarlock, lab):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        lab.write_kubeconfig(port=silent.getsockname()[1])
        lab.configure('gang_scheduler = "none"\nrequest_timeout = "10m"')
        file = oarlock.write("j.toml", 'runtime = "prod"\nsuspend = true\nroles.w.command = "x"')
        assert len(oarlock("submit", *[file] * 30, timeout=60).stdout.split()) == 30


def test_doctor_says_when_a_deleted_service_would_stay_deleted(oarlock, lab):
    namespaces.services_watchable(lab, False)
    check = doctor(oarlock, "services")
    assert (check.ok, "a deleted Service is then not made again" in check.detail) == (True, True)
    namespaces.services_watchable(lab, True)
    assert doctor(oarlock, "services") is None


RING = """
import os, socket, time
me = int(os.environ["OARLOCK_INDEX"])
host, port = os.environ["OARLOCK_PEERS_WORKER"].split(",")[1 - me].split(":")
server = socket.create_server(("", int(os.environ["OARLOCK_PORT"])))
while socket.socket().connect_ex((host, int(port))):
    time.sleep(0.1)
print(server.getsockname()[1], flush=True)
time.sleep(600)
"""


def test_replicas_on_one_nodes_network_find_each_other_on_ports_of_their_own(oarlock, lab):
    oarlock.write("ring.py", RING)
    options = patch(hostNetwork=True, nodeSelector={"kubernetes.io/hostname": "lab"})
    keys = {"options": options, "grace_period": 1}
    jobs = [lab.submit("exec python3 ring.py", 2, {"ports": ["main"]}, **keys) for _ in range(2)]

    def ports():
        said = " ".join(map(oarlock.log, jobs))
        assert "Error" not in said, said
        return len(said.split()) == 4 and said.split()

    assert len({*eventually(ports, 120)}) == 4


@pytest.fixture
def connect(lab, tmp_path):
    folders = dict.fromkeys(("folder", "plugin_folder", "config_dir"), tmp_path)
    return lab.connector(RuntimeContext(name="prod", home_id="home", queues=None, **folders))


def test_operators_and_gang_schedulers_see_pods_as_they_will_be_admitted(lab, connect, tmp_path):
    limit_range(lab, {"default": {"cpu": 1}})
    enforce(lab, "restricted")
    spec = JobSpec(roles={"w": {"command": "x"}})
    job = Job(id="j", spec=spec, attempt=1, sizes={"w": 2}, folder=tmp_path)
    pod = Pod(role="w", index=0, command=("x",), env={}, image="i", resources=Resources(cpu=2))
    with closing(connect()) as runtime:
        assert amounts({"spec": runtime.admitted_spec(job, pod)}) == ({"cpu": "2"}, {"cpu": "2"})
        template = runtime.pod_templates(job, [pod], "pytorch", dry_run=False)["w"]
        runtime.release(job)
    assert json.loads(namespaces.try_pod(lab, **template["spec"]))["kind"] == "Pod"


def test_host_ports_are_kept_and_never_shared(connect, tmp_path):
    spec = JobSpec(roles={"w": {"command": "x"}}, options=patch(hostNetwork=True))
    jobs = [
        Job(id=name, spec=spec, attempt=1, sizes={"w": size}, folder=tmp_path / name)
        for name, size in (("a", 1500), ("b", 1500), ("c", 4000))
    ]

    def ports(runtime, job):
        addresses = runtime.allot(job, {"w": ["one", "two"]}).values()
        return [number for address in addresses for number in address.ports.values()]

    with closing(connect()) as runtime, closing(connect()) as later:
        first, second = (ports(runtime, job) for job in jobs[:2])
        assert len({*first, *second}) == 6000
        with pytest.raises(UnavailableError, match="leave no 8000 ports in a row"):
            ports(runtime, jobs[2])
        assert (ports(later, jobs[1]), ports(later, jobs[0])) == (second, first)
        for job in jobs[:2]:
            runtime.release(job)
        assert len(ports(runtime, jobs[2])) == 8000
        runtime.release(jobs[2])
