"""What a framework may ask of a pod, and a runtime of the host, with real processes."""

import json
import re

import pytest

from scratch import eventually

PLUGIN = """
import oarlock
from oarlock._builtin.local.runtime import LocalRuntime

class Mpi(oarlock.ReplicatedJob):
    framework = "toy-mpi"
    def replica_files(self, replica):
        hosts = "".join(f"{peer.address()} {peer.name}\\n" for peer in replica.peers["worker"])
        return {"hosts": hosts, "mpirun": '#!/bin/sh\\ncat "$1"; shift; exec "$@"'}
    def command(self, replica):
        return [replica.file("mpirun"), replica.file("hosts"), *super().command(replica)]

class Keyed(oarlock.ReplicatedJob):
    framework = "toy-keyed"
    def environment(self, replica, peers):
        return {"TOKEN": replica.secret}

class KeyFile(Keyed):
    framework = "toy-key-file"
    def replica_files(self, replica):
        return {"key": replica.secret}

class InCommand(oarlock.ReplicatedJob):
    framework = "toy-command"
    def command(self, replica):
        return ["echo", f"--token={replica.secret}"]

class InReadyCommand(oarlock.ReplicatedJob):
    framework = "toy-ready-command"
    def ready_command(self, replica):
        return ["echo", replica.secret]

class InStartup(Keyed):
    framework = "toy-startup"
    def python_startup(self, replica):
        return f"TOKEN = {replica.secret!r}"

class Ray(oarlock.ReplicatedJob):
    framework = "toy-ray"
    roles = {"head": oarlock.Role(grace_period=0.2), "worker": oarlock.Role()}
    def replica_files(self, replica):
        return {"joined": '#!/bin/sh\\necho "asked $1"; test -e joined'}
    def ready_command(self, replica):
        return [replica.file("joined"), "$HOME's"] if replica.role == "worker" else []

class Hosts(Mpi):
    framework = "toy-hosts"
    def environment(self, replica, peers):
        return {"MASTER": peers["worker"][0].host}
    def python_startup(self, replica):
        return f"report({replica.host!r})"
    def attempt_warnings(self, job, replicas, reports):
        return [line for lines in reports.values() for line in lines]

class Bare(LocalRuntime):
    name = "bare"
    capabilities = ()

class Late(LocalRuntime):
    name = "late"
    def allot(self, job, ports, *, dry_run=False):
        given = super().allot(job, ports, dry_run=dry_run)
        return {name: given[name]._replace(host=job.placeholder(name)) for name in given}
    def create_pods(self, job, pods):
        hosts = {pod.name: f"127.0.0.{n}" for n, pod in enumerate(pods, 2)}
        self._supervisor.start(job, pods, hosts=hosts)

class TwoNodes(LocalRuntime):
    name = "two-nodes"
    def capacity(self):
        return oarlock.Resources(cpu=8)
    def node_capacities(self):
        return [oarlock.Resources(cpu=4)] * 2

oarlock_jobs = oarlock.hookimpl(
    lambda: [Mpi, Keyed, KeyFile, InCommand, InReadyCommand, InStartup, Ray, Hosts]
)
oarlock_runtimes = oarlock.hookimpl(lambda: [Bare, Late, TwoNodes])
"""
SERVER = """
import os, signal, socket
server = socket.create_server((os.environ["OARLOCK_HOST"], int(os.environ["OARLOCK_PORT"])))
signal.pause()
"""
IDLE = "echo up; while :; do sleep 0.05; done"


@pytest.fixture
def tmp_path(tmp_path):
    """The paths of a replica's files must survive whatever the home is called."""
    (folder := tmp_path / "it's a $folder").mkdir()
    return folder


@pytest.fixture
def submit(oarlock, monkeypatch):
    """Submits through the command line, as this process cannot load the plugin."""
    monkeypatch.setenv("PYTHONPATH", oarlock.install("toy", PLUGIN)["PYTHONPATH"])
    names = ("local", "bare", "late", "two-nodes")
    oarlock.configure("".join(f'[runtimes.{name}]\ntype = "{name}"\n' for name in names))

    def submit(framework, roles, *flags, status=0, **keys):
        job = {"framework": framework, "roles": roles, "restart_backoff": 0, **keys}
        result = oarlock(
            "submit", *flags, oarlock.write("job.json", json.dumps(job)), status=status
        )
        return (result.stderr if status else result.stdout).strip()

    return submit


def workers(command, replicas=2, **keys):
    return {"worker": {"command": command, "replicas": replicas, **keys}}


def log(oarlock, job, replica, attempt=1):
    path = oarlock.home / "jobs" / job / f"attempt-{attempt}" / replica / "log.0"
    return path.read_text() if path.exists() else ""


def ended(oarlock, job):
    oarlock("wait", job, status=None)
    return oarlock.json("status", job)


def test_a_command_gets_a_host_file_of_its_peers(oarlock, submit):
    job = submit("toy-mpi", workers('echo $OARLOCK_PEERS_WORKER; ls "$OARLOCK_FILES_DIR"'))
    assert ended(oarlock, job)["status"] == "succeeded"
    *hosts, peers, first, second = log(oarlock, job, "worker-0").splitlines()
    assert hosts == [f"{address} worker-{n}" for n, address in enumerate(peers.split(","))]
    assert (len(hosts), first, second) == (2, "hosts", "mpirun")
    assert log(oarlock, job, "worker-1") == log(oarlock, job, "worker-0")
    assert not [*oarlock.home.rglob("hosts")]


