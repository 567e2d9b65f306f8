"""Jobs as real pods, under the shipped permissions."""

import hashlib
import json
import os
import random
import shutil
import signal

import pytest

from oarlock import InputError
from savers import SAVED, SAVER, WRAPPERS
from scratch import eventually

FOREVER = "echo up; exec sleep 600"


def test_run_ships_code_keeps_text_and_sends_no_shell_environment(oarlock, lab):
    oarlock.write(".gitignore", "ignored")
    oarlock.write("ignored", "")
    oarlock.write(
        "show.py",
        """
        import json, os, shutil, socket, sys
        for peer in os.environ["OARLOCK_PEERS_WORKER"].split(","):
            socket.gethostbyname(peer.split(":")[0])
        shm = shutil.disk_usage("/dev/shm").total
        print(json.dumps([sys.argv[1:], dict(os.environ), os.listdir(), shm]))
        """,
    )
    odd = ["$(HOME) $$ $$(x) it's", "caf\u00e9"]
    flags = [
        "--runtime",
        "prod",
        "-n",
        2,
        "--name",
        "\u00dcber / long " * 12,
        "-e",
        f"ODD={odd[0]}",
    ]
    flags += ["-l", "a label=of any / kind"]
    result = oarlock("run", *flags, "--", "python", "show.py", *odd, env={"API_KEY": "hunter2"})
    lines = sorted(result.stdout.splitlines())
    assert [line.split()[0] for line in lines] == ["[worker-0]", "[worker-1]"]
    arguments, env, files, shared_memory = json.loads(lines[1].partition(" ")[2])
    assert (arguments, env["ODD"], env["OARLOCK_INDEX"]) == (odd, odd[0], "1")
    assert ("API_KEY" in env, sorted(files)) == (False, [".gitignore", "show.py"])
    assert shared_memory > 64 << 20
    assert lab.leftovers() == []
    assert oarlock("logs", oarlock.client.list()[0].id).stdout.splitlines() == lines


def test_a_failure_ends_the_gang_and_is_named(lab):
    command = "[ $OARLOCK_INDEX = 1 ] && exec python -c 'raise KeyError(7)'; exec sleep 600"
    info = lab.wait(lab.submit(command, 2))
    assert info.reason == "worker-1 exited with code 1: KeyError: 7"
    assert lab.leftovers() == []


def test_a_deleted_pod_restarts_the_whole_gang_which_finds_its_checkpoint(oarlock, lab):
    folder = lab.claim()
    lab.configure('output_claim = "outputs"')
    command = """cd $OARLOCK_OUTPUT_DIR; cat saved-$OARLOCK_INDEX 2>/dev/null && exit
        trap 'exit 0' TERM; echo found > saved-$OARLOCK_INDEX; echo up; sleep 600 & wait"""
    job = lab.submit(command, 2)
    eventually(lambda: oarlock.log(job) == "up\nup\n", 120)
    lab.kubectl("delete", "pod", f"{job}-1-worker-1", "--wait=false")
    info = lab.wait(job)
    assert (info.status, info.attempt, oarlock.log(job)) == ("succeeded", 2, "found\nfound\n")
    assert oarlock.log(job, attempt=1) == "up\nup\n"
    assert any("worker-1 lost its pod" in event.message for event in oarlock.client.events(job))
    assert (folder / job / "saved-0").exists()


def test_an_eviction_is_named_and_has_its_own_budget(oarlock, lab):
    job = lab.submit(FOREVER, max_disruptions=0, max_restarts=3)
    oarlock.until(job, "running")
    pod = f"{job}-1-worker-0"
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{lab.namespace}/pods/{pod}/eviction"
    lab.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))
    assert lab.wait(job).reason.startswith("worker-0 was evicted (Evicted): Eviction API")


def test_out_of_memory(lab):
    job = lab.submit("python -c 'b\"x\" * (1 << 30)'", role={"resources": {"memory": "64Mi"}})
    assert "out of memory (OOMKilled)" in lab.wait(job).reason


def test_a_bad_image_says_so_and_fails_after_its_deadline(lab):
    lab.configure('start_timeout = "2s"')
    absent, invalid = lab.submit("true", image="localhost:1/no:1"), lab.submit("true", image="A b")
    assert "ImagePullBackOff" in lab.says(absent, "cannot pull its image localhost:1/no:1")
    assert "cannot pull its image" in lab.wait(absent).reason
    assert "invalid image name" in lab.wait(invalid).reason


def test_an_unschedulable_job_says_why(lab):
    job = lab.submit("true", role={"resources": {"gpu": 9}})
    assert "Insufficient nvidia.com/gpu" in lab.says(job, "fits no node (Unschedulable)")


def test_a_full_quota_is_waited_out_without_half_a_gang(oarlock, lab):
    lab.quota_of_pods("few", 3, used=1)
    job = lab.submit("echo ran", 3)
    assert "limited: pods=3" in lab.says(job, "the namespace's quota is full")

    def pods():
        return {pod["metadata"]["uid"] for pod in lab.get("pods", "-l", "oarlock/job")}

    # The next try may follow at once, so a moment with no pods at all can be missed.
    refused = pods()
    eventually(lambda: not refused & pods(), 120)
    lab.kubectl("delete", "resourcequota", "few")
    assert (lab.wait(job).attempt, oarlock.log(job)) == (1, "ran\n" * 3)


