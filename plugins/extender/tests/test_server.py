import asyncio
import json
import math
import socket
import sys
import threading
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock import JobView, NodeQuota, QueueInfo, Refusal, Resources, Session, TaskView
from oarlock_extender import GpuBinpack, GpuCap, ProtectGpuNodes
from oarlock_extender._verbs import METHODS
from oarlock_extender._views import Views
from scratch import ROOT, eventually
from volcano import VERSIONS, Requests

NEUTRAL = {
    "onSessionOpen": {},
    "jobEnqueueable": {"status": 0},
    "queueOverused": {"overused": False},
    "predicate": {},
    "prioritize": {"nodeScore": {}},
    "jobReady": {"status": True},
    "preemptable": {"status": 0},
    "reclaimable": {"status": 0},
    "onSessionClose": {},
}
NEW = Requests()
ALL = NEW.all()


def ask(http, verb, body=None):
    response = http.post(f"/{verb}", json=ALL[verb] if body is None else body)
    assert response.status_code == 200, response.text
    return response.json()


def replies(http, requests=ALL):
    return {verb: ask(http, verb, body) for verb, body in requests.items()}


@pytest.fixture
def recorded():
    folder = ROOT.parent / "shared/data/extender"
    if not folder.is_dir():
        pytest.skip("the recorded requests are not beside this checkout")
    return {verb: json.loads((folder / f"{verb}.json").read_text()) for verb in NEUTRAL}


@pytest.mark.parametrize("version", VERSIONS)
def test_with_no_policy_every_reply_is_neutral(serve, version):
    http = serve()
    assert replies(http, Requests(version).all()) == NEUTRAL
    assert ask(http, "allocateFunc", {"task": NEW.task()}) == {}
    assert ask(http, "jobEnqueued", {"job": NEW.job()}) == {}


def test_recorded_requests(serve, recorded, policy):
    assert replies(serve(), recorded) == NEUTRAL
    last = policy(preemptable=lambda evictor, tasks: tasks[1:])
    http = serve(ProtectGpuNodes(), GpuBinpack(), GpuCap(GpuCap.options_model(max=1)), last)
    assert replies(http, recorded) == NEUTRAL | {
        "jobEnqueueable": {"status": -1},
        "jobReady": {"status": False},
        "prioritize": {"nodeScore": {"node-0": 250, "node-1": 250, "node-2": 500}},
        "preemptable": {"status": 1, "victims": recorded["preemptable"]["evictees"][1:]},
    }


@pytest.mark.parametrize("version", VERSIONS)
def test_every_version_gives_the_same_views(serve, policy, version):
    seen = {}
    verbs = ("on_session_open", "predicate")
    http = serve(policy(**{v: lambda *views, v=v: seen.update({v: views}) for v in verbs}))
    replies(http, Requests(version).all())
    node = NodeQuota(
        name="a",
        total=Resources(cpu=8, memory="1Gi", gpu=4),
        idle=Resources(cpu=8, memory="1Gi", gpu=4),
        labels={"zone": "z"},
    )
    common = {"namespace": "team", "priority": 7}
    request = Resources(cpu=1, memory="1Gi", gpu=1)
    task = TaskView(name="worker-0", job="team/train", role="worker", request=request, **common)
    job = JobView(id="team/train", name="train", queue="research", user="ann", **common)
    job = replace(job, min_replicas=2, request=Resources(gpu=2), labels={"k": "v"})
    queue = QueueInfo(name="research", runtime="volcano", weight=2, running=1)
    queue = replace(queue, max=Resources(gpu=8, memory="1Ti"), used=Resources(cpu="500m"))
    session = Session(jobs=[job], queues=[queue], nodes=[node], enqueue_admits=True)
    assert seen == {"on_session_open": (session,), "predicate": (task, node)}


