"""The controller, the network and the API server fail under running pods."""

import os
import signal
import sys

import pytest

from chaos_api import FAULTS, Overloaded
from lab import Proxy, api_server_down
from oarlock import Client
from scratch import alive, eventually

COUNT = "n=0; until [ -e /gate/go ]; do echo $((n += 1)); sleep 0.05; done; echo end"


def gated(lab, replicas=1, **keys):
    """A job that counts until the file `go` appears."""
    volumes = [{"path": "/gate", "host_path": str(lab.oarlock.folder)}]
    job = lab.submit(COUNT, replicas, options={"kubernetes": {"volumes": volumes}}, **keys)
    lab.oarlock.until(job, "running")
    eventually(lambda: lab.oarlock.log(job, replica="worker-0"))
    return job


def finishes_whole(lab, job):
    lab.oarlock.write("go", "")
    info = lab.wait(job)
    assert (info.status, info.attempt) == ("succeeded", 1)
    for replica in info.replicas:
        *numbers, last = lab.oarlock.log(job, replica=replica.name).split()
        assert (numbers, last) == ([str(n + 1) for n in range(len(numbers))], "end")


def test_a_killed_controller_adopts_its_pods_wherever_the_context_now_points(oarlock, lab):
    job = gated(lab, 2)
    before = {pod["metadata"]["uid"] for pod in lab.get("pods")}
    lab.write_kubeconfig(current="elsewhere")
    lab.configure('namespace = "kube-public"')
    for _ in range(2):
        os.kill(controller := oarlock.controller(), signal.SIGKILL)
        eventually(lambda pid=controller: not alive(pid))
        lines = oarlock.log(job).count("\n")
        eventually(lambda n=lines: oarlock.log(job).count("\n") > n + 40)
        eventually(
            lambda pid=controller: oarlock.client.status(job) and oarlock.controller() != pid
        )
    assert {pod["metadata"]["uid"] for pod in lab.get("pods")} == before
    finishes_whole(lab, job)


@pytest.mark.filterwarnings("ignore:.*unreachable")
def test_jobs_ride_out_an_api_server_restart_and_local_ones_carry_on(oarlock, lab):
    job = gated(lab)
    with api_server_down():
        lab.says(job, "is unreachable")
        assert oarlock.client.status(job).status == "running"
        oarlock("run", "--", "true")
        late = lab.submit("true")
        lab.says(late, "is unreachable")
        assert "unreachable" in oarlock("doctor", status=1).stdout
    assert lab.wait(late).status == "succeeded"
    finishes_whole(lab, job)


@pytest.mark.filterwarnings("ignore:.*unreachable")
def test_a_silent_watch_is_replaced_and_a_missed_deletion_is_found(oarlock, lab):
    with Proxy() as proxy:
        lab.write_kubeconfig(proxy.port)
        lab.configure('watch_timeout = "2s"\nrequest_timeout = "3s"')
        job = lab.submit("exec sleep 600", max_disruptions=0)
        oarlock.until(job, "running")
        proxy.silence()
        lab.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
        assert lab.wait(job).reason.startswith("worker-0 ")


@pytest.mark.filterwarnings("ignore:.*now leads to")
def test_a_job_is_never_aimed_at_another_cluster_and_can_be_abandoned(oarlock, lab):
    job = gated(lab)
    assert "can still be reached" in oarlock("stop", "--abandon", job, status=1).stderr
    lab.write_kubeconfig(port=1)
    os.kill(oarlock.controller(), signal.SIGKILL)
    lab.says(job, "now leads to https://127.0.0.1:1")
    assert "abandoned" in oarlock("stop", "--abandon", job).stderr
    lab.kubectl("delete", "configmaps", "-l", "oarlock/part=owner")
    eventually(lambda: not lab.leftovers())


def test_two_homes_never_touch_each_others_pods(oarlock, lab):
    job = gated(lab, name="same")
    with Client(oarlock.folder.parent / "other", oarlock.home / "config.toml") as other:
        twin = other.submit(
            {"name": "same", "runtime": "prod", "roles": {"w": {"command": "sleep 600"}}}
        )
        eventually(
            lambda: len({p["metadata"]["labels"]["oarlock/home"] for p in lab.get("pods")}) == 2
        )
        other.delete(twin.id)
    finishes_whole(lab, job)


def test_exec_credentials_and_what_doctor_says(oarlock, lab):
    def plugin(program):
        command = {"command": sys.executable, "args": ["-c", program]}
        lab.write_kubeconfig(user={"exec": {"apiVersion": version, **command}})

    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": lab.token}}
    plugin(f"import json; print(json.dumps({answer}))")
    assert "Kubernetes v1." in oarlock("doctor").stdout
    lab.configure('context = "elsewhere"')
    assert "in namespace kube-system: may not create pods" in oarlock("doctor", status=1).stdout
    plugin("raise SystemExit('please log in')")
    assert "please log in" in oarlock("doctor", status=1).stdout


@pytest.mark.filterwarnings("ignore:.*unreachable")
def test_dead_connections_cost_neither_a_log_nor_a_false_stall(oarlock, lab):
    with Proxy() as proxy:
        lab.write_kubeconfig(proxy.port)
        lab.configure('watch_timeout = "10s"\nrequest_timeout = "3s"')
        job = gated(lab, stall_timeout="3s")
        proxy.silence()
        lines = oarlock.log(job).count("\n")
        eventually(lambda: oarlock.log(job).count("\n") > lines + 40)
        proxy.silence()
        finishes_whole(lab, job)


@pytest.mark.filterwarnings("ignore:.*unreachable")
def test_an_api_server_that_answers_429_and_500_costs_no_attempt_and_no_log(oarlock, lab):
    lab.grant("oarlock-nodes")
    with Overloaded(lab, share=1) as server:
        volumes = [{"path": "/gate", "host_path": str(oarlock.folder)}]
        command = f"echo $OARLOCK_INDEX >> /gate/starts; {COUNT}"
        job = lab.submit(command, 3, options={"kubernetes": {"volumes": volumes}})
        lab.says(job, "(injected)")
        server.share = 0.4
        server.faults.clear()
        oarlock.until(job, "running", timeout=60)
        finishes_whole(lab, job)
    assert sorted((oarlock.folder / "starts").read_text().split()) == ["0", "1", "2"]
    assert server.faults.keys() >= set(FAULTS)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_pod_stopped_before_it_is_reported_running_keeps_its_log(oarlock, lab, replicas):
    volumes = [{"path": "/gate", "host_path": str(oarlock.folder)}]
    command = "echo first words; touch /gate/up-$OARLOCK_INDEX; exec sleep 600"
    job = lab.submit(command, replicas, options={"kubernetes": {"volumes": volumes}})
    eventually(lambda: [*oarlock.folder.glob("up-*")])
    oarlock.client.stop(job)
    for started in oarlock.folder.glob("up-*"):
        assert oarlock.log(job, replica=f"worker-{started.name[3:]}") == "first words\n"
