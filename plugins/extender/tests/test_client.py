import asyncio
import json
import socket
import tomllib
from dataclasses import replace

import pytest

from oarlock import (
    InputError,
    JobView,
    NodeQuota,
    QueueInfo,
    Refusal,
    Resources,
    Session,
    TaskView,
    UnavailableError,
)
from oarlock.testing import PolicyConformance, Simulation
from oarlock_extender import Extender, GpuBinpack, GpuCap, ProtectGpuNodes
from oarlock_extender._verbs import METHODS

VERBS = {f"{verb}Verb": verb for verb in METHODS}
SOME = Resources({"cpu": "1500m", "memory": "3Gi", "gpu": 2, "example.com/fpga": 1})
OWNER = {"user": "ann", "namespace": "team", "priority": 5, "labels": {"k": "é"}}
TASK = TaskView(name="worker-0", job="j", role="worker", request=SOME, **OWNER)
OTHER = replace(TASK, job="other")
JOB = JobView(id="j", name="n", queue="q", request=SOME, max_request=SOME * 2, **OWNER)
NODE = NodeQuota(name="a", total=SOME * 2, idle=SOME, labels={"z": "1"}, taints=("k=v:NoSchedule",))
QUEUE = QueueInfo(name="q", runtime="volcano", max=SOME * 2, min=SOME, used=SOME, waiting=2)
QUESTIONS = {
    "on_session_open": (
        Session(
            jobs=[replace(JOB, admitted=True, allocated=SOME)],
            queues=[QUEUE],
            nodes=[replace(NODE, problem="cordoned")],
        ),
    ),
    "job_enqueueable": (JOB,),
    "queue_overused": (QUEUE,),
    "predicate": (TASK, NODE),
    "prioritize": (TASK, [NODE]),
    "job_ready": (JOB,),
    "preemptable": (TASK, [TASK, OTHER]),
    "reclaimable": (TASK, [TASK, OTHER]),
    "on_session_close": (),
}
IGNORED = dict.fromkeys(QUESTIONS) | {
    "queue_overused": False,
    "prioritize": {},
    "preemptable": [],
    "reclaimable": [],
}


def client(url, verbs=VERBS, **options):
    options = {"urlPrefix": str(url), "httpTimeout": "20s", **verbs, **options}
    return Extender(Extender.options_model(**options))


def answers(policy):
    return {method: getattr(policy, method)(*views) for method, views in QUESTIONS.items()}


def fixed(*chunks, status=200, pause=0, calls=None):
    """An extender that always says the same."""

    async def application(scope, receive, send):
        body = (await receive()).get("body")
        if calls is not None:
            calls.append((scope["path"], body))
        await send({"type": "http.response.start", "status": status})
        for chunk in chunks:
            await asyncio.sleep(pause)
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    return application


class TestConformance(PolicyConformance):
    plugin = Extender

    @pytest.fixture(autouse=True)
    def _server(self, serve):
        http = serve(GpuBinpack(), ProtectGpuNodes(), GpuCap(GpuCap.options_model(max=4)))
        self.options = {"urlPrefix": str(http.base_url), "httpTimeout": "20s", **VERBS}


def test_views_and_answers_survive_the_round_trip(serve, policy):
    seen = {}
    said = dict.fromkeys(QUESTIONS) | {
        "job_enqueueable": Refusal("nicht müde\n"),
        "queue_overused": True,
        "predicate": Refusal("no", final=True),
        "prioritize": {"a": 2.5},
        "job_ready": Refusal("later"),
        "preemptable": [OTHER],
    }
    verbs = {m: lambda *views, m=m: seen.update({m: views}) or said[m] for m in QUESTIONS}
    heard = answers(client(serve(policy(**verbs)).base_url))
    assert seen == QUESTIONS
    assert heard == {
        method: answer._replace(reason=f"policy test: {answer.reason}")
        if isinstance(answer, Refusal)
        else answer
        for method, answer in said.items()
    }


