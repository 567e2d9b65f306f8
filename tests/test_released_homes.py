"""A home that any release wrote opens whole. Each in released/ was cut off as by a power cut."""

import json
import subprocess

import pytest

from oarlock._host.store.database import MIGRATIONS
from readings import read_home
from scratch import ROOT
from serving import Server

ARCHIVES = sorted((ROOT / "tests/released").glob("home-*.tar.gz"))
# What moves on as soon as a controller sees a live job again.
PROGRESS = {"status", "reason", "attempt", "replicas", "place", "started_at", "finished_at"}
USAGE = {"used", "running", "waiting", "reason"}


def as_then(now, then):
    """`now`, less the keys that later releases have added."""
    if isinstance(now, dict) and isinstance(then, dict) and then:
        return {key: as_then(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [as_then(*pair) for pair in zip(now, then, strict=True)]
    return now


def without(keys, table):
    return {key: value for key, value in table.items() if key not in keys}


def test_every_format_has_a_home():
    formats = range(1, len(MIGRATIONS) + 1)
    assert {path.name for path in ARCHIVES} == {f"home-{n}.tar.gz" for n in formats}


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def expected(request, oarlock):
    # Not tarfile: Python before 3.11.4 refuses its `filter`, and 3.12 warns without one.
    subprocess.run(["tar", "-xzof", request.param, "-C", oarlock.home.parent], check=True)
    yield json.loads((oarlock.home.parent / "expected.json").read_text())
    oarlock("stop", "--abandon", "pods")  # its cluster never existed


def test_everything_reads_as_it_did(oarlock, expected):
    then, now = expected["readings"], read_home(oarlock)
    assert [*now["jobs"]] == [*then["jobs"]]
    for name, job in then["jobs"].items():
        found = now["jobs"][name]
        if job["status"]["status"] in ("queued", "pending", "running"):
            job["status"] = without(PROGRESS, job["status"])
            found |= {key: found[key][: len(job[key])] for key in ("events", "logs")}
        assert as_then(found, job) == job
    queues = [without(USAGE, queue) for queue in then["queues"]]
    assert as_then(now["queues"], queues) == queues
    assert as_then(now["decisions"], then["decisions"]) == then["decisions"]
    [output] = oarlock.client.outputs("done")
    assert (output / "model").read_text() == "weights\n"


def test_live_jobs_go_on(oarlock, expected):
    oarlock("resume", "suspended")
    oarlock("wait", "running", "queued", "suspended", "--timeout", 60)
    assert oarlock.log("running", attempt=2) == "shipped\n"
    assert oarlock.log("queued") == "shell own\n"
    assert oarlock.log("suspended") == "resumed\n"
    assert oarlock.client.status("pods").status == "pending"


def test_tokens_still_work(oarlock, expected):
    server = Server(oarlock).start()
    try:
        assert server.client_as(expected["token"]).status("done").status == "succeeded"
    finally:
        server.close()
