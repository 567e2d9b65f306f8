"""Commands that only read do without pydantic and plugins, and still give the same answers."""

import os
import sys

import pexpect
import pytest

from oarlock import JobSpec, RoleSpec
from oarlock._host.info import job_info
from oarlock._host.store import peek


def test_the_quick_reader_knows_every_key():
    assert ({*JobSpec.model_fields}, {*RoleSpec.model_fields}) == (
        {*peek.SPEC_KEYS},
        {*peek.ROLE_KEYS},
    )


def test_both_readers_describe_a_job_alike(sim):
    role = {"command": ["a", "b"], "min_replicas": 2, "max_replicas": 3, "resources": {"gpu": 1}}
    keys = {"name": "n", "priority": "high", "labels": {"a": "b"}, "timeout": "1h", "ttl": "9d"}
    sim.client.submit({"roles": {"worker": role, "ps": {"command": "x", "service": True}}, **keys})
    failed, restarting, stopping = (
        sim.submit(max_restarts=n, restart_backoff=99) for n in (0, 1, 0)
    )
    sim.submit(gpu=4)
    sim.submit(suspend=True)
    sim.finish(failed, code=3)
    sim.finish(restarting, code=3)
    sim.cluster.ignores_term = True
    sim.client.stop(stopping, wait=False)
    sim.settle()
    host, jobs = sim.client._connection.host, sim.client.list()
    assert len({job.status for job in jobs}) == 6
    for job in jobs:
        assert not isinstance(host.store.get(job.id, peek=True).spec, JobSpec)
        assert job == job_info(host, host.store.get(job.id))


def test_the_quick_answer_to_version_is_the_full_one(oarlock):
    assert oarlock("--version").stdout == oarlock("--version", "list").stdout != ""


@pytest.mark.parametrize("command", ["list", "status", "logs", "list --json"])
def test_reading_imports_nothing_slow_even_on_a_terminal(oarlock, command):
    oarlock.configure("[queues.a]\nmax = { cpu = 1 }")
    oarlock("run", "-n", 2, "echo", "hi")
    arguments = ["-X", "importtime", "-m", "oarlock", *command.split()]
    env = {**os.environ, "TERM": "xterm"}
    with pexpect.spawn(sys.executable, arguments, env=env, encoding="utf-8") as child:
        lines = child.read().splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert (child.exitstatus, "click" in imported) == (0, True)
    assert not imported & {"pydantic", "pydantic_core", "pluggy", "importlib.metadata", "rich"}
