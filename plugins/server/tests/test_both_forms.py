"""One suite for the client and the commands, run on a local home and through a server."""

import json
import signal
import uuid
from types import SimpleNamespace

import pytest

import oarlock as api
from oarlock._cli.output import length
from scratch import eventually

CONFIG = """
[runtimes.local]
capacity = { cpu = 4, gpu = 0 }

[runtimes.other]
type = "local"
capacity = { cpu = 1, gpu = 0 }

[queues.secret]
private = true

[queues.narrow]
max = { cpu = 1 }
"""
FOREVER = "echo up; exec sleep 600"
LIVE = [status for status in api.JobStatus if not status.final]


@pytest.fixture(params=["local", "remote"])
def form(request, oarlock, monkeypatch):
    """Makes `oarlock` commands, and the `client` that this returns, local or remote."""
    if request.param == "remote":
        for name, value in request.getfixturevalue("shared_server").env.items():
            monkeypatch.setenv(name, value)
    else:
        oarlock.configure(CONFIG)
    warnings = []
    with api.Client(warn=warnings.append) as client:
        assert isinstance(client, api.RemoteClient) == (request.param == "remote")
        yield SimpleNamespace(client=client, warnings=warnings)
        for live in client.list(statuses=LIVE):
            client.stop(live.id, force=True)
    assert oarlock.home.exists() == (request.param == "local")


@pytest.fixture
def client(form):
    return form.client


def job(command, role=None, **keys):
    return {"roles": {"worker": {"command": command, **(role or {})}}, **keys}


def text(items):
    return b"".join(item.data for item in items if isinstance(item, api.LogChunk))


def running(client, job_id):
    eventually(lambda: client.status(job_id).status == "running" and text(client.logs(job_id)))


def test_both_backends_have_every_verb():
    from oarlock._plugins.names import BUILT_IN_VERBS
    from oarlock_server._backend import _ROUTES, HttpBackend
    from oarlock_server._transport import Transport

    verbs = {name for name in vars(api.Client) if not name.startswith("_")}
    # These are made of others, or concern only this process.
    verbs -= {"run", "submit_all", "jobs", "call", "close", "policies"}
    verbs |= {f"queues.{name}" for name in vars(type(api.Client("x").queues)) if name[0] != "_"}
    assert verbs == {*BUILT_IN_VERBS} == {*_ROUTES, *HttpBackend(Transport(print), None)._methods}


def test_run_uses_the_folder_streams_logs_and_exits_with_the_verdict(oarlock, form):
    oarlock.write("lib/words.txt", "caf\u00e9\n")
    oarlock.write("job.toml", 'ttl = 0\n[roles.worker]\ncommand = "cat lib/words.txt; exit 3"')
    failed = oarlock("run", "job.toml", status=1)
    assert failed.stdout == "caf\u00e9\n"
    assert "worker-0 exited with code 3" in failed.stderr
    printed = oarlock("run", "-n", 2, "-e", "A=3.10", "--", "sh", "-c", "echo $A").stdout
    assert sorted(printed.splitlines()) == ["[worker-0] 3.10", "[worker-1] 3.10"]


def test_a_manifest_runs_in_its_folder(oarlock, form):
    oarlock.write("sub/words.txt", "found\n")
    template = {"spec": {"containers": [{"name": "c", "command": ["cat", "words.txt"]}]}}
    manifest = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": {"name": "m"}}
    manifest["spec"] = {"tasks": [{"name": "w", "replicas": 1, "template": template}]}
    path = oarlock.write("sub/m.json", json.dumps(manifest))
    assert oarlock("run", path).stdout == "found\n"
    unshipped = form.client.run(path, snapshot=False).status
    assert unshipped == ("failed" if isinstance(form.client, api.RemoteClient) else "succeeded")


def test_ctrl_c_stops_the_job(oarlock, client):
    process = oarlock.start("run", "--name", "interrupted", "--", "sh", "-c", FOREVER)
    assert process.stdout.readline() == "up\n"
    assert oarlock("wait", "interrupted", "--timeout", 0.1, status=124)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert oarlock.json("status", "interrupted")["status"] == "terminated"


