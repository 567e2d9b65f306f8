"""Who may do what, on every route."""

import hashlib
import json

import pytest

import oarlock as api
from granting import check_job, plugin_classes
from oarlock_server._app import make_app
from oarlock_server._tokens import Token

CONFIG = """
[runtimes.local]
capacity = { cpu = 4, gpu = 0 }

[queues.research]

[queues.clinic]
private = true

[options.server]
names = ["oarlock.example"]
max_body = "64Ki"
env = { BASE = "configured" }
"""
JOBS = {"jobs": [{"spec": {"suspend": True, "roles": {"worker": {"command": "true"}}}}]}
# Every token may READ, and may have a job's DETAIL unless its queue is private.
READ, DETAIL, SUBMIT, OWNER, ADMIN = "read", "detail", "submit", "owner", "admin"
# Who may call it, what they get, and a body.
ROUTES = {
    "GET /api/v1/openapi.json": (READ, 200),
    "GET /metrics": (READ, 200),
    "GET /api/v1/whoami": (READ, 200),
    "GET /api/v1/jobs": (READ, 200),
    "GET /api/v1/jobs/{job}": (READ, 200),
    "GET /api/v1/jobs/{job}/attempts": (DETAIL, 200),
    "GET /api/v1/jobs/{job}/outputs": (DETAIL, 200),
    "GET /api/v1/jobs/{job}/logs": (DETAIL, 200),
    "GET /api/v1/jobs/{job}/logs/stream": (DETAIL, 200),
    "GET /api/v1/jobs/{job}/files": (OWNER, 404),
    "GET /api/v1/sweeps": (READ, 200),
    "GET /api/v1/events": (DETAIL, 200),
    "GET /api/v1/events/stream": (DETAIL, 200),
    "GET /api/v1/queues": (READ, 200),
    "GET /api/v1/runtimes": (READ, 200),
    "GET /api/v1/nodes": (READ, 200),
    "GET /api/v1/history": (READ, 200),
    "GET /api/v1/plugins": (READ, 200),
    "GET /api/v1/schemas/{of}": (READ, 200),
    "GET /api/v1/snapshots/{digest}": (READ, 404),
    "POST /api/v1/forecasts": (READ, 200, JOBS),
    "POST /api/v1/verbs/{name}": (READ, 404, {}),  # each verb has its own, below
    "POST /api/v1/jobs": (SUBMIT, 201, JOBS),
    "POST /api/v1/checks": (SUBMIT, 200, JOBS),
    "PUT /api/v1/snapshots/{digest}": (SUBMIT, 400),
    "POST /api/v1/reruns": (OWNER, 201, {"jobs": ["{job}"], "overrides": {"suspend": True}}),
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
SESSION = {"job": "{job}", "session": "s" * 16}
# The same, with its arguments. The job has never started, which some of them refuse.
VERBS = {
    "exec-close": (OWNER, 404, SESSION),
    "exec-open": (OWNER, 409, SESSION),
    "exec-read": (OWNER, 404, SESSION),
    "exec-write": (OWNER, 404, SESSION),
    "files": (OWNER, 200, {"job": "{job}"}),
    "metrics": (DETAIL, 200, {"jobs": ["{job}"]}),
    "points": (DETAIL, 200, {"sweep": "{sweep}"}),
    "stack": (OWNER, 409, {"job": "{job}"}),
    "stalls": (DETAIL, 200, {"job": "{job}"}),
    "top": (DETAIL, 200, {"job": "{job}"}),
    "usage": (READ, 200, {}),
    "usage-history": (DETAIL, 200, {"job": "{job}"}),
    "volcano-settings": (ADMIN, 200, {}),
}
CALLS = ROUTES | {f"POST /api/v1/verbs/{name}": row for name, row in VERBS.items()}
NEED_NO_TOKEN = {"GET /healthz", "HEAD /healthz", "GET /", "HEAD /", "MOUNT /static"}
MARKER = "c0ffee5ec2e7"


@pytest.fixture(scope="module")
def tokens(shared_server):
    create = shared_server.create_token
    users = {name: create(name, grants=["local"]) for name in ("ana", "bo")}
    return users | {
        "viewer": create("eve", "viewer"),
        "admin": create("root", "admin"),
        "expired": create("root", "admin", expires="1ms"),
        "doctor": create("doc", queues=["clinic"], grants=["local"]),
        "auditor": create("aud", "viewer", queues=["clinic"]),
        "all queues": create("al", queues=["*"], grants=["local"]),
        "namesake": create("doc", "viewer"),
    }


@pytest.fixture(scope="module")
def public_sweep(shared_server, tokens):
    job = shared_server.submit("echo {n}", sweep={"grid": {"n": [1]}}, suspend=True, snapshot=False)
    return shared_server.client.status(job).point.sweep


@pytest.fixture(scope="module")
def private(shared_server, tokens):
    """A sweep's point that has run and failed, with the marker in each of its details."""
    script = f"""echo '{{"{MARKER}": 1}}' > $OARLOCK_OUTPUT_DIR/metrics.json
        echo {{value}} > $OARLOCK_OUTPUT_DIR/{MARKER}; echo Error: {MARKER} >&2; exit 3"""
    spec = {
        "name": "trial",
        "snapshot": False,
        "queue": "clinic",
        "roles": {MARKER: {"command": script}},
        "sweep": {"grid": {"value": [MARKER]}},
        **{key: {MARKER: MARKER} for key in ("env", "labels", "annotations")},
    }
    body = {"jobs": [{"spec": spec, "git_commit": MARKER}]}
    http = shared_server.http_as(tokens["doctor"])
    job = shared_server.client.wait(http.post("/api/v1/jobs", json=body).json()["jobs"][0]["id"])
    assert MARKER in job.reason
    http.patch(f"/api/v1/jobs/{job.id}", json={"labels": {"note": MARKER}}).raise_for_status()
    return job


def error(response):
    return response.status_code, response.json()["error"]["field"]


def attempt(http, route, token, job, sweep, /, **query):
    """The status and the text of the reply; of an endless stream, as far as its second event."""
    method, path = route.format(job=job, name="absent", of="job", digest="0" * 64).split()
    body = json.dumps(next(iter(CALLS[route][2:]), None))
    body = json.loads(body.replace("{job}", job).replace("{sweep}", sweep))
    headers = {"authorization": f"Bearer {token}"} if token else {}
    with http.stream(method, path, params=query, json=body, headers=headers) as response:
        text = ""
        for piece in response.iter_text():
            text += piece
            if "events/stream" in path and "event: event" in text:
                break
        return response.status_code, text


def test_the_tables_have_every_route_and_every_verb():
    routes = {
        f"{method} {route.path}"
        for route in make_app(None)._app.routes
        for method in getattr(route, "methods", ["MOUNT"])
    }
    assert routes == {*ROUTES, *NEED_NO_TOKEN, "HEAD /api/v1/openapi.json"}
    assert {kind.name for kind in plugin_classes() if issubclass(kind, api.Verb)} == {*VERBS}


@pytest.mark.parametrize("route", CALLS)
def test_each_route_with_each_kind_of_token(shared_server, tokens, public_sweep, route):
    needs, success, *_ = CALLS[route]
    role = {"min_replicas": 1, "max_replicas": 2}
    keys = {"suspend": True, "env": {"KEY": "hunter2"}, "token": tokens["ana"]}
    job = shared_server.submit("true", role=role, **keys)
    query = {"replica": "worker-0", "follow": "false"} if "/logs" in route else {}
    query |= {"job": job, "after": 0} if "/events" in route else {}
    nobody = shared_server.http_as(None)

    def status(token):
        code, text = attempt(nobody, route, token, job, public_sweep, **query)
        assert "hunter2" not in text
        return code

    before = shared_server.client.events(limit=1, newest=True, job=job)
    for token in (None, "wrong", tokens["ana"][:-1], tokens["expired"]):
        assert status(token) == 401
    assert status(tokens["viewer"]) == (success if needs in (READ, DETAIL) else 403)
    assert status(tokens["bo"]) == (success if needs in (READ, DETAIL, SUBMIT) else 403)
    assert shared_server.client.events(limit=1, newest=True, job=job) == before
    assert status(tokens["admin" if needs == ADMIN else "ana"]) == success


def test_no_reply_to_an_outsider_holds_a_detail_of_a_private_job(shared_server, tokens, private):
    nobody, sweep = shared_server.http_as(None), private.point.sweep
    first = shared_server.client.events(private.id)[0].id

    def ask(route, who, job=private.id, sweep=sweep, /, **query):
        query |= {"replica": f"{MARKER}-0"} if "/logs" in route else {}
        return attempt(nobody, route, tokens[who], job, sweep, **query)

    telling = set()
    for route, (needs, success, *_) in CALLS.items():
        events = {"after": first - 1} if "/events" in route else {}
        for job, name in ((private.id, sweep), (private.name, "trial"), (private.id[:-2], sweep)):
            for who in ("viewer", "namesake", "all queues"):
                query = events and events | {"job": job}
                status, text = ask(route, who, job, name, **query)
                allowed = needs == READ or (needs, who) == (SUBMIT, "all queues")
                assert status == (success if allowed else 403), (route, who, text)
                assert needs != DETAIL or "is in the private queue clinic" in text
                assert MARKER not in text, (route, who)
            if "{job}" not in f"{route} {CALLS[route]}":
                break
        if events:  # those of every job
            status, text = ask(route, "all queues", **events)
            assert (status, private.id in text, MARKER in text) == (200, True, False)
        if needs in (READ, DETAIL):
            status, text = ask(route, "auditor", **events)
            assert status != 403
            telling |= {route.rpartition("/v1")[2]} if MARKER in text else set()
    assert telling >= {
        *("/jobs", "/jobs/{job}", "/jobs/{job}/attempts", "/jobs/{job}/logs", "/sweeps"),
        *("/jobs/{job}/logs/stream", "/events", "/events/stream"),
        *("/verbs/metrics", "/verbs/points"),
    }, "a member gets the marker in these"
    for query in ({"fold": True}, {"sweep": sweep}, {"search": "trial"}, {"user": "doc"}):
        text = ask("GET /api/v1/jobs", "viewer", **query)[1]
        assert (private.id in text, MARKER in text) == (True, False)
    for query in ({"label": MARKER}, {"label": f"note={MARKER}"}, {"search": MARKER}):
        assert json.loads(ask("GET /api/v1/jobs", "viewer", **query)[1])["jobs"] == []
    assert private.id in ask("GET /api/v1/jobs", "auditor", label=MARKER)[1]
    for word in (private.id, private.name, sweep, "trial"):
        for key in ("after", "after_any"):
            with pytest.raises(api.InputError, match="belongs to doc"):
                shared_server.client_as(tokens["bo"]).submit(JOBS["jobs"][0]["spec"] | {key: word})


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
