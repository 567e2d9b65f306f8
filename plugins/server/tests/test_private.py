"""Private queues as they change, and a queue's limits on users. test_access.py has each route."""

import contextlib
import json

import pytest

import oarlock as api
from oarlock_server._privacy import Privacy
from oarlock_server._tokens import Token
from scratch import Scratch, eventually
from serving import Server

# A third party's verb, which knows nothing of private queues.
PLUGIN = """
import oarlock

class About(oarlock.Options):
    how: str
    target: str = ""

class Pry(oarlock.Verb):
    name, access, arguments_model = "pry", "read", About

    def run(self, context, arguments):
        client, job = context.client, arguments.target
        return {
            "list": lambda: [client.list(), client.sweeps(), client.events()],
            "logs": lambda: [chunk.data.decode() for chunk in client.logs(job)],
            "files": lambda: [*client.read_files(job)],
            "attempt": lambda: context.attempt(job)[1].spec,
            "verb": lambda: client.call("metrics", jobs=[job]),
        }[arguments.how]()

oarlock_verbs = oarlock.hookimpl(lambda: [Pry])
"""
CONFIG = "[queues.open]\n[queues.capped]\nmax_priority = 5\n"
QUEUES = ["clinic", "default", "open", "capped", "ward", "lab", "gone"]
SECRET = "diagnosis"
JOB = {"roles": {"worker": {"command": f"echo {SECRET}"}}, "snapshot": False, "suspend": True}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    scratch = Scratch(tmp_path_factory.mktemp("server"))
    scratch.configure(CONFIG)
    with contextlib.closing(scratch), contextlib.closing(Server(scratch)) as server:
        server.start(env=scratch.install("pry", PLUGIN))
        server.client.queues.create("clinic", private=True)
        server.ana = server.client_as(server.create_token("ana", queues=QUEUES, grants=["local"]))
        server.outsider = server.create_token("bo", queues=["*"], grants=["local"])
        server.bo = server.client_as(server.outsider)
        yield server


def sees(client, job):
    commands = client.status(job).commands
    with contextlib.nullcontext() if commands else pytest.raises(api.OarlockError, match="private"):
        client.attempts(job)
    return bool(commands)


def test_an_outsider_sees_what_a_job_holds_and_nothing_else(served):
    first = served.ana.submit(JOB)
    keys = {"queue": "clinic", "labels": {"a": "b"}, "after": first.id, "resources": {"cpu": 0.1}}
    job = served.ana.submit(JOB, **keys)
    seen = {key: value for key, value in vars(served.bo.status(job.id)).items() if value}
    assert seen.pop("replicas") == (api.ReplicaState(role="replica", index=0),)
    shown = "id name user status framework runtime queue gang_scheduler resources submitted_at"
    assert seen == {key: getattr(job, key) for key in shown.split()}
    assert served.bo.list(after=first.id) == []
    assert sees(served.client_as(served.create_token("ana")), job.id), "its owner, on any token"
    with pytest.raises(api.OarlockError, match="queue clinic is private"):
        served.bo.submit(JOB, queue="clinic")
    with pytest.raises(api.OarlockError, match="queue clinic is private"):
        served.bo.update(served.bo.submit(JOB).id, queue="clinic")


def test_a_filter_pages_past_private_jobs(served):
    labels = {"paged": "yes"}
    public = served.ana.submit_all([JOB] * 3, labels=labels)
    served.ana.submit_all([JOB] * 20, labels=labels, queue="clinic")
    http = served.http_as(served.outsider)
    page = http.get("/api/v1/jobs", params={"label": "paged", "limit": 2}).json()
    assert [job["id"] for job in page["jobs"]] == [public[2].id, public[1].id]
    assert [job.id for job in served.bo.list(labels=labels, before=page["next"])] == [public[0].id]


def test_a_verb_that_knows_nothing_of_privacy_keeps_to_it(served):
    job = served.ana.run(
        {**JOB, "roles": {"w": {"command": "echo tumour"}}, "suspend": False}, queue="clinic"
    ).id
    assert served.ana.call("pry", how="logs", target=job) == ["tumour\n"]
    assert "tumour" in json.dumps(served.ana.call("pry", how="list"))
    everything = json.dumps(served.bo.call("pry", how="list"))
    assert (job in everything, "tumour" in everything) == (True, False)
    for how in ("logs", "files", "attempt", "verb"):
        with pytest.raises(api.OarlockError, match=f"{job} is in the private queue clinic"):
            served.bo.call("pry", how=how, target=job)


def test_privacy_follows_a_job_to_its_queue_its_sweep_and_its_output_folder(served):
    ana, bo = served.ana, served.bo
    moved, other = ana.submit_all([JOB], sweep={"grid": {"n": [1, 2]}}, env={"N": "{n}"})
    for queue, visible in (("clinic", False), ("open", True)):
        ana.update(moved.id, queue=queue)
        assert sees(bo, moved.id) == bool(bo.sweep(moved.point.sweep).commands) == visible
        assert sees(bo, other.id)
    public = ana.run(JOB, suspend=False).id
    assert sees(bo, public)
    ana.rerun([public], resume=True, queue="clinic", suspend=True)
    assert not sees(bo, public), "its metrics would be the private job's"


