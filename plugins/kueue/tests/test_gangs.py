"""What needs no cluster."""

import pytest

from oarlock import InputError
from oarlock_kueue._workloads import why_waiting

QUEUE = "kueue.x-k8s.io/queue-name"
PROD = """
[runtimes.prod]
type = "kubernetes"
image = "image"
gang_scheduler = "kueue"
[queues.team]
runtime = "prod"
"""


def pods(oarlock, configured="", **keys):
    oarlock.configure(PROD + configured)
    roles = {"master": {"command": "x"}, "worker": {"command": "x", "replicas": 2}}
    made = oarlock.client.dry_run({"roles": roles, "runtime": "prod", "queue": "team", **keys})
    return [each["metadata"] for each in made if each["kind"] == "Pod"]


def test_all_roles_form_one_group_that_is_not_retried(oarlock):
    made = pods(oarlock)
    assert len({pod["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in made}) == 1
    for key, value in {"pod-group-total-count": "3", "retriable-in-group": "false"}.items():
        assert [pod["annotations"][f"kueue.x-k8s.io/{key}"] for pod in made] == [value] * 3


@pytest.mark.parametrize(
    ("configured", "keys", "queue"),
    [
        ("", {}, "team"),
        ('[options.kueue]\nqueue = "site"', {}, "site"),
        ('[options.kueue]\nqueue = "site"', {"options": {"kueue": {"queue": "own"}}}, "own"),
        ('[options.kueue]\nqueue = "site"', {"labels": {QUEUE: "own"}}, "own"),
    ],
)
def test_the_nearest_setting_names_the_local_queue(oarlock, configured, keys, queue):
    assert {pod["labels"][QUEUE] for pod in pods(oarlock, configured, **keys)} == {queue}


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"labels": {QUEUE: "a"}, "options": {"kueue": {"queue": "b"}}}, "keep one"),
        ({"labels": {"kueue.x-k8s.io/pod-group-name": "a"}}, "is set for each attempt"),
        ({"options": {"kueue": {"queue": ""}}}, "options.kueue.queue"),
    ],
)
def test_settings_that_would_break_the_group_are_refused(oarlock, keys, problem):
    with pytest.raises(InputError, match=problem):
        pods(oarlock, **keys)


@pytest.mark.parametrize("name", ["kueue", "coscheduling"])
def test_another_kind_of_runtime_is_refused(oarlock, name):
    oarlock.configure(f'runtimes.local = {{ type = "local", gang_scheduler = "{name}" }}')
    assert "needs a kubernetes runtime" in oarlock("submit", "--", "true", status=2).stderr


def workload(*holding, active=True, **status):
    conditions = [{"type": kind, "status": "True", "message": "why"} for kind in holding]
    spec = {"queueName": "q", "active": active}
    return {"metadata": {"name": "w"}, "spec": spec, "status": {"conditions": conditions, **status}}


def test_each_stage_of_a_workload_is_explained():
    checks = [
        {"name": "nodes", "state": "Pending", "message": "adding 2"},
        {"name": "budget", "state": "Ready"},
    ]
    assert why_waiting(workload()) == "Kueue has not admitted the gang to LocalQueue q"
    assert why_waiting(workload(active=False)).endswith("Workload w is deactivated")
    assert why_waiting(workload("QuotaReserved", admissionChecks=checks)).endswith(
        "not admitted it: admission check nodes is Pending (adding 2)"
    )
    assert why_waiting(workload("QuotaReserved", "Admitted")) == ""
    assert why_waiting(workload("Admitted", "Finished")) == "Kueue has ended Workload w: why"