def test_odd_objects_are_read(serve, policy):
    sessions = []
    http = serve(policy(on_session_open=sessions.append), views=Views("amd.com/gpu", "k"))
    bare, odd, over = NEW.job("bare"), NEW.job("odd"), NEW.job("over", phase="Running")
    bare |= {"PodGroup": None, "MinAvailable": 1}
    odd["PodGroup"]["spec"]["minResources"] = {"cpu": "-1", "amd.com/gpu": 2}
    for task in over["Tasks"].values():
        task["Status"] = 128
    request = NEW.session(bare, odd, over)
    node = request["Nodes"]["a"]
    node["Node"]["spec"] = {"unschedulable": True, "taints": [{"key": "k", "effect": "NoSchedule"}]}
    node["Pipelined"] = {"MilliCPU": 500}
    ask(http, "onSessionOpen", request)
    (bare, odd, over), [node] = sessions[0].jobs, sessions[0].nodes
    assert (bare.user, bare.request.cpu, bare.request.gpu) == ("v", 1, 0)
    assert (odd.request, over.admitted) == (Resources(gpu=2), False)
    assert (node.problem, node.taints) == ("cordoned", ("k:NoSchedule",))
    assert (node.idle.cpu, node.pending.cpu) == (7.5, 0.5)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("final", "code"), [(False, 2), (True, 3)])
def test_a_refusal_has_the_form_of_its_version(serve, policy, version, final, code):
    http = serve(policy(predicate=lambda *_: Refusal("no \udc80", final)))
    why = "policy test: no \\udc80"
    listed = {"status": [{"Code": code, "Reason": why}]}
    form = listed if version == "1.8" else {"status": why, "code": code}
    assert ask(http, "predicate", Requests(version).all()["predicate"]) == {
        "errorMessage": why,
        **form,
    }


@pytest.mark.parametrize("path", ["reclaimable", ""])
def test_misrouted_verbs_are_told_apart(serve, policy, path):
    http = serve(policy(job_enqueueable=lambda _: Refusal(""), queue_overused=lambda _: True))
    assert ask(http, path, ALL["jobEnqueueable"]) == {"status": -1}
    assert ask(http, path, ALL["queueOverused"]) == {"overused": True}
    assert ask(http, path, ALL["reclaimable"]) == {"status": 0}


@pytest.mark.parametrize("verb", ["preemptable", "reclaimable"])
def test_victims_are_those_all_allow_and_are_echoed_whole(serve, policy, verb):
    def allowing(name, choose):
        return policy(name, **{verb: lambda evictor, tasks: choose(tasks)})

    stranger = TaskView(name="x", job="y")
    policies = [
        allowing("abstains", lambda _: None),
        allowing("more", lambda tasks: [stranger, *tasks, *tasks]),
        allowing("last", lambda tasks: tasks[1:]),
    ]
    assert ask(serve(*policies), verb) == {"status": 1, "victims": ALL[verb]["evictees"][1:]}
    policies.append(allowing("first", lambda tasks: tasks[:1]))
    assert ask(serve(*policies), verb) == {"status": -1, "victims": []}


@pytest.mark.parametrize(
    ("first", "second", "total"),
    [
        ({"a": 1, "stranger": 5}, {"a": 2, "b": 0.5}, {"a": 3, "b": 0.5}),
        ({"a": -50}, {}, {"a": -50}),
        ({"a": -50, "b": -20}, {}, {"a": -30, "b": 0}),
        ({"a": 1e308}, {"a": 1e308}, {"a": 2e15}),
        ({"a": math.nan, "b": 9}, {"b": 1}, {"b": 1}),
        ({"a": "high"}, None, {}),
    ],
)
def test_scores_are_summed_and_safe(serve, policy, first, second, total):
    http = serve(
        policy("1", prioritize=lambda *_: first), policy("2", prioritize=lambda *_: second)
    )
    assert ask(http, "prioritize") == {"nodeScore": total}


def refusing(why):
    return NEUTRAL | {
        "jobEnqueueable": {"status": -1},
        "queueOverused": {"overused": True},
        "predicate": {"errorMessage": why, "status": why, "code": 3},
        "jobReady": {"status": False},
        "preemptable": {"status": -1, "victims": []},
        "reclaimable": {"status": -1, "victims": []},
    }


