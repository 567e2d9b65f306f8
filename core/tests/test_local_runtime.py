"""Real processes."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from escapee import ESCAPEE
from oarlock._builtin.local.allocations import port_range
from oarlock._supervisor.standalone import processes
from scratch import alive, eventually

PRINT_ENV = ["python", "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


def submit(oarlock, command, replicas=1, role=None, **keys):
    role = {"command": command, "replicas": replicas, **(role or {})}
    return oarlock.client.submit({"roles": {"worker": role}, "restart_backoff": 0, **keys}).id


def environments(oarlock, job):
    replicas = oarlock.client.wait(job).replicas
    return [json.loads(oarlock.log(job, replica=replica.name)) for replica in replicas]


def test_replicas_get_their_identity_peers_and_the_submitters_shell(oarlock, monkeypatch):
    sleeper = submit(oarlock, "sleep 600")
    oarlock.until(sleeper, "running")
    monkeypatch.setenv("ONLY_IN_THIS_SHELL", "it's $HOME")
    job = submit(oarlock, PRINT_ENV, 3, env={"SEED": 1})
    envs = environments(oarlock, job)
    assert [env["OARLOCK_INDEX"] for env in envs] == ["0", "1", "2"]
    expected = {"OARLOCK_JOB_ID": job, "OARLOCK_ROLE": "worker", "OARLOCK_ATTEMPT": "1"}
    expected |= {"SEED": "1", "ONLY_IN_THIS_SHELL": "it's $HOME"}
    ports = [int(env["OARLOCK_PORT"]) for env in envs]
    expected["OARLOCK_PEERS_WORKER"] = ",".join(f"127.0.0.1:{port}" for port in ports)
    assert all(expected.items() <= env.items() for env in envs)
    assert len(set(ports)) == 3
    assert set(ports) <= set(port_range())


def test_the_environment_is_private_and_is_erased_with_the_job(oarlock):
    secret = {"API_KEY": "hunter2-hunter2"}
    job = oarlock.submit("--", "sleep", "600", env=secret)
    shown = [oarlock(*args) for args in (("status", job, "--json"), ("events", job), ("list",))]
    shown.append(oarlock("run", "--dry-run", "--", "true", env=secret))
    assert not any("hunter2" in result.stdout + result.stderr for result in shown)
    assert oarlock.home.stat().st_mode & 0o077 == 0
    oarlock("stop", job)
    eventually(lambda: not oarlock.processes())
    assert not any(b"hunter2" in f.read_bytes() for f in oarlock.home.rglob("*") if f.is_file())


def test_threads_follow_the_cpu_request_unless_the_user_chose(oarlock, monkeypatch):
    oarlock.configure("[runtimes.local]\ncapacity = { cpu = 12 }")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def threads(*flags):
        [first, *_] = oarlock.client.dry_run({"roles": {"w": {"command": "x"}}}, **dict(flags))
        return first["env"].get("OMP_NUM_THREADS")

    assert threads(("replicas", 4)) == "3"
    assert threads(("replicas", 40)) == "1"
    assert threads(("resources", {"cpu": 2})) == "2"
    assert threads(("env", {"OMP_NUM_THREADS": 7})) == "7"
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert environments(oarlock, submit(oarlock, PRINT_ENV))[0]["OMP_NUM_THREADS"] == "5"


@pytest.mark.parametrize(("visible", "devices"), [(None, "0123"), ("3,1,9,2", "312")])
def test_gpus_are_detected_and_never_shared(oarlock, monkeypatch, visible, devices):
    oarlock.write("bin/nvidia-smi", "#!/bin/sh\nseq 0 3\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{oarlock.folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    holder = submit(oarlock, "sleep 600", role={"resources": {"gpu": 1}})
    oarlock.until(holder, "running")
    assert oarlock.json("nodes")[0]["idle"]["gpu"] == 3
    envs = environments(oarlock, submit(oarlock, PRINT_ENV, 2, {"resources": {"gpu": 1}}))
    assert [env["CUDA_VISIBLE_DEVICES"] for env in envs] == list(devices[1:3])
    with pytest.warns(UserWarning, match="asks for no GPU"):
        assert environments(oarlock, submit(oarlock, PRINT_ENV))[0]["CUDA_VISIBLE_DEVICES"] == ""


def test_a_job_has_its_own_shells_settings_and_not_the_controllers(oarlock):
    subprocess.run("umask 077; taskset -c 0 oarlock submit -- sleep 600", shell=True, check=True)
    show = "oarlock run -- sh -c 'umask; nice; env -u OMP_NUM_THREADS nproc'"
    printed = subprocess.check_output(f"umask 027; nice -n 3 {show}", shell=True, text=True)
    assert printed.split() == ["0027", str(os.nice(0) + 3), str(len(os.sched_getaffinity(0)))]


def test_a_service_that_never_listens_stalls_its_gang(oarlock):
    roles = {"ps": {"command": "sleep 600", "service": True, "ports": ["x"]}, "w": {"command": "x"}}
    assert oarlock.client.run({"roles": roles, "stall_timeout": 0.3}).reason.startswith("stalled")


def test_a_list_is_run_as_it_is(oarlock):
    words = ["$HOME; rm x", "it's", "*", "", "caf\u00e9"]
    printed = oarlock("run", "--", "python", "-c", "import sys; print(sys.argv[1:])", *words)
    assert printed.stdout == f"{words}\n"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("echo 1; echo 2 >&2; exit 5", "worker-0 exited with code 5; its last output was: 1 | 2"),
        (["sh", "-c", "kill -SEGV $$"], "worker-0 was killed by SIGSEGV (exit code 139)"),
        (["nosuch"], "worker-0 exited with code 127: oarlock: cannot run nosuch: No such file"),
        (["python", "-c", "{}['k']"], "worker-0 exited with code 1: KeyError: 'k'"),
    ],
)
def test_verdicts(oarlock, command, reason):
    assert oarlock.client.wait(submit(oarlock, command)).reason.startswith(reason)


def test_the_first_to_fail_is_named_though_its_peer_exits_sooner(oarlock):
    script = oarlock.write(
        "peers.py",
        """
        import atexit, os, socket, time
        host, port = os.environ["OARLOCK_PEERS_WORKER"].split(",")[0].split(":")
        if os.environ["OARLOCK_INDEX"] == "0":
            socket.create_server((host, int(port))).accept()[0].recv(1)
            raise ConnectionResetError("Connection reset by peer")
        while (link := socket.socket()).connect_ex((host, int(port))):
            time.sleep(0.01)
        atexit.register(time.sleep, 0.3)
        with link:
            raise ValueError("the real cause")
        """,
    )
    reason = oarlock.client.wait(submit(oarlock, ["python", str(script)], 2)).reason
    assert reason.startswith("worker-1 ")
    assert reason.endswith("ValueError: the real cause")


def test_a_restart_is_of_the_whole_gang_and_finds_its_checkpoint(oarlock):
    command = """echo "attempt $OARLOCK_ATTEMPT"; cd "$OARLOCK_OUTPUT_DIR"
        [ -e done ] && exit 0
        [ $OARLOCK_INDEX = 0 ] && touch ready && exec sleep 600
        until [ -e ready ]; do sleep 0.01; done; touch done; exit 1"""
    info = oarlock.client.wait(submit(oarlock, command, 2, max_restarts=1))
    assert (info.status, info.attempt, info.restarts) == ("succeeded", 2, 1)
    assert [oarlock.log(info.id, attempt=n) for n in (1, 2)] == [
        "attempt 1\n" * 2,
        "attempt 2\n" * 2,
    ]
    assert (Path(info.output_dir) / "done").exists()


@pytest.mark.parametrize("ending", ["stop", "exit"])
def test_children_that_left_the_process_group_are_ended(oarlock, ending):
    job = submit(oarlock, ["python", "-c", ESCAPEE], grace_period="200ms")
    escapee = int(eventually(lambda: oarlock.log(job)))
    if ending == "stop":
        oarlock("stop", job)
    else:
        oarlock.write("go", "")
        assert oarlock.client.wait(job).status == "succeeded"
    assert not alive(escapee)


THREADED = """
import subprocess, threading
threading.Thread(target=subprocess.run, args=[["sh", "-c", "sleep 600 & echo $$ $!; wait"]]).start()
"""


@pytest.mark.parametrize("kernel_lists_children", [True, False])
def test_the_tree_includes_what_threads_have_started(oarlock, monkeypatch, kernel_lists_children):
    job = submit(oarlock, ["python", "-c", THREADED])
    shell, sleeper = map(int, eventually(lambda: oarlock.log(job)).split())
    command = psutil.Process(shell).parent()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", command.ppid)
        if not kernel_lists_children:
            patch.setattr(os.path, "exists", lambda _: False)
        tree = processes.descendants()
    assert tree == [command.pid, shell, sleeper]


def test_stop_gives_time_to_save(oarlock):
    script = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), print("saved"), sys.exit(0)))
print("up"); time.sleep(600)"""
    job = submit(oarlock, f"python {oarlock.write('save.py', script)}; true")
    eventually(lambda: oarlock.log(job))
    assert oarlock.client.stop(job).status == "terminated"
    assert oarlock.log(job) == "up\nsaved\n"