def test_an_attempts_replicas_share_a_secret_that_is_shown_and_kept_nowhere(oarlock, submit):
    roles = workers(
        'echo "$TOKEN" "$(cat "$OARLOCK_FILES_DIR/key")" >seen-$OARLOCK_ATTEMPT-$OARLOCK_INDEX; '
        "echo up; until [ -e end-$OARLOCK_ATTEMPT ]; do sleep 0.02; done; [ $OARLOCK_ATTEMPT = 2 ]"
    )
    dry_run = submit("toy-key-file", roles, "--dry-run")
    assert ".secret.invalid" in dry_run
    assert not re.search("[0-9a-f]{64}", dry_run)
    job, secrets = submit("toy-key-file", roles, max_restarts=1), []

    def holders(secret):
        files = (path for path in oarlock.home.rglob("*") if path.is_file())
        return {path.name for path in files if secret.encode() in path.read_bytes()}

    for attempt in (1, 2):
        eventually(lambda n=attempt: all(log(oarlock, job, f"worker-{i}", n) for i in (0, 1)))
        seen = "".join(path.read_text() for path in oarlock.folder.glob(f"seen-{attempt}-*"))
        secret = seen[:64]
        assert re.fullmatch("[0-9a-f]{64}", secret)
        assert seen.split() == [secret] * 4
        secrets.append(secret)
        if attempt == 2:
            assert secret not in oarlock("status", job, "--json").stdout
            assert [holders(secret) for secret in secrets] == [set(), {"secret", "key", "environ"}]
        oarlock.write(f"end-{attempt}", "")
    assert ended(oarlock, job)["status"] == "succeeded"
    eventually(lambda: not oarlock.processes())
    assert secrets[0] != secrets[1]
    assert not holders(secrets[1])


@pytest.mark.parametrize(
    ("framework", "where"),
    [("toy-command", "a command"), ("toy-ready-command", "a command"), ("toy-startup", "start-up")],
)
def test_the_secret_is_refused_where_others_could_read_it(oarlock, submit, framework, where):
    [line] = submit(framework, workers("true"), status=1).splitlines()
    assert f"the {framework} plugin failed" in line
    assert f"it put the secret in {where}" in line
    assert not oarlock.client.list()


def test_a_command_starts_once_its_ready_command_succeeds(oarlock, submit):
    job = submit("toy-ray", workers(["sh", "-c", 'echo "ran $0"; exit 3', "a b"], 1))
    eventually(lambda: log(oarlock, job, "worker-0").count("\n") >= 2)
    assert set(log(oarlock, job, "worker-0").splitlines()) == {"asked $HOME's"}
    oarlock.write("joined", "")
    assert ended(oarlock, job)["replicas"][0]["exit_code"] == 3
    assert log(oarlock, job, "worker-0").endswith("asked $HOME's\nran a b\n")


def test_a_replica_that_is_stopped_before_it_is_ready_never_runs(oarlock, submit):
    job = submit("toy-ray", workers("echo ran", 1), grace_period="1h")
    eventually(lambda: "asked" in log(oarlock, job, "worker-0"))
    oarlock("stop", job, timeout=60)
    assert "ran" not in log(oarlock, job, "worker-0").split()


def test_a_roles_grace_period_shortens_the_jobs_for_that_role_alone(oarlock, submit):
    oarlock.write("joined", "")
    saves = "trap 'until [ -e go ]; do sleep 0.02; done; echo saved; exit' TERM"
    roles = {"head": {"command": f"trap '' TERM; {IDLE}"}, **workers(f"{saves}; {IDLE}", 1)}
    job = submit("toy-ray", roles, grace_period="1h")
    eventually(lambda: all("up" in log(oarlock, job, name) for name in ("head-0", "worker-0")))
    oarlock.client.stop(job, wait=False)
    eventually(lambda: oarlock.client.status(job).replicas[0].signal == "SIGKILL")
    oarlock.write("go", "")
    ended(oarlock, job)
    assert log(oarlock, job, "worker-0").endswith("saved\n")


@pytest.mark.parametrize(("framework", "needed"), [("toy-mpi", "files"), ("toy-keyed", "secret")])
def test_a_runtime_refuses_what_it_cannot_give(oarlock, submit, framework, needed):
    [line] = submit(framework, workers("true"), runtime="bare", status=2).splitlines()
    assert line.endswith(f"a bare runtime cannot give replicas the {needed} that {framework} needs")
    assert not oarlock.client.list()


def test_a_runtime_fills_in_hosts_once_it_knows_them(oarlock, submit):
    roles = workers(["python", "-c", "import os; print(os.environ['MASTER'])"])
    roles["db"] = {"command": ["python", "-c", SERVER], "ports": ["main"], "service": True}
    assert ".worker-1.invalid" in submit("toy-hosts", roles, "--dry-run", runtime="late")
    info = ended(oarlock, job := submit("toy-hosts", roles, runtime="late"))
    assert (info["status"], info["warnings"]) == ("succeeded", [f"127.0.0.{n}" for n in (2, 3, 4)])
    expected = "127.0.0.2 worker-0\n127.0.0.3 worker-1\n127.0.0.2\n"
    assert re.sub(r":\d+", "", log(oarlock, job, "worker-1")) == expected


def test_a_job_that_fits_the_total_but_not_the_nodes_is_refused(oarlock, submit):
    def ask(replicas, cpu, status):
        roles = workers("true", replicas, resources={"cpu": cpu})
        return submit("command", roles, runtime="two-nodes", status=status)

    [line] = ask(1, 5, 2).splitlines()
    assert "roles.worker.resources: " in line
    assert "no node of two-nodes has that much" in line
    assert "the nodes of two-nodes hold only 2 of its 3" in ask(3, 2.5, 2)
    assert not oarlock.client.list()
    assert ended(oarlock, ask(2, 4, 0))["status"] == "succeeded"
