"""Placement and admission obey the shipped policies, and an extender that is not Oarlock's."""

import contextlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fleets import node, pod
from oarlock.testing import Simulation

LISTING = [node("cpu"), node("empty", gpu=8), node("half", gpu=8), pod("half", gpu=4)]
VERBS = ("onSessionOpen", "onSessionClose", "jobEnqueueable", "predicate", "prioritize")


def job(replicas=1, **resources):
    return {"roles": {"worker": {"command": "x", "replicas": replicas, "resources": resources}}}


@pytest.fixture
def where(oarlock):
    def where(configuration, keys, **options):
        oarlock.configure(configuration)
        [result] = oarlock.client.forecast([keys], listing=LISTING, **options)
        return dict(Counter(p["node"] for p in result["placements"])) or str(result["reasons"])

    return where


def test_gpu_nodes_are_protected(where):
    assert len(where("", job(3, cpu=40))) == 3
    protect = "[policies.protect-gpu-nodes]"
    assert where(protect, job(cpu=40)) == {"cpu": 1}
    assert "GPU nodes are kept for tasks that ask for a GPU" in where(protect, job(3, cpu=40))
    assert where(protect, job(gpu=8)) == {"empty": 1}


def test_binpacking_outweighs_spreading(where):
    assert where("", job(gpu=1), strategy="spread") == {"empty": 1}
    assert where("[policies.gpu-binpack]", job(gpu=1), strategy="spread") == {"half": 1}


class Foreign(BaseHTTPRequestHandler):
    """Written from Volcano's Go types. The first part of the path chooses how it behaves."""

    def do_POST(self):
        _, mode, verb = self.path.split("/")
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.calls.append(verb)
        if mode == "silent":
            self.server.closing.wait()
            return
        reply = getattr(self, verb, lambda **_: {})(**request)
        if mode == "untagged":  # as Go writes a struct without tags
            reply = {key[0].upper() + key[1:]: value for key, value in reply.items()}
        self.send_response(500 if mode == "failing" else 200)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"<html>" if mode == "garbled" else json.dumps(reply).encode())

    def jobEnqueueable(self, job):
        gpus = int(job["PodGroup"]["spec"]["minResources"]["nvidia.com/gpu"])
        return {"status": -1 if gpus > 2 else 1}

    def predicate(self, task, node):
        idle, wanted = (
            resource["ScalarResources"]["nvidia.com/gpu"]
            for resource in (node["Idle"], task["Resreq"])
        )
        return {"status": "the last GPU is kept" if idle == wanted else "", "code": 2}

    def prioritize(self, task, nodes):
        return {
            "nodeScore": {n["Name"]: n["Idle"]["ScalarResources"]["nvidia.com/gpu"] for n in nodes}
        }

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def foreign():
    with ThreadingHTTPServer(("127.0.0.1", 0), Foreign) as server:
        server.calls, server.closing = [], threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        yield server
        server.closing.set()
        server.shutdown()
        thread.join()


@pytest.fixture
def table(foreign):
    def table(mode, ignorable=False):
        foreign.calls.clear()
        keys = {
            "urlPrefix": f"http://127.0.0.1:{foreign.server_port}/{mode}",
            "httpTimeout": "50ms" if mode == "silent" else "4s",
            "ignorable": ignorable,
            **{f"{verb}Verb": verb for verb in VERBS},
        }
        return "[policies.extender]\n" + "".join(
            f"{k} = {json.dumps(v)}\n" for k, v in keys.items()
        )

    return table


@pytest.fixture
def admitted(tmp_path):
    (tmp_path / "simulation").mkdir()
    sim = Simulation(tmp_path / "simulation")

    def admitted(configuration, keys):
        sim.configure(f"capacity = {{ gpu = 64 }}\n{configuration}")
        submitted = sim.client.submit(keys).id
        sim.settle()
        info = sim.client.status(submitted)
        return info.status == "running" or info.reason

    yield admitted
    sim.close()


@pytest.mark.parametrize("mode", ["tagged", "untagged"])
def test_an_extender_governs_placement_and_admission(where, admitted, table, foreign, mode):
    assert where("", job(gpu=1)) == {"half": 1}
    assert where(table(mode), job(gpu=1)) == {"empty": 1}
    assert foreign.calls == ["onSessionOpen", *["predicate"] * 2, "prioritize", "onSessionClose"]
    assert "the last GPU is kept" in where(table(mode), job(gpu=8))
    assert admitted(table(mode), job(gpu=2)) is True
    assert "rejected the job" in admitted(table(mode), job(gpu=3))


@pytest.mark.parametrize(
    ("mode", "problem"),
    [("failing", "status 500"), ("garbled", "a bad reply"), ("silent", "did not answer within")],
)
def test_a_failing_extender_stops_both_unless_ignorable(where, admitted, table, mode, problem):
    assert problem in where(table(mode), job(gpu=1))
    assert problem in admitted(table(mode), job(gpu=1))
    assert where(table(mode, ignorable=True), job(gpu=1)) == {"half": 1}
    assert admitted(table(mode, ignorable=True), job(gpu=3)) is True
