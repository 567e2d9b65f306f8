"""The server: getting one of 10,000 jobs, against a fixed reply and beside 50 log followers.

The fixed reply is the same server's /healthz, which needs no token. Each request is for another
job. Every followed job prints ten lines a second.
"""

import contextlib
import json
import random
import selectors
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from harness import TIMEOUT, Bench, Result, Stopwatch, require, until
from subjects._server import Server

from oarlock._host.home import Home
from oarlock._host.store.store import Store

_STORED = 10_000
_REQUESTS = 2000
_CONNECTIONS = 8
_FOLLOWERS = 50
_CHATTY = "import time\nwhile True: print('step 1234: loss 0.567', flush=True); time.sleep(0.1)"


def measure(bench: Bench) -> Iterator[Result]:
    scratch, chance = bench.scratch(), random.Random(0)
    scratch.oarlock("run", "--name", "probe", "--", "true")
    scratch.settle()
    ids = copy_job(Home(scratch.home))
    server = Server(bench, scratch)

    def get_jobs() -> float:
        return get_all(server, [f"/api/v1/jobs/{job}" for job in chance.sample(ids, _REQUESTS)])

    require(server.ask("GET", f"/api/v1/jobs/{ids[-1]}")["id"] == ids[-1], "a wrong job came back")
    seconds = bench.medians(get_jobs, partial(get_all, server, ["/healthz"] * _REQUESTS))
    yield Result(f"Getting {_REQUESTS:,} of {_STORED:,} jobs", *seconds, "a fixed reply", 2)

    entry = {"spec": {"roles": {"worker": {"command": ["python", "-S", "-c", _CHATTY]}}}}
    chatty = [j["id"] for j in server.ask("POST", "/api/v1/jobs", {"jobs": [entry] * 10})["jobs"]]
    path = "/api/v1/jobs?status=running"
    until(lambda: len(server.ask("GET", path)["jobs"]) == len(chatty), "the jobs to start")

    def beside_followers() -> float:
        with followers(server, chatty):
            return get_jobs()

    seconds = bench.medians(beside_followers, get_jobs)
    yield Result(f"The same, beside {_FOLLOWERS} log followers", *seconds, "without them", 2)


def copy_job(home: Home) -> list[str]:
    with contextlib.closing(Store(home.database)) as store, store.transaction():
        job = store.find("probe")
        return [store.insert(replace(job, id=f"old-{n}"), {}).id for n in range(_STORED)]


def get_all(server: Server, paths: list[str]) -> float:
    """On bare sockets, because an HTTP client would be slower than the server."""
    requests, left = [server.head(path) for path in paths], len(paths)
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        links = [stack.enter_context(server.connect()) for _ in range(_CONNECTIONS)]
        with Stopwatch() as watch:
            for link in links:
                selector.register(link, selectors.EVENT_READ, bytearray())
                link.sendall(requests.pop())
            while left:
                ready = selector.select(TIMEOUT)
                require(ready, "the server stopped answering")
                for key, _ in ready:
                    more = key.fileobj.recv(1 << 16)
                    require(more, "the server closed a connection")
                    key.data.extend(more)
                    if key.data.endswith(b"}"):
                        require(key.data.startswith(b"HTTP/1.1 200"), "a request was refused")
                        last, left = bytes(key.data), left - 1
                        key.data.clear()
                        if requests:
                            key.fileobj.sendall(requests.pop())
    json.loads(last.partition(b"\r\n\r\n")[2])
    return watch.seconds


@contextlib.contextmanager
def followers(server: Server, jobs: list[str]) -> Iterator[None]:
    received: dict[socket.socket, int] = {}
    done = threading.Event()

    def read() -> None:
        while not done.wait(0.05):
            for key, _ in selector.select(0):
                received[key.fileobj] += key.fileobj.recv(1 << 20).count(b"loss")

    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for number in range(_FOLLOWERS):
            link = stack.enter_context(server.connect())
            link.sendall(server.head(f"/api/v1/jobs/{jobs[number % len(jobs)]}/logs/stream?tail=1"))
            selector.register(link, selectors.EVENT_READ)
            received[link] = 0
        reader = threading.Thread(target=read)
        reader.start()
        try:
            until(lambda: all(received.values()), "every follower's first line")
            before = dict(received)
            yield
            until(lambda: all(received[k] > before[k] for k in before), "every follower to go on")
        finally:
            done.set()
            reader.join()
