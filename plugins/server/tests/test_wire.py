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
    with answering(lambda _: httpx.Response(200, text=text)) as client:
        assert [chunk.data for chunk in client.logs("job")] == [b"hi"]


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
