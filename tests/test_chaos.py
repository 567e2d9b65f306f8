"""A quick chaos round with real processes; benchmarks/subjects/chaos.py has the long one."""

import pytest

from chaos import Round
from chaos_checks import Audit

pytestmark = pytest.mark.slow


def test_the_guarantees_hold_while_commands_controllers_and_supervisors_are_killed(oarlock):
    chaos = Round(oarlock, seed=1)
    assert chaos.run(kills=25) == []
    assert chaos.kills.keys() == {"command", "controller", "supervisor"}
    assert chaos.audit.shortfalls
    assert chaos.audit.refusals


def test_the_audit_notices_broken_guarantees(oarlock):
    oarlock.configure("[queues.a]")
    roles = {"w": {"command": "true", "replicas": 2}}
    job = oarlock.client.run({"queue": "a", "labels": {"kind": "plain"}, "roles": roles})
    starts = "J:1:w-0:0\nJ:1:w-0:0 J:1:w-1:0 J:2:w-0:1 J:2:w-1:2 J:2:w-2:3\nother:1:w-0:0"
    oarlock.write("starts", starts.replace("J", job.id))
    audit = Audit(oarlock, None)
    audit.refusal(0, "")
    audit.conclude()
    faults = ["was lost", "started 2 times", "over a max", "only {'w-0'} started", "is shared"]
    faults += ["over the capacity", "two attempts at once", "the log of", "bad input", "not load"]
    assert [fault for fault in faults if fault not in "\n".join(audit.violations)] == []


def test_the_audit_notices_a_pipeline_that_is_out_of_order(oarlock):
    keys = {"labels": {"kind": "plain", "pipeline": "p"}, "roles": {"w": {"command": ": {n}"}}}
    sweep = {"name": "s", "sweep": {"grid": {"n": [1, 2, 3]}}, "queue": "a", **keys}
    oarlock.configure("[queues.a]")
    jobs = oarlock.client.submit_all([sweep, {"after": "s", "queue": "a", **keys}], snapshot=True)
    oarlock.client.wait(jobs[-1].id)
    first, second, third, last = (f"{job.id}:1:w-0:" for job in jobs)
    oarlock.write("starts", f"{last}\n{first} {second} {third}")
    audit = Audit(oarlock, None)
    audit.conclude()
    faults = ["has only 4 jobs", "started before", "over max_parallel"]
    assert [fault for fault in faults if fault not in "\n".join(audit.violations)] == []
