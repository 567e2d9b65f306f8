"""Tokens that expire, and tokens that name a Unix account. No job runs as one here."""

import json
import re
from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import pytest

import oarlock as api
from granting import check_job
from oarlock_server._grants import check_account
from oarlock_server._tokens import Token, Tokens

JOB = {"roles": {"worker": {"command": "sleep 600"}}, "snapshot": False}


def expire(server, user):
    """As if its time had come."""
    path = Tokens(server.oarlock.home).path
    table = {
        re.sub(r"expires_at=[0-9.]+", "expires_at=86400", key) if row["user"] == user else key: row
        for key, row in json.loads(path.read_text()).items()
    }
    path.with_suffix(".test").write_text(json.dumps(table))
    path.with_suffix(".test").rename(path)


def test_a_token_expires_and_its_streams_downloads_and_sessions_end(oarlock, shared_server):
    server, words = shared_server, "the token expired on 1970-01-02 at 00:00 UTC"
    flags = ("--grant", "local", "--expires", "30d")
    secret = oarlock("token", "create", "ana", *flags, env=server.env).stdout.strip()
    http, ana = server.http_as(secret), server.client_as(secret)
    me = http.get("/api/v1/whoami").json()
    assert me["expires_at"] - me["created_at"] == pytest.approx(30 * 86400)
    script = "truncate -s 200M $OARLOCK_OUTPUT_DIR/big; echo up; exec sleep 600"
    job = ana.submit({**JOB, "roles": {"worker": {"command": script}}}).id
    next(item for item in ana.follow(job) if isinstance(item, api.LogChunk))
    session = {"job": job, "session": "s" * 16}
    ana.call("exec-open", **session, command=["cat"])
    with (
        http.stream("GET", f"/api/v1/jobs/{job}/logs/stream") as logs,
        http.stream("GET", "/api/v1/events/stream") as events,
        http.stream("GET", f"/api/v1/jobs/{job}/files") as download,
    ):
        expire(server, "ana")
        assert words in logs.read().decode()
        assert words in events.read().decode()
        with pytest.raises(httpx.RemoteProtocolError):
            download.read()
    with pytest.raises(api.OarlockError, match=words):
        ana.call("exec-read", **session)
    assert "(expired)" in oarlock("token", "list", env=server.env).stdout
    assert server.client.status(job).status == "running"
    server.client.delete(job, remove_output=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"expires": "soon"}, "expires: 'soon' is not a duration"),
        ({"expires": ""}, "expires: '' is not a duration"),
        ({"expires": "0"}, "expires: is no time at all"),
        ({"expires": "30"}, "expires: '30' needs a unit"),
        ({"expires": "12-01"}, "expires: '12-01' needs a unit"),
        ({"account": ""}, "account: is empty"),
        ({"account": "no-such-account"}, "no-such-account"),
        ({"account": "ana", "grants": ["local"]}, "account: cannot go with the grant local"),
        ({"account": "ana", "role": "viewer"}, "account: is not for a viewer"),
        ({"role": "viewer", "queues": ["*"]}, "name each private queue"),
    ],
)
def test_a_token_that_cannot_be_meant_is_refused(shared_server, keys, message):
    with pytest.raises(api.InputError, match=message):
        shared_server.client.tokens.create(user="refused", **keys)
    assert "refused" not in [token.user for token in shared_server.client.tokens.all()]


def test_an_account_stands_in_for_the_grant_local_and_no_other():
    token = Token(id="1", user="ana", role="user", queues=("q",), account="ana")
    spec = api.JobSpec(queue="q", roles={"w": {}})
    check_job(token, spec, "local")
    with pytest.raises(api.InputError, match=r"grant runtime\.slurm"):
        check_job(token, spec, "slurm")


def test_an_accounts_token_stays_out_of_a_job_that_runs_as_the_server(oarlock, shared_server):
    server = shared_server
    job = server.client_as(server.create_token("bo", grants=["local"])).submit(JOB).id
    secret = server.create_token("bo", account="bo-unix")
    assert server.http_as(secret).get("/api/v1/whoami").json()["account"] == "bo-unix"
    assert "bo-unix" in oarlock("token", "list", env=server.env).stdout
    bo = server.client_as(secret)
    for request in (
        lambda: bo.call("exec-open", job=job, session="s" * 16, command=["true"]),
        lambda: bo.call("stack", job=job),
        lambda: bo.call("files", job=job),
        lambda: bo.read_files(job),
        lambda: bo.rerun([job], resume=True),
    ):
        with pytest.raises(api.OarlockError, match="runs as the server's account, and this token"):
            request()
    assert bo.stop(job).status == "terminated"


@pytest.mark.parametrize(
    ("keys", "allowed"),
    [
        ({"account": "ana"}, {None, "ana"}),
        ({}, {None, ""}),
        ({"grants": ("local",)}, {None, "", "ana", "bo"}),
        ({"role": "admin", "account": "ana"}, {None, "", "ana", "bo"}),
    ],
)
def test_which_accounts_a_token_may_act_as(keys, allowed):
    token, job = (
        Token(**{"id": "1", "user": "ana", "role": "user", **keys}),
        SimpleNamespace(id="j"),
    )
    for account in (None, "", "ana", "bo"):
        with nullcontext() if account in allowed else pytest.raises(api.InputError):
            check_account(token, job, account, "look")