def test_a_bad_file_is_named_with_its_field_and_none_is_stored(oarlock, client):
    name = uuid.uuid4().hex
    good = oarlock.write("good.json", json.dumps(job("true", name=name)))
    bad = oarlock.write("bad.json", json.dumps(job("true", {"resources": {"cpu": 5}})))
    with pytest.raises(api.InputError, match="can never fit") as caught:
        client.submit_all([good, bad])
    assert (caught.value.source, caught.value.field) == (str(bad), "roles.worker.resources")
    with pytest.raises(api.NotFoundError, match="did you mean 'narrow'"):
        client.submit(good, queue="narow")
    with pytest.raises(api.InputError, match=r"working_dir: .*absent is not a folder"):
        client.submit(good, working_dir="absent")
    assert client.list(name=name) == []
    assert "no job has the id or name 'a/b'" in oarlock("status", "a/b", status=2).stderr


def test_validate_and_dry_run(oarlock, form):
    path = oarlock.write("sub/mine.json", json.dumps(job("true", queue="narrow", timeout="2h")))
    [spec] = form.client.validate(path, runtime="other")
    assert (spec.name, spec.runtime, spec.queue, spec.timeout) == ("mine", "other", "default", 7200)
    assert spec.working_dir == str(path.parent)
    assert form.warnings == [
        f"{path}: queue narrow belongs to runtime local; using the default queue of other instead"
    ]
    rendered = form.client.dry_run(path, replicas=2, resources={"cpu": "500m"})
    assert [manifest["env"]["OARLOCK_INDEX"] for manifest in rendered] == ["0", "1"]


def test_a_job_for_a_cluster_is_valid_and_cannot_run_here(form):
    entrypoint = {"image": "train", "roles": {"worker": {}}}
    assert form.client.validate(entrypoint)[0].image == "train"
    assert "could not be submitted here" in form.warnings[0]
    for verb in (form.client.dry_run, form.client.submit):
        with pytest.raises(api.InputError, match="is required on a local runtime"):
            verb(entrypoint)


def test_attempts_logs_and_events(client):
    command = r"seq 5; printf '\377'; exit $((2 - OARLOCK_ATTEMPT))"
    submitted = client.submit(job(command, name="a/b c?", max_restarts=1, restart_backoff=0))
    followed = [*client.follow(submitted.id, from_start=True)]
    assert text(followed) == b"1\n2\n3\n4\n5\n\xff" * 2
    info = client.wait("a/b c?")
    assert (info.id, info.status, info.attempt, info.restarts) == (submitted.id, "succeeded", 2, 1)
    first, second = client.attempts(info.id)
    assert (first.replicas[0].exit_code, second.replicas) == (1, info.replicas)
    assert "exited with code 1" in first.reason
    assert text(client.logs(info.id, head=2, page=2, attempt=1)) == b"3\n4\n"
    assert text(client.follow(info.id, tail=2)) == b"5\n\xff"
    page = client.read_log(info.id, api.LogRequest(replica="worker-0", cursor=8))
    assert page == api.LogPage(data=b"5\n\xff", start=8)
    events = client.events(info.id)
    assert [e for e in followed if isinstance(e, api.Event) and e.id] == events
    assert client.events(info.id, after=events[0].id, limit=2) == events[1:3]
    assert client.events(info.id, limit=2, newest=True) == events[-2:]
    with pytest.raises(api.NotFoundError, match="no replica 'worker-1'"):
        client.logs(info.id, replica="worker-1")
    with pytest.raises(api.InputError, match="no attempt 3"):
        client.follow(info.id, attempt=3)


