"""Who may do what, on every route."""

import hashlib
import json

import pytest

import oarlock as api
from granting import check_job
from oarlock_server._tokens import Token

CONFIG = """
[runtimes.local]
capacity = { cpu = 4, gpu = 0 }

[queues.research]

[options.server]
names = ["oarlock.example"]
max_body = "64Ki"
env = { BASE = "configured" }
"""
JOBS = {"jobs": [{"spec": {"suspend": True, "roles": {"worker": {"command": "true"}}}}]}
READ, SUBMIT, OWNER, ADMIN = "read", "submit", "owner", "admin"
# Who may call it, what they get, and a body.
ROUTES = {
    "GET /metrics": (READ, 200),
    "GET /api/v1/whoami": (READ, 200),
    "GET /api/v1/jobs": (READ, 200),
    "GET /api/v1/jobs/{job}": (READ, 200),
    "GET /api/v1/jobs/{job}/attempts": (READ, 200),
    "GET /api/v1/jobs/{job}/outputs": (READ, 200),
    "GET /api/v1/jobs/{job}/logs": (READ, 200),
    "GET /api/v1/jobs/{job}/logs/stream": (READ, 200),
    "GET /api/v1/jobs/{job}/files": (OWNER, 404),
    "GET /api/v1/sweeps": (READ, 200),
    "GET /api/v1/events": (READ, 200),
    "GET /api/v1/events/stream": (READ, 200),
    "GET /api/v1/queues": (READ, 200),
    "GET /api/v1/runtimes": (READ, 200),
    "GET /api/v1/nodes": (READ, 200),
    "GET /api/v1/history": (READ, 200),
    "GET /api/v1/plugins": (READ, 200),
    "GET /api/v1/schemas/{of}": (READ, 200),
    "GET /api/v1/snapshots/{digest}": (READ, 404),
    "POST /api/v1/forecasts": (READ, 200, JOBS),
    "POST /api/v1/verbs/{name}": (READ, 404, {}),  # each verb has its own; see test_verbs.py
    "POST /api/v1/jobs": (SUBMIT, 201, JOBS),
    "POST /api/v1/checks": (SUBMIT, 200, JOBS),
    "PUT /api/v1/snapshots/{digest}": (SUBMIT, 400),
    "POST /api/v1/reruns": (OWNER, 201, {"jobs": ["job"], "overrides": {"suspend": True}}),
    "PATCH /api/v1/jobs/{job}": (OWNER, 200, {"priority": 1}),
    "POST /api/v1/jobs/{job}/stop": (OWNER, 200),
    "POST /api/v1/jobs/{job}/scale": (OWNER, 200, {"replicas": 2}),
    "POST /api/v1/jobs/{job}/suspend": (OWNER, 200),
    "POST /api/v1/jobs/{job}/resume": (OWNER, 200),
    "DELETE /api/v1/jobs/{job}": (OWNER, 202),
    "POST /api/v1/queues": (ADMIN, 201, {"name": "new"}),
    "PATCH /api/v1/queues/{name}": (ADMIN, 404, {"weight": 2}),
    "POST /api/v1/queues/{name}/open": (ADMIN, 404),
    "POST /api/v1/queues/{name}/close": (ADMIN, 404),
    "DELETE /api/v1/queues/{name}": (ADMIN, 404),
    "GET /api/v1/doctor": (ADMIN, 200),
    "GET /api/v1/tokens": (ADMIN, 200),
    "POST /api/v1/tokens": (ADMIN, 201, {"user": "new"}),
    "DELETE /api/v1/tokens/{name}": (ADMIN, 404),
}


@pytest.fixture(scope="module")
def tokens(shared_server):
    create = shared_server.create_token
    users = {name: create(name, grants=["local"]) for name in ("ana", "bo")}
    return users | {"viewer": create("eve", "viewer"), "admin": create("root", "admin")}


def error(response):
    return response.status_code, response.json()["error"]["field"]