def test_only_verbs_that_are_set_are_called_at_their_paths(serve_app):
    calls = []
    url = serve_app(fixed(b"{}", calls=calls)).base_url.join("/v1/")
    answers(client(url, {"predicateVerb": "filter"}))
    [(path, body)] = calls
    resources = json.loads(body)["task"]["Resreq"]
    assert (path, resources["MilliCPU"], resources["Memory"]) == ("/v1/filter", 1500, 3 << 30)
    assert resources["ScalarResources"] == {"nvidia.com/gpu": 2000, "example.com/fpga": 1000}
    for managed, asked in ((["nvidia.com/gpu"], 1), (["a.io/b"], 0)):
        calls.clear()
        client(url, managedResources=managed).predicate(TASK, NODE)
        assert len(calls) == asked


@pytest.mark.parametrize(
    ("method", "reply", "answer"),
    [
        ("predicate", {"errorMessage": "no"}, Refusal("no")),
        ("predicate", {"status": [{"Code": 0}, {"Code": 3, "Reason": "no"}]}, Refusal("no", True)),
        ("predicate", {"status": "no", "code": 2}, Refusal("no")),
        ("predicate", {"status": "no"}, Refusal("no", True)),
        ("predicate", {"status": "", "code": 2}, None),
        ("predicate", {"status": "no", "code": 200}, None),
        ("predicate", {"status": None}, None),
        ("prioritize", {"nodeScore": {"a": 1, "b": 2}, "errorMessage": ""}, {"a": 1}),
        ("prioritize", {"NodeScore": {"a": None, "A": 2}, "ErrorMessage": None}, {"a": 0}),
        ("predicate", {"Status": "no", "Code": 2}, Refusal("no")),
        ("predicate", {"status": [None, {"code": 2, "reason": "no"}]}, Refusal("no")),
        ("predicate", None, None),
        ("queue_overused", {"Overused": True}, True),
        ("job_ready", {"Status": True}, None),
        ("job_enqueueable", {"status": None}, None),
        ("job_enqueueable", {"status": 1}, None),
        ("preemptable", {"Status": 1, "Victims": [None, {"uid": "other/worker-0"}]}, [OTHER]),
        ("preemptable", {"status": -1, "victims": [{"UID": "other/worker-0"}]}, [OTHER]),
        ("preemptable", {"status": 0, "victims": [{"UID": "other/worker-0"}]}, None),
        ("preemptable", {"status": 1, "victims": None}, []),
    ],
)
def test_replies_are_read_as_volcano_reads_them(serve_app, method, reply, answer):
    policy = client(serve_app(fixed(f" {json.dumps(reply)}\n{{}}".encode())).base_url)
    assert getattr(policy, method)(*QUESTIONS[method]) == answer


def test_an_empty_object_is_not_neutral_everywhere(serve_app):
    policy = client(serve_app(fixed(b"{}")).base_url)
    assert "says the job is not ready" in policy.job_ready(JOB).reason
    with pytest.raises(UnavailableError, match="has no nodeScore"):
        policy.prioritize(TASK, [NODE])


@pytest.mark.parametrize(
    ("extender", "timeout", "problem"),
    [
        (fixed(b"{}", status=500), 20, "answered with status 500"),
        (fixed(b"<html>"), 20, "sent a bad reply"),
        (fixed(b'{"x": NaN}'), 20, "sent a bad reply: NaN is not JSON"),
        (fixed(b"[" * 100_000), 20, "sent a bad reply"),
        (fixed(b"[]"), 20, "sent a bad reply: Expected `object`"),
        (fixed(b"{}", pause=1), 0.03, "did not answer within 0.03s"),
        (fixed(*[b" "] * 100, b"{}", pause=0.005), 0.03, "did not answer within 0.03s"),
    ],
    ids=["500", "html", "nan", "deep", "list", "silent", "dripping"],
)
def test_a_failed_call_is_an_error_unless_ignorable(serve_app, extender, timeout, problem):
    url = serve_app(extender).base_url
    strict = client(url, httpTimeout=timeout)
    for method in [method for method in QUESTIONS if not method.startswith("on_session")]:
        with pytest.raises(UnavailableError, match=problem):
            getattr(strict, method)(*QUESTIONS[method])
    assert answers(client(url, httpTimeout=timeout, ignorable=True)) == IGNORED