@pytest.mark.parametrize(
    ("key", "reason"), [("timeout", "timed out"), ("stall_timeout", "stalled")]
)
def test_timeouts(oarlock, key, reason):
    info = oarlock.client.wait(submit(oarlock, "echo hi; sleep 600", **{key: "300ms"}))
    assert (info.status, info.reason.split(":")[0]) == ("failed", reason)


def test_the_timeout_holds_without_a_controller(oarlock):
    job = submit(oarlock, "sleep 600", timeout="2s")
    oarlock.until(job, "running")
    os.kill(oarlock.controller(), signal.SIGKILL)
    store = oarlock.client._connection.host.store  # a command would start a controller
    eventually(lambda: store.get(job).status.final)
    assert store.get(job).reason.startswith("timed out")


def test_workers_start_only_once_the_service_listens(oarlock):
    serve = """until [ -e go ]; do sleep 0.01; done
        exec python -m http.server -b 127.0.0.1 $OARLOCK_PORT"""
    fetch = """import http.client, os
http.client.HTTPConnection(os.environ["OARLOCK_PEERS_PS"]).request("GET", "/")"""
    roles = {
        "ps": {"command": serve, "service": True, "ports": ["http"]},
        "worker": {"command": ["python", "-c", fetch], "replicas": 2},
    }
    job = oarlock.client.submit({"roles": roles}).id
    eventually(lambda: "waiting for port" in oarlock.client.status(job).reason)
    oarlock.write("go", "")
    info = oarlock.client.wait(job)
    assert [replica.status for replica in info.replicas] == ["terminated", "succeeded", "succeeded"]
    assert info.status == "succeeded"


