"""A plugin adds verbs, options and grants, and the server needs no change."""

import contextlib
import json

import pytest

import oarlock as api
from scratch import Scratch
from serving import Server

PLUGIN = """
import click, oarlock

class About(oarlock.Options):
    job: str
    times: oarlock.Integer = 1

class Greeting(oarlock.Options):
    word: str = "hello"

class Greet(oarlock.Verb):
    name, access = "greet", "read"
    arguments_model, options_model = About, Greeting

    def run(self, context, arguments):
        job = context.client.status(arguments.job)
        return {"text": [self.options.word] * arguments.times, "to": context.user, "job": job}

class Star(oarlock.Verb):
    name, access, grant = "star", "owner", "stars"
    arguments_model = About

    def run(self, context, arguments):
        return context.client.update(arguments.job, labels={"star": "yes"}).labels

class Crash(oarlock.Verb):
    name = "crash"

    def run(self, context, arguments):
        return 1 / 0

class Dials(oarlock.Options):
    colour: str = ""
    voltage: int = 0
    secret: str = ""

class Toy(oarlock.ReplicatedJob):
    framework = "toy"
    job_options_model = Dials
    option_grants = {"colour": "", "voltage": "electrician"}

@click.command()
@click.argument("job")
@click.pass_obj
def greet(client, job):
    oarlock.print_json(client.call("greet", job=job, times=2))

oarlock_verbs = oarlock.hookimpl(lambda: [Greet, Star, Crash])
oarlock_jobs = oarlock.hookimpl(lambda: [Toy])
oarlock_commands = oarlock.hookimpl(lambda: [greet])
"""
CONFIG = '[options.greet]\nword = "ahoy"'
JOB = {"roles": {"worker": {"command": "true"}}, "suspend": True, "snapshot": False}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    scratch = Scratch(tmp_path_factory.mktemp("server"))
    scratch.configure(CONFIG)
    with contextlib.closing(scratch), contextlib.closing(Server(scratch)) as server:
        yield server.start(env=scratch.install("kind", PLUGIN))


def user(server, name, role="user", grants=()):
    grants = ["local", *grants] if role == "user" else []
    return server.client_as(server.client.tokens.create(user=name, role=role, grants=grants)[1])


@pytest.mark.parametrize("form", ["local", "remote"])
def test_a_command_gives_the_same_result_here_and_through_a_server(oarlock, served, form):
    env = oarlock.install("kind", PLUGIN) | (served.env if form == "remote" else {})
    oarlock.configure(CONFIG)
    job = oarlock.submit(oarlock.write("job.json", json.dumps(JOB)), env=env)
    result = json.loads(oarlock("greet", job, env=env).stdout)
    assert result["text"] == ["ahoy", "ahoy"]
    assert result["job"] == oarlock.json("status", job, env=env)
    assert result["to"] == result["job"]["user"]
    assert "no job has the id or name 'nope'" in oarlock("greet", "nope", env=env, status=2).stderr


def test_each_verb_has_its_own_permission(served):
    ana, bo = user(served, "ana", grants=["stars"]), user(served, "bo", grants=["stars"])
    cy, viewer = user(served, "cy"), user(served, "vi", "viewer")
    job, cys = ana.submit(JOB).id, cy.submit(JOB).id
    assert viewer.call("greet", job=job)["to"] == "vi"
    for client, target, refusal in (
        (viewer, job, "star is for users"),
        (bo, job, "belongs to ana"),
        (cy, cys, "needs the grant stars"),
    ):
        with pytest.raises(api.OarlockError, match=refusal):
            client.call("star", job=target)
        assert not ana.status(target).labels
    assert ana.call("star", job=job) == {"star": "yes"}
    assert ana.events(job)[-1].actor == "ana"
    with pytest.raises(api.OarlockError, match="crash is for administrators"):
        ana.call("crash")


@pytest.mark.parametrize(
    ("verb", "arguments", "error", "words"),
    [
        ("greet", {"job": "x", "tims": 2}, api.InputError, "did you mean 'times'"),
        ("star", {}, api.InputError, "job: is required"),
        ("absent", {}, api.NotFoundError, "no verb named 'absent'"),
        ("stop", {"job": "x"}, api.InputError, "not a plugin's verb"),
        ("crash", {}, api.OarlockError, "the verb crash failed: ZeroDivisionError"),
    ],
)
def test_mistakes_are_named(served, verb, arguments, error, words):
    with pytest.raises(error, match=words):
        served.client.call(verb, **arguments)


def test_built_in_verbs_cannot_be_reached_by_name(served):
    reply = served.http.post("/api/v1/verbs/submit", json={"jobs": ["job.toml"]})
    assert reply.status_code == 404


def test_a_plugin_says_which_of_its_options_need_a_grant(served):
    plain, trained = user(served, "dee"), user(served, "eli", grants=["electrician"])

    def check(client, **options):
        return client.validate({**JOB, "framework": "toy", "options": {"toy": options}})

    assert check(plain, colour="red")
    assert check(trained, voltage=230)
    with pytest.raises(api.OarlockError, match=r"toy\.voltage: needs the grant electrician"):
        check(plain, voltage=230)
    with pytest.raises(api.OarlockError, match=r"needs the grant options\.toy"):
        check(trained, secret="x")
    with pytest.raises(api.InputError, match="'plumber' is not a grant"):
        user(served, "fay", grants=["plumber"])