def test_a_circle_of_servers_ends_in_an_error(serve):
    url = serve().base_url
    serve(client(url))
    assert "answered with status 508" in client(url).job_ready(JOB).reason


def test_a_reply_is_at_most_10_mib(serve_app):
    policy = client(serve_app(fixed(b"{}".ljust(11 << 20))).base_url)
    with pytest.raises(UnavailableError, match="over 10 MiB"):
        policy.predicate(TASK, NODE)


def test_an_extender_that_is_down_is_named_without_its_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"^http://{address}/onSessionOpen cannot be"):
            client(f"http://me:secret@{address}").on_session_open(Session())


def test_after_a_time_out_the_rest_of_the_pass_does_not_wait(serve_app):
    calls = []
    url = serve_app(fixed(b"{}", pause=2, calls=calls)).base_url
    policy = client(url, {"predicateVerb": "p"}, httpTimeout="300ms", ignorable=True)
    for _ in range(2):
        policy.on_session_open(Session())
        assert not any(policy.predicate(TASK, NODE) for _ in range(50))
    assert len(calls) == 2


@pytest.fixture
def simulated(tmp_path):
    sim = Simulation(tmp_path)

    def simulated(table):
        sim.configure(f"capacity = {{ gpu = 8 }}\n[policies.extender]\n{table}")
        return sim

    yield simulated
    sim.close()


def test_it_governs_admission(simulated, serve, serve_app):
    url = serve_app(fixed(status=500)).base_url
    keys = {"urlPrefix": str(url), "httpTimeout": "4s", **VERBS}
    sim = simulated("\n".join(f'extender.{key} = "{value}"' for key, value in keys.items()))
    spec = {"roles": {"worker": {"command": "x", "resources": {"gpu": 2}}}}
    jobs = [sim.client.submit(spec).id for _ in range(2)]
    sim.settle()
    assert "answered with status 500" in sim.client.status(jobs[0]).reason
    serve(GpuCap(GpuCap.options_model(max=3)))
    sim.advance(5)
    first, second = map(sim.client.status, jobs)
    assert (first.status, second.status) == ("running", "queued")
    assert "policy extender: policy gpu-cap: the job needs gpu 2" in second.reason


@pytest.mark.parametrize("key", ["{}", "extender.{}", '"extender.{}"'])
def test_arguments_may_have_volcanos_prefix(key):
    values = {"urlPrefix": "'http://127.0.0.1/'", "httpTimeout": "'100ms'", "ignorable": "true"}
    table = tomllib.loads("\n".join(f"{key.format(k)} = {v}" for k, v in values.items()))
    read = Extender.options_model.model_validate(table)
    assert (read.urlPrefix, read.httpTimeout, read.ignorable) == ("http://127.0.0.1", 0.1, True)


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ("", "urlPrefix: is required"),
        ("urlPrefix = '127.0.0.1:80'", "urlPrefix: is not an HTTP address"),
        ("urlPrefix = 'http://127.0.0.1:x'", "urlPrefix: is not an HTTP address"),
        ("urlPrefix = 'http://127.0.0.1'\nhttpTimeout = 'soon'", "httpTimeout: 'soon' is not a"),
        ("urlPrefix = 'http://127.0.0.1'\nhttpTimeout = 0", "httpTimeout: .*greater than 0"),
        ("extender.predicatVerb = 'p'", "did you mean 'predicateVerb'"),
        ("ignorable = true\nextender.ignorable = false", "ignorable: is given twice"),
    ],
)
def test_bad_arguments_are_refused(simulated, table, problem):
    with pytest.raises(InputError, match=problem):
        simulated(table)