def test_a_lost_supervisor_leaves_no_survivor_and_spares_strangers(oarlock):
    command = "echo $$; (setsid sleep 600 & echo $!); env -i sleep 600 & echo $!; wait"
    job = submit(oarlock, command, max_disruptions=0)
    pids = eventually(lambda: len(p := oarlock.log(job).split()) == 3 and [int(n) for n in p])
    with subprocess.Popen(["sleep", "600"]) as stranger:
        try:
            psutil.Process(pids[0]).parent().kill()
            info = oarlock.client.wait(job)
            assert (info.status, "supervisor was killed" in info.reason) == ("failed", True)
            assert [alive(pid) for pid in (*pids, stranger.pid)] == [False, False, False, True]
        finally:
            stranger.kill()


def test_the_job_records_its_commit(oarlock):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for step in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "x"]):
        subprocess.run([*git, *step], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert commit in oarlock("status", submit(oarlock, "true")).stdout


def test_a_working_directory_deleted_while_queued_is_named(oarlock):
    (oarlock.folder / "gone").mkdir()
    job = submit(oarlock, "true", working_dir="gone", suspend=True)
    (oarlock.folder / "gone").rmdir()
    oarlock("resume", job)
    assert "cannot enter the working directory" in oarlock.client.wait(job).reason
