"""50 clients submit 2,000 jobs while the server is killed with -9 and restarted, three times.

The jobs are suspended, so that the figure is about submitting, and not about running them.
"""

import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from harness import Bench, Result, require, until
from subjects._server import TOKEN, Server

import oarlock

_CLIENTS = 50
_JOBS = 2000
_KILLS = 3


def measure(bench: Bench) -> Iterator[Result]:
    server = Server(bench, bench.scratch())
    os.environ.update(
        OARLOCK_SERVER=f"http://127.0.0.1:{server.port}",
        OARLOCK_TOKEN=TOKEN,
        OARLOCK_HOME=str(bench.scratch().home),
        OARLOCK_RETRY_SECONDS="60",
    )
    clients = [bench.enter_context(oarlock.Client(warn=lambda _: None)) for _ in range(_CLIENTS)]
    acknowledged: dict[str, str] = {}

    def submit_share(number: int) -> None:
        job = {"suspend": True, "snapshot": False, "roles": {"worker": {"command": "true"}}}
        for name in (f"job-{n}" for n in range(number, _JOBS, _CLIENTS)):
            acknowledged[name] = clients[number].submit(job | {"name": name}).id

    with ThreadPoolExecutor(_CLIENTS) as pool:
        shares = [pool.submit(submit_share, number) for number in range(_CLIENTS)]
        for kill in range(1, _KILLS + 1):
            due = kill * _JOBS // (_KILLS + 1)
            until(lambda n=due: len(acknowledged) >= n or all(s.done() for s in shares), "progress")
            server.kill()
            in_flight = len(acknowledged) < _JOBS
            server.start()
            require(in_flight, "the clients had finished before a kill")
        for share in shares:
            share.result()
    stored = clients[0].list(limit=None)
    ids = {job.id for job in stored}
    require(len(acknowledged) == _JOBS, "a submission was never acknowledged")
    require(ids >= {*acknowledged.values()}, "an acknowledged job was lost")
    require(max(Counter(job.name for job in stored).values()) == 1, "a job was stored twice")
    what = f"Jobs stored by {_CLIENTS} clients through {_KILLS} kills of the server"
    yield Result(what, len(stored), len(acknowledged), "those acknowledged", 1, unit="jobs")
