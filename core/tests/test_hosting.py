"""What the core lends a server."""

import pytest

import oarlock as api
from oarlock._host.store.store import Store
from scratch import eventually


@pytest.fixture
def hosting(oarlock):
    with api.Hosting(oarlock.client) as entered:
        yield entered


def submit(hosting, command, key=None, **keys):
    bundle = api.JobBundle(spec={"roles": {"worker": {"command": command, "replicas": 2}}, **keys})
    anything = {"approve": lambda *_: None, "environment": {"PATH": "/usr/bin:/bin"}}
    return hosting.submit([bundle], user="ana", key=key, **anything)[0].id


def test_following_goes_on_from_any_position(hosting):
    command = "seq 300000; exit $((2 - OARLOCK_ATTEMPT))"
    job = submit(hosting, command, max_restarts=1, restart_backoff=0)
    assert hosting.client().wait(job).attempt == 2
    batches = [*hosting.follow(job, from_start=True)]
    assert len(batches) > 4
    for number, (_, position) in enumerate(batches, 1):
        rest = [item for items, _ in hosting.follow(job, position) for item in items]
        assert rest == [item for items, _ in batches[number:] for item in items]


def test_a_served_home_keeps_its_configuration(oarlock, hosting):
    other = oarlock.write("other.toml", "")
    with (
        api.Client(oarlock.home, other) as client,
        pytest.raises(api.InputError, match="a server is running on this home"),
    ):
        client.list()


def test_a_finished_job_outlasts_its_time_to_live_for_remote_followers(hosting):
    first = submit(hosting, "true", ttl=0)
    eventually(lambda: hosting.status(first).status.final)
    hosting._resident._controller._expire()
    assert hosting.client().status(first).status == "succeeded"


def test_only_old_idempotency_keys_are_forgotten(tmp_path):
    store = Store(tmp_path / "store.db")
    for key, time in (("old", 999.0), ("new", 1.8e9)):
        store.facts.add_keyed(key, {"digest": "digest", "jobs": [key], "time": time})
    store.facts.forget_keyed(1e9)
    assert (store.facts.keyed.get("old"), store.facts.keyed.get("new")["jobs"]) == (None, ["new"])
    assert store.query("SELECT key FROM meta WHERE key LIKE '%old'") == []
    store.close()


def test_following_takes_no_second_lock_inside_a_transaction(oarlock, monkeypatch):
    job = oarlock.submit("true")
    oarlock.client.wait(job)
    hosting = api.Hosting(oarlock.client)
    batches, connection = hosting.follow(job), hosting.client()._connection
    store, reopen = connection.host.store, connection.reopen

    def checked():
        assert not store._db.in_transaction, "a forecast locks these in the other order"
        return reopen()

    monkeypatch.setattr(connection, "reopen", checked)
    connection._fresh_until = 0
    assert [item.type for items, _ in batches for item in items][-1] == "succeeded"
