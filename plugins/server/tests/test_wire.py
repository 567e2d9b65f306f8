"""Version 1 of the API only grows, and each end copes with a later other end."""

import json

import httpx
import pytest

import oarlock as api
from oarlock_server._transport import Transport

JOB = {"roles": {"worker": {"command": "true"}}}


@pytest.fixture
def answering(oarlock, monkeypatch):
    """A client of a stand-in, which is a function from a request to a reply."""

    def make(handler):
        monkeypatch.setenv("OARLOCK_SERVER", "http://127.0.0.1")
        http = httpx.Client(base_url="http://127.0.0.1", transport=httpx.MockTransport(handler))
        monkeypatch.setattr(Transport, "_http", http)
        return api.Client()

    return make


def test_a_client_sends_no_defaults_and_skips_keys_that_it_does_not_know(answering):
    def check(request):
        [entry] = json.loads(request.content)["jobs"]
        assert entry["spec"] == JOB | {"priority": 1, "snapshot": True}
        spec = {"later": 1, "priority": 1, "roles": {"worker": {"command": "true", "later": 1}}}
        checked = {"spec": spec, "manifests": [], "snapshot_limit": 1, "later": 1}
        return httpx.Response(200, json=[checked])

    with answering(check) as client:
        [spec] = client.validate(JOB, priority=1)
    assert (spec.priority, spec.roles["worker"].command) == (1, "true")


def test_a_client_skips_messages_and_items_that_it_does_not_know(answering):
    chunk = {"replica": "worker-0", "attempt": 1, "dropped": 0, "text": "hi", "later": 1}
    frames = [("later", {"a": 1}), ("output", [{"later": {}}, chunk]), ("end", {})]
    text = "".join(f"event: {kind}\ndata: {json.dumps(data)}\n\n" for kind, data in frames)
    headers = {"content-type": "text/event-stream"}
    with answering(lambda _: httpx.Response(200, text=text, headers=headers)) as client:
        assert [chunk.data for chunk in client.logs("job")] == [b"hi"]


def later(value, status="hibernating"):
    """As a later server might send it: with a new key in each table, and new states."""
    if isinstance(value, list):
        return [later(item, status) for item in value]
    if not isinstance(value, dict):
        return value
    kept = ("roles", "labels", "annotations", "env", "options", "commands", "held_for")
    grown = {key: v if key in kept else later(v, status) for key, v in value.items()}
    if "roles" in value:
        grown["roles"] = {name: later(role) for name, role in value["roles"].items()}
    return grown | {key: status for key in ("status", "state") if key in value} | {"later": 2}


@pytest.fixture
def of_a_later_server(answering, shared_server):
    def relay(request):
        path = f"/api/v1{request.url.raw_path.decode()}"
        headers = {"content-type": "application/json"}
        real = shared_server.http.request(
            request.method, path, content=request.content, headers=headers
        )
        return httpx.Response(real.status_code, json=later(real.json()))

    with answering(relay) as client:
        yield client


def test_a_client_reads_all_that_a_later_server_says(of_a_later_server, shared_server):
    client, job = of_a_later_server, shared_server.submit("true", role={"resources": {"cpu": 1}})
    real = shared_server.client.wait(job)
    for info in (client.status(job), client.list(limit=1)[0]):
        assert (info.id, info.commands) == (job, real.commands)
        assert info.resources.quantities() == {"cpu": 1, "later": 2}
        assert [replica.status for replica in info.replicas] == ["hibernating"]
    assert client.attempts(job)[0].replicas[0].exit_code == 0
    assert client.events(job) == shared_server.client.events(job)
    assert [(q.state, q.max["later"]) for q in client.queues.list()] == [("hibernating", 2)]
    assert client.nodes().total["later"] == 2
    assert client.plugins() == shared_server.client.plugins()
    assert client.read_log(job, api.LogRequest(replica="worker-0")).data == b""
    assert client.validate(JOB)[0].roles["worker"].command == "true"
    with pytest.raises(api.NotFoundError, match="absent"):
        client.status("absent")


def test_an_unknown_status_is_named_and_never_taken_for_success(of_a_later_server, shared_server):
    job = shared_server.submit("true", suspend=True)
    assert of_a_later_server.status(job).status == "pending"
    with pytest.raises(TimeoutError):
        of_a_later_server.wait(job, timeout=0)
    shared_server.client.resume(job)
    ended = of_a_later_server.wait(job)
    assert ended.status == "terminated"
    assert ended.reason == "its status is 'hibernating', which needs a newer Oarlock"


@pytest.mark.parametrize("reply", [[], {"status": []}, {"resources": 3}, {"resources": {"a": "b"}}])
def test_a_reply_that_no_release_would_send_is_still_refused(answering, reply):
    client = answering(lambda _: httpx.Response(200, json=reply))
    with client, pytest.raises(api.OarlockError, match="not as an Oarlock server"):
        client.status("job")


def test_an_unknown_parameter_gets_a_warning(shared_server):
    job = shared_server.submit("true")
    for path in ("jobs", f"jobs/{job}"):
        reply = shared_server.http.get(f"/api/v1/{path}?statsu=failed").raise_for_status()
        said = json.loads(reply.headers["oarlock-warnings"])
        assert said == ["the server ignored the unknown parameter 'statsu'"]
    assert "oarlock-warnings" not in shared_server.http.get("/api/v1/jobs?status=failed").headers


def test_an_error_says_which_of_several_jobs_is_wrong(shared_server):
    body = {"jobs": [{"spec": JOB}, {"spec": JOB | {"timeout": "soon"}}]}
    error = shared_server.http.post("/api/v1/jobs", json=body).json()["error"]
    assert (error["source"], error["field"]) == ("jobs.1", "timeout")


def test_refusals_are_described_as_json_and_health_answers_head(shared_server):
    paths = shared_server.http.get("/api/v1/openapi.json").json()["paths"]
    for path in ("/metrics", "/api/v1/events/stream", "/api/v1/jobs"):
        assert [*paths[path]["get"]["responses"]["4XX"]["content"]] == ["application/json"]
    assert shared_server.http_as(None).head("/healthz").status_code == 200