def test_open_streams_end_when_their_queue_becomes_private(served):
    served.client.queues.create("ward")
    job = served.ana.submit(JOB, queue="ward").id
    http = served.http_as(served.outsider)
    with (
        http.stream("GET", f"/api/v1/jobs/{job}/logs/stream") as logs,
        http.stream("GET", "/api/v1/events/stream", params={"job": job}) as events,
    ):
        assert logs.status_code == events.status_code == 200
        served.client.queues.update("ward", private=True)
        served.ana.resume(job)
        for stream in (logs, events):
            text = stream.read().decode()
            assert ("is in the private queue ward" in text, SECRET in text) == (True, False)
    served.client.queues.update("ward", private=False)
    assert sees(served.bo, job)


def test_jobs_stay_private_when_their_queue_goes_or_its_file_breaks(served):
    ana, bo, configure = served.ana, served.bo, served.oarlock.configure

    def queue(name):
        return next((q for q in served.client.queues.list() if q.name == name), None)

    served.client.queues.create("gone", private=True)
    deleted = ana.stop(ana.submit(JOB, queue="gone").id).id
    served.client.queues.delete("gone")
    assert not sees(bo, deleted)
    served.client.queues.create("gone")
    assert (sees(bo, deleted), sees(bo, ana.submit(JOB, queue="gone").id)) == (False, True)
    for private in (True, False):
        served.client.queues.update("gone", private=private)
    assert not sees(bo, deleted)
    assert not sees(served.client_as(served.create_token("di", queues=["gone"])), deleted)

    configure(f"{CONFIG}[queues.clinic]\nweight = 2")
    with pytest.raises(api.OarlockError, match="a command made this queue private"):
        ana.submit(JOB)
    assert queue("clinic").private

    configure(f"{CONFIG}[queues.lab]\nprivate = true")
    job = ana.submit(JOB, queue="lab").id
    configure(f"{CONFIG}[queues.lab]\nprivate = tru")
    with pytest.raises(api.OarlockError, match=r"config\.toml"):
        ana.submit(JOB)
    assert not sees(bo, job)
    configure(CONFIG)
    eventually(lambda: queue("lab").state == "closing")
    assert not sees(bo, job)
    configure(f"{CONFIG}[queues.lab]")
    eventually(lambda: not queue("lab").private)
    assert (sees(bo, job), sees(ana, job), sees(served.client, job)) == (False, True, True)


def test_placement_history_keeps_only_what_a_private_job_holds(served):
    private, public = (served.ana.submit(JOB, queue=name).id for name in ("clinic", "open"))
    privacy = Privacy(api.Hosting(served.oarlock.client), Token(id="1", user="bo", role="user"))

    def history(job, decision=None):
        stored = {"id": "d", "job": job, "user": "ana", "reason": SECRET, "later": SECRET}
        return privacy.screen(lambda *_, **__: [stored], "history", {"decision": decision})[0]

    assert history(public, "d")["reason"] == SECRET
    for job in (private, "deleted-bcdfghj", None):
        assert history(job) == {"id": "d", "job": job, "user": "ana", "reason": ""}
        with pytest.raises(api.InputError, match="private queue"):
            history(job, "d")


def test_only_an_administrator_exceeds_a_queues_max_priority(served):
    ana = served.ana
    job, elsewhere = ana.submit(JOB, queue="capped", priority=5), ana.submit(JOB, priority="high")
    for request in (
        lambda: ana.submit(JOB, queue="capped", priority=6),
        lambda: ana.validate(JOB, queue="capped", priority="high"),
        lambda: ana.rerun([job.id], priority=6),
        lambda: ana.rerun([elsewhere.id], queue="capped"),
        lambda: ana.update(job.id, priority="high"),
        lambda: ana.update(elsewhere.id, queue="capped"),
    ):
        with pytest.raises(api.OarlockError, match="max_priority of queue capped, which is 5"):
            request()
    with pytest.raises(api.InputError, match="priority: 'hihg' is not a whole number"):
        ana.update(job.id, priority="hihg")
    assert ana.update(elsewhere.id, queue="capped", priority=1).priority == 1
    assert served.client.update(job.id, priority=9).priority == 9
    assert ana.update(job.id, labels={"still": "mine"}).priority == 9


def test_the_commands_set_and_clear_each_rule(oarlock, served):
    def queue(*args):
        oarlock("queue", *args, env=served.env)
        return next(one for one in served.client.queues.list() if one.name == "ruled")

    rules = ("--private", "--max-per-user", "gpu=2,jobs=4", "--max-priority", "10")
    made = queue("create", "ruled", *rules)
    table = oarlock("queue", "list", env=served.env).stdout
    assert "private; each user: gpu 2, jobs 4; priority up to 10" in table
    rules = ("--no-private", "--max-per-user", "gpu=,jobs=", "--max-priority", "none")
    assert queue("update", "ruled", *rules) == api.QueueInfo(name="ruled", runtime=made.runtime)