@pytest.mark.parametrize("permit", [False, True])
@pytest.mark.parametrize("at_open", [False, True])
def test_a_policy_that_raises_refuses_or_permits(serve, policy, caplog, permit, at_open):
    methods = [method for method in METHODS.values() if at_open or method != "on_session_open"]
    broken = policy(**dict.fromkeys(methods, lambda *_: sys.exit("oops")))
    why = f"policy test failed in {'on_session_open' if at_open else 'predicate'}: SystemExit: oops"
    http = serve(broken, permit_on_error=permit)
    for _ in range(2):
        assert replies(http) == (NEUTRAL if permit else refusing(why))
    assert caplog.messages.count(why) == 1


def test_an_answer_of_the_wrong_type_is_an_error(serve, policy):
    reply = ask(serve(policy(predicate=lambda *_: False)), "predicate")
    assert "it returned False; return None or a Refusal" in reply["status"]


def test_scores_of_the_wrong_type_are_logged(serve, policy, caplog):
    assert ask(serve(policy(prioritize=lambda *_: [1, 2])), "prioritize") == {"nodeScore": {}}
    assert "it returned [1, 2]; return scores by node name" in caplog.text


class UnprintableError(Exception):
    def __str__(self):
        return self.missing


@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt, UnprintableError])
def test_a_policy_is_asked_again_whatever_it_raised(serve, policy, error):
    errors = [error]

    def predicate(*_):
        if errors:
            raise errors.pop()

    http = serve(policy(predicate=predicate))
    assert f"failed in predicate: {error.__name__}" in ask(http, "predicate")["status"]
    assert ask(http, "predicate") == {}


def test_a_slow_policy_holds_up_only_its_caller_and_builds_no_backlog(serve, policy, caplog):
    release, asked = threading.Event(), []

    def predicate(task, node):
        asked.append(task.name)
        assert task.name != "slow" or release.wait(60)

    def send(link, name):
        body = json.dumps({"task": NEW.task(name), "node": NEW.node()}).encode()
        link.sendall(b"POST /predicate HTTP/1.1\r\nHost: x\r\n")
        link.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    http = serve(policy(predicate=predicate), timeout=60)
    address = http.base_url.host, http.base_url.port
    with socket.create_connection(address, 30) as patient:
        try:
            send(patient, "slow")
            eventually(lambda: asked)
            with socket.create_connection(address, 30) as impatient:
                send(impatient, "abandoned")
            eventually(lambda: "the caller gave up" in caplog.text, 20)
            assert http.get("/healthz").status_code == 200
            other = http.post("/predicate", json=ALL["predicate"], headers={"oarlock-caller": "a"})
            assert other.json() == {}
        finally:
            release.set()
        assert patient.recv(12) == b"HTTP/1.1 200"
    assert ask(http, "predicate") == {}
    assert asked == ["slow", "worker-0", "worker-0"]


def test_a_hung_policy_is_left_behind(serve, policy):
    release = threading.Event()
    hung = policy(**dict.fromkeys(METHODS.values(), lambda *_: release.wait()))
    try:
        http = serve(hung, timeout=0.05)
        assert replies(http) == refusing("policy test did not answer within 50ms")
        assert http.get("/healthz").status_code == 200
    finally:
        release.set()