def test_stop_gives_the_whole_tree_its_grace_and_keeps_its_last_words(oarlock, lab):
    script = """import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved"), sys.exit()))
print("up"); time.sleep(600)"""
    oarlock.write("save.py", script)
    job = lab.submit("python save.py; true", grace_period="10m")
    eventually(lambda: oarlock.log(job))
    oarlock("stop", job)
    assert (oarlock.log(job), lab.leftovers()) == ("up\nsaved\n", [])
    assert oarlock.client.status(job).replicas[0].status == "terminated"


def test_a_rank_gets_term_once_and_its_helpers_only_after_it(oarlock, lab):
    keys = {"env": {"SAVER": SAVER}, "grace_period": "1h"}
    jobs = {how: lab.submit(text, **keys) for how, text in WRAPPERS.items()}
    eventually(lambda: all(map(oarlock.log, jobs.values())), 200)
    oarlock("stop", "--all")
    assert {how: oarlock.log(job) for how, job in jobs.items()} == dict.fromkeys(jobs, SAVED)


@pytest.mark.parametrize("what", ["", "attempt-1/worker-0/log.0"])
def test_a_log_that_is_deleted_on_the_host_is_copied_again(oarlock, lab, what):
    job = lab.submit("echo up; while :; do echo tick; sleep 0.2; done")
    eventually(lambda: oarlock.log(job), 120)
    path = oarlock.home / "jobs" / job / what
    path.unlink() if what else shutil.rmtree(path, ignore_errors=True)
    eventually(lambda: oarlock.log(job).startswith("up\n"))
    assert oarlock.client.stop(job).attempt == 1
    assert (oarlock.log(job).count("up"), lab.leftovers()) == (1, [])


def test_force_skips_the_grace_period(oarlock, lab):
    job = lab.submit("trap 'echo term' TERM; echo up; while :; do sleep 1; done", grace_period="1h")
    eventually(lambda: oarlock.log(job))
    oarlock("stop", "--force", job, timeout=60)
    assert (lab.leftovers(), oarlock.client.status(job).replicas[0].status) == ([], "terminated")


def test_suspend_resume_scale_relabel_and_delete(oarlock, lab):
    job = lab.submit(FOREVER, role={"max_replicas": 3}, labels={"old": "1"})
    oarlock.until(job, "running")
    oarlock("update", job, "-l", "old=", "-l", "new=2")
    eventually(lambda: lab.get("pods", "-l", "new=2,!old"))
    oarlock("suspend", job)
    assert lab.leftovers() == []
    oarlock("resume", job)
    oarlock.until(job, "running", attempt=2)
    oarlock("scale", job, 2)
    assert oarlock.until(job, "running", attempt=3).restarts == 0
    assert [pod["metadata"]["name"] for pod in lab.get("pods")] == [
        f"{job}-3-worker-{index}" for index in (0, 1)
    ]
    oarlock("delete", job)
    assert lab.leftovers() == []


@pytest.mark.parametrize("claim", [False, True])
def test_the_timeout_holds_without_a_controller(oarlock, lab, claim):
    if claim:
        lab.claim()
        lab.configure('output_claim = "outputs"')
    command = "trap 'echo last >$OARLOCK_OUTPUT_DIR/a; exit 0' TERM; echo up; sleep 600 & wait"
    # On a busy node, a pod's start can take over 8 seconds to be reported.
    job = lab.submit(command, timeout="25s", snapshot=False)
    oarlock.until(job, "running")
    os.kill(oarlock.controller(), signal.SIGKILL)
    eventually(
        lambda: "terminated" in lab.get("pods")[0]["status"]["containerStatuses"][0]["state"]
    )
    assert lab.wait(job).reason.startswith("timed out")
    assert oarlock.log(job) == "up\n"
    oarlock("cp", f"{job}:a", ".")
    assert (oarlock.folder / "a").read_text() == "last\n"


def test_workers_wait_for_a_service_and_a_sidecar_keeps_nothing_running(oarlock, lab):
    sidecar = {"name": "proxy", "image": lab.image, "command": ["/sleep", "600"]}
    fetch = "import os, urllib.request as r; r.urlopen('http://' + os.environ['OARLOCK_PEERS_P_S'])"
    roles = {
        "p_s": {"command": "sleep 3; python -m http.server $OARLOCK_PORT", "ports": ["http"]},
        "worker": {"command": ["python", "-c", fetch]},
    }
    roles["p_s"]["service"] = True
    roles["worker"]["options"] = {"kubernetes": {"pod_patch": {"spec": {"containers": [sidecar]}}}}
    info = lab.wait(lab.submit("", roles=roles, grace_period=1))
    assert (info.status, [r.status for r in info.replicas]) == (
        "succeeded",
        ["terminated", "succeeded"],
    )


