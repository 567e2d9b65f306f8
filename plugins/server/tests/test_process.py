"""The server's life: starting, taking over, being killed and stopping."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

import oarlock as api
from scratch import alive, eventually

pytestmark = pytest.mark.slow

HANGING = """
import os, time
from oarlock import ReplicatedJob, hookimpl

class Hanging(ReplicatedJob):
    framework = "hanging"

    def submit(self, job):
        while not os.path.exists(job.spec.env["GO"]):
            time.sleep(0.02)
        super().submit(job)

@hookimpl
def oarlock_jobs():
    return [Hanging]
"""


def until(path):
    return f"until [ -e {path} ]; do sleep 0.02; done"


def test_run_rides_out_a_kill_and_a_stop_and_prints_each_line_once(oarlock, server, tmp_path):
    server.start()
    script = "; ".join(f"echo {n}; {until(tmp_path / str(n))}; echo after {n}" for n in (1, 2))
    env = server.env | {"OARLOCK_HOME": str(tmp_path / "laptop"), "PATH": "/absent"}
    run = oarlock.start("run", "--", "sh", "-c", f"{script}; {until(tmp_path / '3')}", env=env)
    assert run.stdout.readline() == "1\n"
    server.stop(signal.SIGKILL)
    (tmp_path / "1").touch()
    server.start()
    assert [run.stdout.readline(), run.stdout.readline()] == ["after 1\n", "2\n"]
    assert server.stop() == 0
    assert "exceeded" not in server.log(), "a stream held the server up"
    for name in "23":
        (tmp_path / name).touch()
    [job] = oarlock.client.list()
    assert (oarlock.client.wait(job.id).status, job.attempt) == ("succeeded", 1)
    server.start()
    assert (run.stdout.read(), run.wait(60)) == ("after 2\n", 0)


def test_it_takes_over_from_a_controller_and_drains_and_hands_back(oarlock, server, tmp_path):
    job = oarlock.submit("--", "sh", "-c", f"echo once; {until(tmp_path / 'go')}")
    oarlock.until(job, "running")
    transient = oarlock.controller()
    server.start()
    assert (oarlock.controller(), alive(transient)) == (server.process.pid, False)
    assert "another server is running" in oarlock("serve", "--port", 0, status=1).stderr
    port = int(server.url.rpartition(":")[2])
    assert "Address already in use" in oarlock("serve", "--port", port, status=1).stderr
    assert oarlock("run", "--", "echo", "local").stdout == "local\n"
    assert oarlock.controller() == server.process.pid

    body = json.dumps({"name": "late"}).encode()
    with socket.create_connection(("127.0.0.1", port), 60) as link:
        head = f"POST /api/v1/queues HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        head += f"Authorization: Bearer {server.token}\r\nContent-Type: application/json\r\n"
        link.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert link.recv(4096).startswith(b"HTTP/1.1 100")
        server.process.terminate()
        eventually(lambda: refused(port))
        link.sendall(body)
        assert link.recv(4096).startswith(b"HTTP/1.1 201")
    assert server.process.wait(60) == 0
    eventually(lambda: alive(oarlock.controller()))
    (tmp_path / "go").touch()
    assert (oarlock.client.wait(job).attempt, oarlock.log(job)) == (1, "once\n")


def refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_the_first_token_is_shown_once_and_tls_is_verified(oarlock, server, monkeypatch):
    key, certificate = oarlock.folder / "key.pem", oarlock.folder / "certificate.pem"
    oarlock.configure(f'[options.server]\ntls_certificate = "{certificate}"\ntls_key = "{key}"')
    assert "options.server.tls_certificate" in oarlock("serve", "--port", 0, status=2).stderr
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *more], check=True, capture_output=True)
    server.start(token="")
    assert server.url.startswith("https://127.0.0.1:")
    [secret] = re.findall(r"oarlock_\S+", server.log())
    with pytest.raises(api.OarlockError, match=r"name its authority in \$OARLOCK_CA_FILE"):
        server.client_as(secret).list()
    server.stop()
    assert "oarlock_" not in server.start(token="").log()
    monkeypatch.setenv("OARLOCK_CA_FILE", str(certificate))
    assert server.client_as(secret).list() == []
    with pytest.raises(api.OarlockError, match="a bearer token is required"):
        server.client_as("").list()


def test_health_fails_while_a_pass_is_stuck_and_edits_apply(oarlock, server, tmp_path):
    server.start(env=oarlock.install("hanging", HANGING))
    job = server.submit("echo $BASE", framework="hanging", env={"GO": str(tmp_path / "go")})
    oarlock.until(job, "pending")
    assert server.http.get("/healthz").status_code == 200
    oarlock.configure('[options.server]\nstuck_after = "0.5s"')
    eventually(lambda: server.http.get("/healthz").status_code == 503)
    assert job not in server.http.get("/healthz").text
    (tmp_path / "go").touch()
    eventually(lambda: server.http.get("/healthz").status_code == 200)
    server.client.wait(job)
    oarlock.configure("[options.server]\nstuck_afer = 1")
    with pytest.raises(api.InputError, match="did you mean 'stuck_after'"):
        server.client.submit({"roles": {"worker": {"command": "true"}}})
    assert server.client.status(job).status == "succeeded"


def test_metrics_and_the_event_stream(oarlock, server):
    oarlock.configure("[queues.q]\nmax = { cpu = 1 }")
    server.start()

    def events(count, **request):
        with server.http.stream("GET", "/api/v1/events/stream", **request) as response:
            lines = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
            assert next(lines) == "{}"
            yield None
            yield [json.loads(next(lines)) for _ in range(count)]

    live = events(2)
    next(live)
    one = {"role": {"resources": {"cpu": 1}}, "queue": "q"}
    first = server.submit("exec sleep 600", **one)
    seen = next(live)
    assert [(e["job"], e["type"]) for e in seen] == [(first, "queued"), (first, "pending")]
    oarlock.until(first, "running")
    second = server.submit("true", **one)
    _, missed = events(2, headers={"last-event-id": str(seen[-1]["id"])}, params={"after": 0})
    assert [(e["job"], e["type"]) for e in missed] == [(first, "running"), (second, "queued")]
    for position in ("x", "1.9.0", "1.1.0.1.2", "1.1." + "9" * 30):
        path = f"/api/v1/jobs/{first}/logs/stream"
        assert server.http.get(path, headers={"last-event-id": position}).status_code == 400

    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        [found] = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return found.value

    counts = [value("oarlock_jobs", queue="q", status=s) for s in ("running", "queued", "failed")]
    assert counts == [1, 1, 0]
    assert value("oarlock_queue_used", queue="q") == value("oarlock_queue_max", queue="q") == 1
    assert value("oarlock_wait_seconds_sum", queue="q") == seen[1]["time"] - seen[0]["time"]
    assert value("oarlock_longest_wait_seconds", queue="q") > 0
    assert value("oarlock_reconcile_seconds_count", kind="job") > 0
    live.close()
    eventually(lambda: "oarlock_open_streams 0.0" in server.http.get("/metrics").text)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("OARLOCK_RETRY_SECONDS", "0", "cannot reach the server"),
        ("OARLOCK_RETRY_SECONDS", "soon", "expected a whole number"),
        ("OARLOCK_SERVER", "ftp://127.0.0.1", "expected an address"),
        ("OARLOCK_SERVER", "http://[", "expected an address"),
        ("OARLOCK_TOKEN", "a\nb", "control character"),
    ],
)
def test_a_client_says_why_it_has_no_server(oarlock, monkeypatch, variable, value, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OARLOCK_SERVER", f"127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv(variable, value)
        with api.Client() as client, pytest.raises(api.OarlockError, match=words):
            client.list()


def test_without_the_plugin_nothing_runs_locally_instead(oarlock):
    oarlock.configure('[plugins]\ndisabled = ["server"]')
    refusal = oarlock("run", "--", "true", env={"OARLOCK_SERVER": "127.0.0.1:1"}, status=2)
    assert "install plugins/server" in refusal.stderr


def test_loading_the_plugin_imports_no_web_stack():
    code = "import sys, oarlock_server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"fastapi", "httpx", "uvicorn", "prometheus_client", "sqlite3"} & {*loaded}


def test_many_clients_at_once_during_edits_neither_hang_nor_repeat(oarlock, server):
    server.start()
    job = {"suspend": True, "snapshot": False, "roles": {"worker": {"command": "true"}}}

    def work(number):
        if number == 24:
            oarlock.configure('log_max_size = "1Mi"')
        return server.client.update(server.client.submit(job).id, priority=number).id

    with ThreadPoolExecutor(8) as pool:
        ids = [*pool.map(work, range(64))]
    assert {info.id: info.priority for info in server.client.list()} == {
        job_id: number for number, job_id in enumerate(ids)
    }


def test_it_says_whose_rights_jobs_have_and_cuts_stalled_clients_off_in_one_line(server):
    started = server.start().log()
    mode = "the server's own account" if os.geteuid() else "the Unix account on their token"
    assert f"local jobs run as {mode}" in started
    head = f"POST /api/v1/jobs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {server.token}"
    with contextlib.ExitStack() as stack:
        for _ in range(30):
            address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
            client = stack.enter_context(socket.create_connection(address, timeout=60))
            client.sendall(f"{head}\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n".encode())
            assert b"100 Continue" in client.recv(100)
        assert server.stop() == 0
    cut_off = "oarlock: cut off 30 requests that were unfinished after 20 seconds\n"
    assert server.log() == started + cut_off