@pytest.mark.parametrize(
    ("verb", "body", "cause"),
    [
        ("predicate", b"", "truncated"),
        ("predicate", b"{}", "`task`"),
        ("predicate", b'{"task": null, "node": {}}', "$.task"),
        ("predicate", b'{"task": {"Resreq": {"Memory": "1Gi"}}}', "$.task.Resreq.Memory"),
        ("predicate", b'{"task": {"Resreq": {"Memory": 1e999}}}', "out of range"),
        ("predicate", b'{"task": {"Name": "\xff"}, "node": {}}', "utf-8"),
        ("predicate", b'{"x": ' + b"[" * 1_000_000, "nested too deeply"),
        ("preemptable", b'{"evictor": {}, "evictees": [null]}', "null"),
        ("preemptable", b'{"evictor": {}, "evictees": [{"x": "\xff"}]}', "utf-8"),
        ("reclaimable", b"{}", "`evictor`"),
        ("onSessionOpen", b"[]", "Expected `object`"),
        ("onSessionClose", b"{", "truncated"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_body_gets_400(serve, verb, body, cause):
    response = serve().post(f"/{verb}", content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]


def test_other_paths_and_methods(serve):
    http = serve()
    assert "use one of onSessionOpen" in http.post("/filter", json={}).json()["error"]
    assert [http.get(path).status_code for path in ("/x", "/predicate")] == [404, 405]


def test_a_body_past_the_limit_gets_413(serve):
    http, fits = serve(max_body=1000), b"{}".ljust(1000)
    for body, status in ((fits, 200), (fits + b" ", 413), (fits * 5000, 413)):
        for content in (body, iter([body[:600], body[600:]])):
            assert http.post("/onSessionOpen", content=content).status_code == status
    with socket.create_connection((http.base_url.host, http.base_url.port), 30) as link:
        link.sendall(b"POST /predicate HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n")
        assert link.recv(12) == b"HTTP/1.1 413"


def test_callers_have_their_own_sessions_and_volcanos_is_kept(serve):
    http = serve(GpuCap(GpuCap.options_model(max=2)))
    ask(http, "onSessionOpen", NEW.session(NEW.job("old", held=2)))
    threads = threading.active_count()
    for caller in range(60):
        http.post("/onSessionOpen", json={}, headers={"oarlock-caller": str(caller)})
    assert ask(http, "jobEnqueueable") == {"status": -1}
    eventually(lambda: threading.active_count() <= threads + 2 * 31)  # a caller's, and its policy's


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)


def places(value):
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in pairs:
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


@st.composite
def damaged_requests(draw):
    requests = Requests(draw(st.sampled_from(VERSIONS))).all()
    verb = draw(st.sampled_from(list(requests)))
    for _ in range(draw(st.integers(1, 3))):
        if found := list(places(requests[verb])):
            holder, key = found[draw(st.integers(0, len(found) - 1))]
            if draw(st.integers(0, 3)):
                holder[key] = draw(st.sampled_from([None, -1, 1e308, ""]) | JSON)
            else:
                del holder[key]
    body = json.dumps(requests[verb]).encode()
    if not draw(st.integers(0, 5)):
        at = draw(st.integers(0, len(body)))
        body = body[:at] + draw(st.binary(max_size=3)) + body[at + 1 :]
    return verb, body


def test_no_body_gets_a_500_or_a_reply_that_would_crash_volcano(serve, policy):
    wild = policy(
        prioritize=lambda task, nodes: {node.name: -2000 - len(node.name) for node in nodes},
        preemptable=lambda evictor, tasks: tasks,
        reclaimable=lambda evictor, tasks: tasks[:1],
    )
    http = serve(ProtectGpuNodes(), GpuBinpack(), GpuCap(GpuCap.options_model(max=3)), wild)

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(damaged_requests())
    def check(request):
        verb, body = request
        response = http.post(f"/{verb}", content=body)
        reply = json.loads(response.content, parse_constant=pytest.fail)
        if response.status_code != 200:
            assert (response.status_code, "malformed body" in reply["error"]) == (400, True)
        elif verb == "prioritize":
            assert reply.keys() == {"nodeScore"}
            assert all(type(score) is float for score in reply["nodeScore"].values())
            assert max(reply["nodeScore"].values(), default=0) >= 0
        elif verb == "predicate":
            assert reply == {} or (reply["errorMessage"] and reply["status"])
        else:
            victims = reply.pop("victims", [])
            assert not victims or all(v in json.loads(body)["evictees"] for v in victims)
            assert {k: type(v) for k, v in reply.items()} == {
                k: type(v) for k, v in NEUTRAL[verb].items()
            }

    check()
