"""The extender server: `predicate` against a fixed reply, and a large `onSessionOpen`.

Both servers are the same uvicorn with the same settings, on loopback. The requests have the
size and the nesting of a real Volcano's. Sixteen are in flight, as Volcano has 16 workers.
"""

import json
import selectors
import socket
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness import BIN, TIMEOUT, Bench, Result, Stopwatch, require

_PREDICATES = 2000
_WORKERS = 16
_POLICIES = "[policies.protect-gpu-nodes]\n[policies.gpu-cap]\nmax = 8"
_FIXED = """
import sys
from oarlock_extender._server import http_server, listen

async def fixed(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    headers = [(b"content-type", b"application/json"), (b"content-length", b"2")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"{}"})

listener = listen("127.0.0.1", 0)
print(f"serving http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
http_server(fixed).run([listener])
"""


def measure(bench: Bench) -> Iterator[Result]:
    ours = start(bench, BIN / "oarlock", "extender", "--port", "0")
    fixed = start(bench, sys.executable, "-c", _FIXED)
    refused = encode({"task": task("cpu", 0, gpus=0), "node": node(0, {})})
    require(b"protect-gpu-nodes" in ask(ours, "predicate", refused), "the policy is not on")
    body = encode({"task": task("train", 1), "node": node(0, {"t": task("train", 0)})})
    seconds = bench.medians(*(partial(predicates, port, body) for port in (ours, fixed)))
    what = f"{_PREDICATES:,} `predicate` calls of {len(body) / 1e3:.1f} kB"
    yield Result(what, *seconds, "a fixed reply", 1 / 0.4)

    body = encode(session())
    seconds = bench.medians(
        partial(timed, ask, ours, "onSessionOpen", body), partial(timed, json.loads, body)
    )
    verdict = ask(ours, "jobEnqueueable", encode({"job": job("new")}))
    require(verdict.endswith(b"-1}"), "the policy did not count the session's jobs")
    yield Result(f"`onSessionOpen` of {len(body) / 1e6:.1f} MB", *seconds, "`json.loads`", 2)


def start(bench: Bench, *command: object) -> int:
    env = bench.scratch(_POLICIES).env
    process = subprocess.Popen([*map(str, command)], env=env, stderr=subprocess.PIPE, text=True)
    bench.enter_context(process)
    bench.callback(process.kill)
    line = process.stderr.readline()
    require(line.startswith("serving"), f"the server did not start: {line}")
    return int(line.split()[1].rpartition(":")[2])


def timed(function: Any, *arguments: object) -> float:
    with Stopwatch() as watch:
        function(*arguments)
    return watch.seconds


def head(verb: str, body: bytes) -> bytes:
    return (
        f"POST /{verb} HTTP/1.1\r\nHost: 127.0.0.1\r\nUser-Agent: Go-http-client/1.1\r\n"
        f"Content-Length: {len(body)}\r\nContent-Type: application/json\r\n"
        "Accept-Encoding: gzip\r\n\r\n"
    ).encode()


def connect(port: int) -> socket.socket:
    link = socket.create_connection(("127.0.0.1", port), TIMEOUT)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def reply(link: socket.socket) -> bytes:
    data = b""
    while not data.endswith(b"}"):
        more = link.recv(4096)
        require(more, "the server closed the connection")
        data += more
    require(data.startswith(b"HTTP/1.1 200"), f"the server said {data!r}")
    return data


def ask(port: int, verb: str, body: bytes) -> bytes:
    with connect(port) as link:
        link.sendall(head(verb, body))
        link.sendall(body)
        return reply(link)


def predicates(port: int, body: bytes) -> float:
    """On bare sockets, because an HTTP client would be slower than either server."""
    request, links = head("predicate", body) + body, [connect(port) for _ in range(_WORKERS)]
    with selectors.DefaultSelector() as selector, Stopwatch() as watch:
        for link in links:
            selector.register(link, selectors.EVENT_READ, link)
            link.sendall(request)
        left = _PREDICATES
        while left:
            ready = selector.select(TIMEOUT)
            require(ready, "the server stopped answering")
            for key, _ in ready:
                require(reply(key.data).endswith(b"\n{}"), "the node was refused")
                left -= 1
                if left >= _WORKERS:
                    key.data.sendall(request)
    for link in links:
        link.close()
    return watch.seconds


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def resource(gpus: int) -> dict[str, Any]:
    scalars = {"nvidia.com/gpu": gpus * 1000, "pods": 1}
    return {"MilliCPU": 2000, "Memory": 1 << 32, "ScalarResources": scalars, "MaxTaskNum": 0}


def manifest(name: str, fields: int) -> dict[str, Any]:
    """Most of a real object is fields that no policy reads."""
    managed = {f"f:field-{n}": {".": {}} for n in range(fields)}
    return {
        "metadata": {
            "name": name,
            "labels": {"app": name, "oarlock/user": "ann"},
            "annotations": {"volcano.sh/task-spec": "worker"},
            "managedFields": [{"manager": "kubectl", "fieldsV1": managed}],
        },
        "spec": {f"setting{n}": f"the-value-of-{n}" for n in range(fields)},
    }


def task(gang: str, index: int, gpus: int = 1) -> dict[str, Any]:
    name = f"{gang}-worker-{index}"
    names = {"UID": f"uid-{name}", "Job": f"team/{gang}", "Name": name, "Namespace": "team"}
    amounts = dict.fromkeys(("Resreq", "InitResreq"), resource(gpus))
    return {**names, **amounts, "TaskRole": "worker", "Status": 32, "Pod": manifest(name, 31)}


def node(number: int, tasks: dict[str, Any]) -> dict[str, Any]:
    name = f"node-{number}"
    amounts = dict.fromkeys(("Idle", "Used", "Allocatable", "Capacity"), resource(8))
    amounts |= dict.fromkeys(("Releasing", "Pipelined"), resource(0))
    return {"Name": name, "Node": manifest(name, 18), **amounts, "Tasks": tasks}


def job(name: str) -> dict[str, Any]:
    tasks = {f"{name}-{index}": task(name, index) for index in range(8)}
    spec = {"minMember": 8, "minResources": {"cpu": "16", "memory": "32Gi", "nvidia.com/gpu": "8"}}
    return {
        "UID": f"team/{name}",
        "Name": name,
        "Namespace": "team",
        "MinAvailable": 8,
        "Tasks": tasks,
        "TaskStatusIndex": {"32": tasks},
        "Allocated": resource(8),
        "PodGroup": manifest(name, 8) | {"spec": spec, "status": {"phase": "Running"}},
    }


def session() -> dict[str, Any]:
    """108 gangs of 8 on 216 nodes."""
    jobs = [job(f"gang-{number}") for number in range(108)]
    tasks = [pair for gang in jobs for pair in gang["Tasks"].items()]
    nodes = [node(number, dict(tasks[number * 4 : number * 4 + 4])) for number in range(216)]
    return {"Jobs": {j["UID"]: j for j in jobs}, "Nodes": {n["Name"]: n for n in nodes}}
