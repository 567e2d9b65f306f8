"""Stored records leave out defaults, and survive a visit from a release that knows less."""

import json
import sqlite3

import pytest

from oarlock import OarlockError


class Records:
    def __init__(self, sim):
        self._path = sim.client._connection.home.database

    def _run(self, sql, *values):
        db = sqlite3.connect(self._path, isolation_level=None)
        try:
            return db.execute(sql, values).fetchall()
        finally:
            db.close()

    def __getitem__(self, job):
        return json.loads(self._run("SELECT record FROM jobs WHERE id = ?", job)[0][0])

    def set(self, job, path, value):
        sql = """UPDATE jobs SET version = version + 1,
            record = json_set(record, ?, json(?), '$.version', version + 1) WHERE id = ?"""
        self._run(sql, f"$.{path}", json.dumps(value), job)
        if path == "status":
            self._run("UPDATE jobs SET status = ? WHERE id = ?", value, job)


@pytest.fixture
def records(sim):
    return Records(sim)


def test_keys_are_stored_only_when_they_are_set(sim, records):
    plain, patient = sim.submit(), sim.submit(max_restarts=2)
    assert "max_restarts" not in records[plain]["spec"]
    assert "warnings" not in records[plain]
    assert records[patient]["spec"]["max_restarts"] == 2


@pytest.mark.parametrize("path", ["peak_memory", "replicas[0].peak_memory"])
def test_unknown_notes_do_not_keep_a_job_from_running(sim, records, path):
    job = sim.submit()
    records.set(job, path, 7)
    assert (sim[job].status, sim[job].reason) == ("running", "")
    sim.client.update(job, labels={"a": "b"})
    assert records[job].get("peak_memory", records[job]["replicas"][0].get("peak_memory")) == 7
    sim.finish(job)
    assert sim[job].status == "succeeded"


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("spec.before", ["evaluate"], "before"),
        ("spec.timeout", "0s", "timeout"),
        ("spec.snapshot", "git", "snapshot"),
        ("spec.roles.worker.processes", "auto", "roles.worker.processes"),
        ("spec.roles.worker.outputs", ["out"], "roles.worker.outputs"),
        ("spec.timeout", "until noon", "timeout"),
    ],
)
def test_a_job_with_unknown_instructions_waits_for_a_newer_release(
    sim, records, path, value, named
):
    first, newer, last = sim.submit(4), sim.submit(4), sim.submit(4)
    records.set(newer, path, value)
    sim.finish(first)
    assert sim.statuses(newer, last) == ["queued", "running"]
    [listed] = [job for job in sim.client.list() if job.id == newer]
    assert listed.reason == f"needs a newer Oarlock, which knows its {named}"
    sim.client.update(newer, labels={"a": "b"})
    sim.client.stop(newer, wait=False)
    sim.settle()
    assert sim[newer].status == "terminated"
    kept = records[newer]
    assert kept["spec"]["labels"] == {"a": "b"}
    for key in path.split("."):
        kept = kept[key]
    assert kept == value


def test_a_job_in_an_unknown_state_is_listed_left_alone_and_keeps_its_quota(sim, records):
    newer = sim.submit(4)
    records.set(newer, "status", "migrating")
    before = records[newer]
    behind = sim.submit(1)
    sim.advance(60)
    assert sim[behind].status == "queued"
    [listed] = sim.client.list(statuses=["pending"])
    assert listed.id == newer
    assert "needs a newer Oarlock" in listed.reason
    with pytest.raises(OarlockError, match="needs a newer Oarlock"):
        sim.client.stop(newer, wait=False)
    assert records[newer] == before


def test_a_damaged_record_is_still_called_damaged(sim, records):
    job = sim.submit()
    records.set(job, "spec.roles", 3)
    with pytest.raises(OarlockError, match="damaged"):
        sim.client.status(job)
