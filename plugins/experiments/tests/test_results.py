"""A row of results."""

import dataclasses

from oarlock_experiments._results import collect


def test_a_duration_leaves_out_suspensions_where_the_server_knows_them(oarlock):
    job = oarlock.client.submit({"roles": {"worker": {"command": "true"}}, "suspend": True})
    ended = dataclasses.replace(job, started_at=100.0, finished_at=160.0)
    jobs = [job, dataclasses.replace(ended, ran_for=7.0), ended]
    assert [row.duration for row in collect(oarlock.client, jobs, {}, print)] == [None, 7, 60]
