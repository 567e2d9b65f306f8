"""Real jobs, a real controller and a real server, with endpoints on loopback."""

import os
import re
import signal
import socket

import pytest

import oarlock as api
from endpoints import SECRET, MailServer, notify_table
from oarlock_notify._options import JobOptions, NotifyOptions
from scratch import eventually

pytestmark = pytest.mark.slow

MARKUP = '<b>&amp; <a href="x">*loss*</a>'
URL = f"json://user:{SECRET}@127.0.0.1:1/{SECRET}"


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_failure_reaches_each_live_address_once_and_no_address_is_shown(
    oarlock, endpoint, closed_port
):
    hook, hanging, ntfy, mail = endpoint(), endpoint(), endpoint(), endpoint(MailServer)
    hanging.answering.clear()
    dead = f"json://127.0.0.1:{closed_port}/{SECRET}"
    others = [f"ntfy://{ntfy.address}/{SECRET}?mode=private", f"{mail.url}&format=html"]
    oarlock.configure(
        notify_table(f"{hanging.url}?rto=200", dead, hook.url, *others, retry_for="2s")
    )
    oarlock.write("train.py", f"print({MARKUP!r})\nraise ValueError('bad data')")
    ran = oarlock("-v", "run", "--name", "train", "--", "python", "train.py", status=1)
    eventually(lambda: hook.messages and ntfy.messages and mail.messages and hanging.tries)
    oarlock("run", "--name", "next", "--", "true")
    eventually(lambda: len(hook.messages) == 2)
    assert not hanging.messages
    hanging.answering.set()
    eventually(lambda: not oarlock.processes())

    assert hook.titles == ntfy.titles == hanging.titles == ["train failed", "next succeeded"]
    assert [message["subject"] for message in mail.messages] == hook.titles
    assert [message["type"] for message in hook.messages] == ["failure", "success"]
    body = hook.messages[0]["message"]
    assert re.match(rf"Job train \({oarlock.client.status('train').id}\) failed after \d", body)
    assert re.search(r"Cause: worker-0 exited .* ValueError: bad data\n", body)
    assert f"Last lines of worker-0:\n{MARKUP}\nTraceback" in body
    html = mail.messages[0].get_body(["html"]).get_content()
    assert "&lt;b&gt;&amp;amp;" in html
    assert "<a " not in html

    log = (oarlock.home / "driver.log").read_text()
    assert "address 2: it could not be reached, or did not answer; gave up on" in log
    shown = [log, ran.stdout, ran.stderr]
    for command in ["doctor", "plugins", "schema config", "status train --json", "events"]:
        result = oarlock("-v", *command.split())
        shown += [result.stdout, result.stderr]
    shown += [path.read_text("latin-1") for path in oarlock.home.glob("plugins/notify*")]
    assert SECRET not in "".join(shown)

    oarlock.write("job.toml", '[roles.worker]\ncommand = "true"\n[options.notify]\non = "started"')
    imports = oarlock("validate", "job.toml", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "oarlock_notify._options" in imports
    assert not re.search(r"apprise|oarlock_notify\._outbox", imports)

    oarlock.configure(notify_table(f"slack://{SECRET}"))
    refused = "".join(oarlock.start("-v", "submit", "job.toml").communicate())
    assert "address 1 is not valid for Slack" in refused
    assert SECRET not in refused


def test_a_summary_comes_once_though_the_controller_is_killed_as_it_is_sent(oarlock, endpoint):
    hook = endpoint()
    hook.answering.clear()
    oarlock.configure(notify_table(f"{hook.url}?rto=200", quiet_time=0))
    oarlock.submit("--name", "tune", "--grid", "code=0,0,1", "--", "sh", "-c", "exit {code}")
    eventually(lambda: hook.tries)
    os.kill(first := oarlock.controller(), signal.SIGKILL)
    # No job is live, and yet a command starts another.
    eventually(lambda: oarlock.client.list() and oarlock.controller() != first)
    hook.answering.set()
    eventually(lambda: not oarlock.processes())
    assert [one["title"] for one in hook.tries] == ["Sweep tune failed: 2 succeeded, 1 failed"]
    assert "failed with code=1" in hook.messages[0]["message"]
    oarlock.client.list()
    assert not oarlock.processes()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (notify_table(URL, f"slak://{SECRET}"), "address 2 begins with a service that Apprise"),
        (notify_table(f"https://127.0.0.1/{SECRET}"), "address 1 is no webhook"),
        (notify_table(SECRET), "address 1 does not begin with a service"),
        (notify_table(f"{URL}, {URL}"), "address 1 holds several"),
        (notify_table([URL]), "address 1 is not text"),
        (notify_table(URL, on=URL), "event 1 is unknown"),
        (notify_table(URL, on="faild"), "did you mean 'failed'"),
        (notify_table(retry_for=URL), "expected a duration"),
        (f'[options.notify]\nurl = "{URL}"', "did you mean 'urls'"),
        (f'[options.notify]\n"{URL}" = true', "stands as a key"),
        (f'[options.notify]\nurls = {{ a = "{URL}" }}', "expected a list"),
        (f'[options.notfy]\nurls = ["{URL}"]', "did you mean 'notify'"),
        (f'[options]\nnotify = "{URL}"', "expected a table"),
        (f'[[options.notify]]\nurls = ["{URL}"]', "expected a table"),
        (f'[options.notify]\nurls = ["{URL}]', "not valid TOML"),
        (f"[options.notify]\nurls = [\n{URL}\n]", "not valid TOML"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_bad_configuration_is_refused_without_its_address(oarlock, caplog, config, expected):
    caplog.set_level("DEBUG")
    oarlock.configure(config)
    with pytest.raises(api.InputError, match=expected) as raised:
        oarlock.client.list()
    shown = f"{raised.value} {raised.value!r} {oarlock.client.doctor()} {caplog.text}"
    assert SECRET not in shown


def test_options_do_not_show_an_address():
    options = NotifyOptions(urls=URL, on="FAILED")
    assert options.on == ("failed",)
    assert SECRET not in f"{options!r} {options.model_dump()} {options.model_dump_json()}"
    for model in (NotifyOptions, JobOptions):
        with pytest.raises(ValueError, match="address") as raised:
            model(urls=[URL, 1])
        assert SECRET not in f"{raised.value} {raised.value!r}"


def test_a_server_sends_messages_and_serves_no_address(oarlock, server, endpoint, closed_port):
    server.start("-v")
    token, warnings = server.create_token("ana", grants=["local"]), []
    client = server.client_as(token, warn=warnings.append)
    job = {"name": "train", "roles": {"worker": {"command": "echo done"}}, "snapshot": False}
    client.run(job, options={"notify": {"on": "succeeded"}})
    assert any("no message will be sent" in warning for warning in warnings)

    hook, dead = endpoint(), f"json://127.0.0.1:{closed_port}/{SECRET}"
    oarlock.configure(notify_table(dead, hook.url, on="failed", retry_for=0))
    with pytest.raises(api.InputError, match="from the configuration alone") as refused:
        client.submit(job, options={"notify": {"urls": [URL]}})
    eventually(lambda: oarlock.client._connection.host.store.facts.observed.get("notify"))
    ran = client.run(job, options={"notify": {"on": "succeeded"}}).id
    eventually(lambda: hook.messages and "gave up on 1 message" in server.log())
    assert hook.titles == ["train succeeded"]
    assert re.search(
        r"\nuser ana, .*\n\nLast lines of worker-0:\ndone$", hook.messages[0]["message"]
    )

    shown = [str(refused.value)]
    for broken in ("", f'[options]\nnotify = "{URL}"', f'[options.notify]\nurls = ["{URL}'):
        if broken:
            oarlock.configure(broken)
            response = server.http.post("/api/v1/jobs", json={"jobs": [{"spec": job}]})
            assert response.is_error
            shown.append(response.text)
        routes = server.http.get("/api/v1/openapi.json").json()["paths"]
        plain = [path for path in routes if "get" in routes[path] and "stream" not in path]
        assert len(plain) > 10
        for path in plain:
            path = path.replace("{of}", "config")
            shown.append(server.http.get(re.sub(r"\{\w+\}", ran, path)).text)
    assert SECRET not in "".join([*shown, server.log()])