def test_pod_options_reach_the_pod_and_dry_run_is_accepted(oarlock, lab):
    lab.create("Secret", "keys", stringData={"TOKEN": "s3cret"})
    lab.create("ServiceAccount", "trainer")
    lab.create("PriorityClass", lab.namespace, "scheduling.k8s.io/v1", value=5, cluster_wide=True)
    lab.configure(f"priority_classes = {{ {lab.namespace} = 100 }}")
    path = oarlock.write(
        "job.toml",
        """
        runtime = "prod"
        priority = "very-high"
        timeout = "1h"
        [options.kubernetes]
        volumes = [{ path = "/keys", secret = "keys" }, { path = "/scratch" }]
        secret_env = { MINE = { secret = "keys", key = "TOKEN" } }
        env_from_secrets = ["keys"]
        pull_secrets = ["registry"]
        service_account = "trainer"
        node_selector = { "kubernetes.io/os" = "linux" }
        tolerations = [{ key = "gpu", effect = "NoSchedule" }]
        limits = { cpu = 1, memory = "256Mi" }
        pod_patch.spec.containers = [{ name = "main", env = [{ name = "PATCHED", value = "yes" }] }]
        [roles.worker]
        command = "touch /scratch/x; echo $MINE $TOKEN $(cat /keys/TOKEN) $PATCHED; sleep 600"
        resources = { cpu = "100m", memory = "64Mi", gpu = 1 }
        """,
    )
    manifests = oarlock("run", path, "--dry-run").stdout
    accepted = lab.kubectl(
        "apply", "--dry-run=server", "-f", "-", input=manifests, kubeconfig=lab.kubeconfig
    )
    assert [line.split("/")[0] for line in accepted.splitlines()] == ["configmap", "service", "pod"]
    assert lab.leftovers() == []
    job = oarlock.submit(path)
    assert eventually(lambda: oarlock.log(job)) == "s3cret s3cret s3cret yes\n"
    [pod] = lab.get("pods")
    expected = {"serviceAccountName": "trainer", "priority": 5}
    assert (expected | {"imagePullSecrets": [{"name": "registry"}]}).items() <= pod["spec"].items()
    assert pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "100m", "memory": "64Mi", "nvidia.com/gpu": "1"},
        "limits": {"cpu": "1", "memory": "256Mi", "nvidia.com/gpu": "1"},
    }
    assert pod["spec"]["containers"][0]["livenessProbe"]["initialDelaySeconds"] == 3602
    owned = lab.get("pods,services,configmaps", "-l", "oarlock/part,oarlock/part!=owner")
    assert {o["metadata"]["ownerReferences"][0]["name"] for o in owned} == {f"{job}-1"}


def test_ten_mebibytes_of_code_arrive_whole_and_the_total_is_capped(oarlock, lab):
    lab.configure('code_budget = "15Mi"')
    data = random.Random(0).randbytes((10 << 20) - (16 << 10))
    (oarlock.folder / "blob").write_bytes(data)
    first = lab.submit("sha256sum blob; sleep 600")
    assert eventually(lambda: oarlock.log(first)).split()[0] == hashlib.sha256(data).hexdigest()
    second, held = lab.submit("true"), lab.submit("true", suspend=True)
    lab.says(second, "of the code_budget is free")
    chunks = lab.get("configmaps", "-l", "oarlock/part=code")
    assert {chunk["metadata"]["labels"]["oarlock/job"] for chunk in chunks} == {first}
    oarlock("stop", first, held)
    assert lab.wait(second).status == "succeeded"
    oarlock.write("more", random.Random(1).randbytes(50_000).hex())
    refusal = oarlock("submit", "--runtime", "prod", "--", "true", status=2).stderr
    assert ("limit of 10Mi" in refusal, "Largest: blob" in refusal) == (True, True)


def test_what_the_cluster_refuses_fails_the_job_with_its_words(oarlock, lab):
    options = {"kubernetes": {"service_account": "nobody"}}
    with pytest.raises(InputError, match='serviceaccount "nobody" not found'):
        lab.submit("true", options=options)
    lab.create("ServiceAccount", "nobody")
    job = lab.submit("true", options=options, suspend=True)
    lab.kubectl("delete", "serviceaccount", "nobody")
    oarlock("resume", job)
    assert 'serviceaccount "nobody" not found' in lab.wait(job).reason


def test_a_volume_that_cannot_be_mounted_is_named(lab):
    lab.configure('start_timeout = "1s"')
    job = lab.submit(
        "true", options={"kubernetes": {"volumes": [{"path": "/k", "secret": "typo"}]}}
    )
    assert 'secret "typo" not found' in lab.wait(job).reason


def test_a_pod_whose_deadline_cannot_be_lowered_is_still_stopped(oarlock, lab):
    lab.create("ResourceQuota", "none", spec={"hard": {"pods": "0"}, "scopes": ["Terminating"]})
    job = lab.submit(FOREVER)
    eventually(lambda: oarlock.log(job))
    oarlock("stop", job, timeout=60)
    assert (oarlock.log(job), lab.leftovers()) == ("up\n", [])


def test_a_silent_gang_stalls(lab):
    assert lab.wait(lab.submit(FOREVER, stall_timeout="2s")).reason.startswith("stalled")