def test_lists_are_paged_and_filtered(client):
    labels = {"batch": uuid.uuid4().hex}
    jobs = [job("true", name=f"Listed {n}%", labels=labels, suspend=True) for n in range(3)]
    ids = [info.id for info in client.submit_all(jobs)][::-1]

    def listed(**filters):
        return [info.id for info in client.list(labels=labels, **filters)]

    assert listed(limit=None) == listed(statuses=["suspended"], queue="default") == ids
    assert (listed(limit=1), listed(before=ids[0]), listed(limit=0)) == (ids[:1], ids[1:], [])
    assert listed(name="Listed 1%") == listed(search="listed 1") == listed(search="1%") == ids[1:2]
    assert listed(user=client.status(ids[0]).user) == ids
    assert (listed(runtime="local"), listed(runtime="other")) == (ids, [])
    assert listed(user="nobody") == listed(queue="narrow") == listed(statuses=["failed"]) == []


def test_lists_match_loosely_fold_sweeps_and_go_on_after_a_deleted_job(client, oarlock):
    key = uuid.uuid4().hex
    keys = {"labels": {key: "any"}, "suspend": True}
    exact, middle, newest = client.submit_all(
        [job("true", name=n, **keys) for n in ["é", "éa", "éb"]]
    )
    points = client.submit_all([job("echo {n}", sweep={"grid": {"n": [1, 2]}}, **keys)])

    def listed(**filters):
        return [info.id for info in client.list(labels={key: None}, **filters)]

    assert listed(search="É", user=exact.user.upper()) == [exact.id, newest.id, middle.id]
    point, *others = listed(fold=True)
    assert (point in [one.id for one in points], others) == (True, listed(sweep=""))
    client.delete(newest.id)
    assert listed(before=newest.id) == listed(before=point, fold=True) == [middle.id, exact.id]
    assert len(json.loads(oarlock("list", "--label", key, "--json").stdout)) == 4


def test_commands_name_who_holds_what_a_job_waits_for(client, oarlock):
    role = {"resources": {"cpu": 1}}
    holder = client.submit(
        job("exit 1", role, runtime="other", max_restarts=1, restart_backoff=300)
    )
    eventually(lambda: client.nodes("other").nodes[0].held_for)
    waiting = client.submit(job("true", role, runtime="other"))
    shown = " ".join(oarlock("status", waiting.id).stdout.split())
    assert f"Held by {holder.id} ({holder.user}, restarting, cpu 1)" in shown
    nodes = " ".join(oarlock("nodes", "--runtime", "other").stdout.split())
    assert nodes.endswith(
        f"FOR THE RESTART OF {client.nodes('other').nodes[0].name} cpu 1 {holder.id}"
    )
    assert client.nodes("other").idle.cpu == 0

    ran = client.suspend(holder.id).ran_for
    client.wait(waiting.id)
    assert 0 < ran == client.stop(holder.id).ran_for
    assert f"Duration {length(ran)}" in " ".join(oarlock("status", holder.id).stdout.split())


def test_a_job_waits_and_is_updated_suspended_resumed_and_stopped(client):
    one = job(FOREVER, {"resources": {"cpu": 1}}, queue="narrow")
    first, second = client.submit_all([one, one])
    running(client, first.id)
    waiting = next(item for item in client.follow(second.id) if item.type == "waiting")
    assert "needs cpu 1, and 0 of 1 is free" in waiting.message
    updated = client.update(second.id, priority="high", labels={"a": "b", "gone": None})
    assert (updated.priority, updated.labels) == (100, {"a": "b"})
    with pytest.raises(api.OarlockError, match="change only while a job waits"):
        client.update(first.id, priority=1)
    assert client.suspend(first.id).status == "suspended"
    running(client, second.id)
    assert client.resume(first.id).status == "queued"
    with pytest.raises(TimeoutError, match="still queued"):
        client.wait(first.id, timeout=0)
    with pytest.raises(api.OarlockError, match="can still be reached"):
        client.abandon(second.id)
    assert client.stop(second.id).status == "terminated"


