"""A row of results."""

import dataclasses
from functools import partial

from oarlock_experiments._results import Row, collect, print_text


def test_a_duration_leaves_out_suspensions_where_the_server_knows_them(oarlock):
    job = oarlock.client.submit({"roles": {"worker": {"command": "true"}}, "suspend": True})
    ended = dataclasses.replace(job, started_at=100.0, finished_at=160.0)
    jobs = [job, dataclasses.replace(ended, ran_for=7.0), ended]
    assert [row.duration for row in collect(oarlock.client, jobs, {}, print)] == [None, 7, 60]


def test_durations_are_spelled_as_in_a_list(capsys):
    row = partial(Row, id="id", name="name", status="succeeded", parameters={}, metrics={})
    print_text([row(duration=took) for took in (9.14, 62.9, 90061)])
    shown = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert shown == ["DURATION", "9.1s", "1m2s", "25h1m1s"]