def test_the_table_has_every_route(shared_server):
    paths = shared_server.http.get("/api/v1/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert routes == {*ROUTES, "GET /healthz"}


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_with_each_kind_of_token(shared_server, tokens, route):
    needs, success, *body = ROUTES[route]
    role = {"min_replicas": 1, "max_replicas": 2}
    keys = {"suspend": True, "env": {"KEY": "hunter2"}, "token": tokens["ana"]}
    job = shared_server.submit("true", role=role, **keys)
    method, path = route.format(job=job, name="absent", of="job", digest="0" * 64).split()
    query = {"replica": "worker-0", "follow": "false"}
    nobody = shared_server.http_as(None)

    def status(token):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        request = {"params": query, "json": body[0] if body else None, "headers": headers}
        with nobody.stream(method, path, **request) as response:
            assert "events/stream" in path or b"hunter2" not in response.read()
            return response.status_code

    before = shared_server.client.events(limit=1, newest=True, job=job)
    assert [status(None), status("wrong"), status(tokens["ana"][:-1])] == [401] * 3
    assert status(tokens["viewer"]) == (success if needs == READ else 403)
    assert status(tokens["bo"]) == (success if needs in (READ, SUBMIT) else 403)
    assert shared_server.client.events(limit=1, newest=True, job=job) == before
    assert status(tokens["admin" if needs == ADMIN else "ana"]) == success


def test_only_health_and_the_page_need_no_token(shared_server):
    http = shared_server.http_as(None)
    assert http.get("/healthz").json() == {"ok": True, "driver": "running"}
    for path in ("/", "/static/index.html"):
        assert "default-src 'none'" in http.get(path).headers["content-security-policy"]
    for path in ("/api/v1/openapi.json", "/docs", "/api/v1/absent", "/healthz/"):
        assert http.get(path).headers["www-authenticate"] == "Bearer"
    for path in ("/static/%2e%2e/_app.py", "/static/..%2f..%2fapi/v1/jobs", "/static/%00"):
        assert http.get(path).status_code == 404


def test_other_hosts_and_sites_are_refused(shared_server):
    def status(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return shared_server.http.get("/api/v1/jobs", headers=headers).status_code

    for host in ("localhost:1", "OARLOCK.example", "[::1]:8470", "192.0.2.1"):
        assert status(host=host) == 200
    for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80", ""):
        assert status(host=host) == 421
    assert status(origin=shared_server.url, sec_fetch_site="same-origin") == 200
    assert status(origin="http://evil.example") == status(origin="null") == 403
    assert status(sec_fetch_site="cross-site") == status(sec_fetch_site="same-site") == 403


def test_bad_bodies_are_refused_by_field(shared_server):
    def post(content, kind="application/json"):
        headers = {"content-type": kind}
        return error(shared_server.http.post("/api/v1/jobs", content=content, headers=headers))

    def spec(text):
        return post(f'{{"jobs": [{{"spec": {text}}}]}}')

    assert post(b" " * 70_000) == post(iter([b" " * 40_000] * 2)) == (413, "body")
    assert post("{") == post(b"\xff") == post(json.dumps(JOBS), "text/plain") == (400, "body")
    assert spec('{"name": NaN}') == spec(r'{"name": "\ud800"}') == (400, "body")
    assert spec('{"options": {"a": ' + '{"b": ' * 100 + "1" + "}" * 102)[0] == 400
    assert spec('{"roles": {"worker": {"replicas": 0}}}') == (400, "roles.worker.replicas")
    assert post('{"jobs": [{"spec": {}, "snapshot": "../x"}]}') == (400, "jobs.0.snapshot")
    assert post('{"job": []}') == (400, "job")
    assert error(shared_server.http.get("/api/v1/jobs?limit=0")) == (400, "limit")


def test_no_path_that_a_client_names_is_read(shared_server, tokens, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(JOBS["jobs"][0]["spec"]))
    for route in ("jobs", "checks", "forecasts"):
        body = {"jobs": [{"spec": str(tmp_path / "job.json")}]}
        assert "expected a table" in shared_server.http.post(f"/api/v1/{route}", json=body).text
    for snapshot in (None, False):
        keys = {"working_dir": str(tmp_path)}
        job = shared_server.submit("ls -A", snapshot=snapshot, options={"local": keys}, **keys)
        assert shared_server.client.wait(job).status == "succeeded"
        assert shared_server.oarlock.log(job) == ""
    spec = JOBS["jobs"][0]["spec"] | {"working_dir": str(tmp_path), "snapshot": True}
    refused = shared_server.http.post("/api/v1/jobs", json={"jobs": [{"spec": spec}]})
    assert error(refused) == (400, "snapshot")


def test_a_job_gets_the_base_environment_and_events_name_who_acted(
    oarlock, shared_server, tokens, monkeypatch
):
    monkeypatch.setenv("FROM_THE_CLIENT", "1")
    ana = shared_server.client_as(tokens["ana"])
    # Its supervisor's environment is no more private than its own.
    show = "env; cat /proc/$PPID/environ | tr '\\0' '\\n' | grep TOKEN; echo done; exec sleep 600"
    job = ana.submit({"roles": {"worker": {"command": show}}}, env={"OWN": "1"}).id
    for item in ana.follow(job):
        if b"done\n" in getattr(item, "data", b""):
            break
    shared_server.client_as(tokens["admin"]).stop(job)
    log = shared_server.oarlock.log(job)
    names = {line.partition("=")[0] for line in log.splitlines()}
    assert {"PATH", "BASE", "OWN"} <= names
    assert not {"FROM_THE_CLIENT", "KUBECONFIG", "OARLOCK_HOME", "OARLOCK_TOKEN"} & names
    assert shared_server.token not in log
    acts = [(event.type, event.actor) for event in ana.events(job) if event.actor]
    assert acts == [("queued", "ana"), ("stop-requested", "root")]
    shared_server.client_as(tokens["admin"]).queues.close("research")
    shared_server.client.queues.open("research")
    acts = [(e.type, e.actor) for e in ana.events() if e.queue == "research" and e.actor]
    assert acts[-2:] == [("queue-closed", "root"), ("queue-opened", "admin")]


def test_users_keep_to_their_queues_and_need_a_grant_to_run_locally(oarlock, shared_server, tokens):
    ana, job = shared_server.client_as(tokens["ana"]), JOBS["jobs"][0]["spec"]
    with pytest.raises(api.OarlockError, match="queue: ana may not use queue research"):
        ana.submit(job, queue="research")
    with pytest.raises(api.OarlockError, match="may not use queue research"):
        ana.update(ana.submit(job).id, queue="research")
    plain = shared_server.client_as(shared_server.create_token("cy", queues=["*"]))
    with pytest.raises(api.OarlockError, match=r"runtime: .* needs the grant local"):
        plain.submit(job, queue="research")
    assert shared_server.client.list(user="cy") == []


@pytest.mark.parametrize(
    ("plugin", "table", "field", "grant"),
    [
        ("kubernetes", {"pod_patch": {"spec": {}}}, "pod_patch", "pod-patch"),
        ("kubernetes", {"service_account": "x"}, "service_account", "service-accounts"),
        ("kubernetes", {"secret_env": {"A": {}}}, "secret_env", "secrets"),
        ("kubernetes", {"env_from_secrets": ["x"]}, "env_from_secrets", "secrets"),
        ("kubernetes", {"pull_secrets": ["x"]}, "pull_secrets", "secrets"),
        ("kubernetes", {"volumes": [{"secret": "x"}]}, "volumes.0.secret", "secrets"),
        ("kubernetes", {"volumes": [{"config_map": "x"}]}, "volumes.0.config_map", "secrets"),
        ("kubernetes", {"volumes": [{}, {"host_path": ""}]}, "volumes.1.host_path", "host-paths"),
        ("kubernetes", {"volumes": [{"source": {}}]}, "volumes.0.source", "pod-patch"),
        ("kubernetes", {"future": False}, "future", "options.kubernetes"),
        ("mpi", {"ssh": {}}, "ssh", "options.mpi"),
    ],
)
def test_options_are_allowed_by_list(plugin, table, field, grant):
    options = {"options": {plugin: table}}
    for keys, where in (
        ({"roles": {"worker": {}}, **options}, "options"),
        ({"roles": {"worker": options}}, "roles.worker.options"),
    ):
        spec = api.JobSpec.model_validate({"queue": "q", **keys})
        with pytest.raises(api.InputError, match=f"needs the grant {grant};") as caught:
            check_job(user(), spec, "kubernetes")
        assert caught.value.field == f"{where}.{plugin}.{field}"
        check_job(user(grant), spec, "kubernetes")


def test_ordinary_cluster_jobs_need_no_grant():
    pod = {"volumes": [{"path": "/data", "claim": "data"}], "node_selector": {"a": "b"}}
    options = {"kubernetes": pod | {"pod_patch": {}}, "pytorch": {"launcher": "none"}}
    spec = api.JobSpec(queue="q", roles={"w": {}}, options=options, annotations={"note": "x"})
    check_job(user(), spec, "kubernetes")
    with pytest.raises(api.InputError, match=r"grant runtime\.slurm"):
        check_job(user("local"), spec, "slurm")
    apparmor = {"container.apparmor.security.beta.kubernetes.io/main": "unconfined"}
    with pytest.raises(api.InputError, match="grant pod-patch"):
        check_job(user(), spec.model_copy(update={"annotations": apparmor}), "kubernetes")


def user(*grants):
    return Token(id="1", user="ana", role="user", queues=("q",), grants=grants)


@pytest.mark.parametrize("remote", [False, True])
def test_tokens_are_made_and_revoked_by_command(oarlock, shared_server, remote):
    env = shared_server.env if remote else {"OARLOCK_HOME": str(shared_server.oarlock.home)}
    secret = oarlock("token", "create", "di", "--grant", "local", env=env).stdout.strip()
    stored = shared_server.oarlock.home / "server/tokens.json"
    assert secret not in stored.read_text()
    assert hashlib.sha256(secret.encode()).hexdigest() in stored.read_text()
    assert stored.stat().st_mode & 0o777 == 0o600
    http = shared_server.http_as(secret)
    me = http.get("/api/v1/whoami").json()
    assert (me["user"], me["queues"], me["grants"]) == ("di", ["default"], ["local"])
    assert me in oarlock.json("token", "list", env=env)
    with http.stream("GET", "/api/v1/events/stream") as stream:
        oarlock("token", "revoke", "di", env=env)
        assert b"was revoked" in stream.read()
    assert http.get("/api/v1/whoami").status_code == 401


def test_a_mistyped_grant_is_refused(shared_server):
    for keys, field in (
        ({"grants": ["locl"]}, "grants"),
        ({"role": "admin", "queues": ["q"]}, "queues"),
        ({"user": "a b"}, "user"),
    ):
        refused = shared_server.http.post("/api/v1/tokens", json={"user": "x", **keys})
        assert error(refused) == (400, field)