def test_scale_and_delete(client):
    elastic = {"min_replicas": 1, "max_replicas": 2}
    info = client.submit(job(f"touch $OARLOCK_OUTPUT_DIR/model; {FOREVER}", elastic))
    running(client, info.id)
    assert client.scale(info.id, 2).target == 2
    eventually(lambda: len(client.status(info.id).replicas) == 2)
    with pytest.raises(api.InputError, match="choose 1 to 2"):
        client.scale(info.id, 3)
    [folder] = client.outputs(info.id)
    assert client.delete(info.id) == [folder]
    assert (folder / "model").exists()
    with pytest.raises(api.NotFoundError):
        client.status(info.id)


def test_queues(client):
    queues = client.queues
    made = queues.create("extra", max=api.Resources(cpu=2, memory="1Gi"), weight="3")
    assert (made.max, made.weight) == (api.Resources(cpu=2, memory="1Gi"), 3)
    changed = queues.update("extra", max={"memory": None}, preemption=True)
    assert (changed.max, changed.weight, changed.preemption) == (api.Resources(cpu=2), 3, True)
    with pytest.raises(api.InputError, match=r"min\.cpu: 3 is above max"):
        queues.update("extra", min={"cpu": 3})
    assert (queues.close("extra").state, queues.open("extra").state) == ("closed", "open")
    assert changed in queues.list()
    queues.delete("extra")
    for name in ("extra", "a/b", "..", ""):
        with pytest.raises(api.NotFoundError):
            queues.open(name)


def test_the_installation_and_placement(client):
    assert client.nodes("other").total.cpu == 1
    assert "remote server" in next(p for p in client.plugins() if p.name == "server").provides
    assert "max_snapshot" in json.dumps(client.schema("config"))
    assert {check.name: check.ok for check in client.doctor()}["store"]
    room = {"allocatable": {"cpu": "3", "pods": "9"}}
    room["conditions"] = [{"type": "Ready", "status": "True"}]
    listing = [{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}, "status": room}]
    two = job("true", {"resources": {"cpu": 2}})
    assert [f["fits"] for f in client.forecast([two, two], listing=listing)] == [True, False]
    assert len(client.history(with_forecasts=True, limit=1)) == 1


def test_flags_select_only_the_callers_own_jobs(oarlock, server):
    oarlock.configure("[runtimes.local]\ncapacity = { gpu = 3 }")
    server.start()
    token = server.create_token("ana", grants=["local"])
    as_ana = {**server.env, "OARLOCK_TOKEN": token}
    hers = oarlock.submit("--no-snapshot", "--gpu", "all", "sleep", 600, env=as_ana)
    other = server.submit("sleep 600")
    assert oarlock.json("status", env=as_ana)["resources"] == {"gpu": 3}
    assert oarlock.json("status", hers[:-2], env=as_ana)["id"] == hers
    oarlock("stop", "--all", env=as_ana)
    assert [server.client.status(job).status.final for job in (hers, other)] == [True, False]


def test_flags_never_select_the_jobs_of_a_user_whose_name_differs_in_case(shared_server, oarlock):
    theirs = shared_server.create_token("Kim", grants=["local"])
    kept = shared_server.submit("true", token=theirs, suspend=True)
    env = shared_server.env | {"OARLOCK_TOKEN": shared_server.create_token("kim", "admin")}
    oarlock("stop", "--all", env=env)
    assert "no job yet" in oarlock("status", env=env, status=None).stderr
    assert shared_server.client.status(kept).status == "suspended"
    shared_server.client.delete(kept)


def test_status_says_why_an_outsider_sees_no_details(shared_server, oarlock):
    hidden = shared_server.submit("echo hush", queue="secret", suspend=True)
    env = shared_server.env | {"OARLOCK_TOKEN": shared_server.create_token("outsider")}
    outside, inside = (oarlock("status", hidden, env=e).stdout for e in (env, shared_server.env))
    assert ("hidden, because of a private queue" in outside, "hush" in outside) == (True, False)
    assert ("private" in inside, "hush" in inside) == (False, True)
    shared_server.client.delete(hidden)
