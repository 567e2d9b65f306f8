"""Lost nodes, wrong clocks and cut logs, in the cases that a test cluster seldom shows."""

from datetime import UTC, datetime

import pytest

from oarlock_kubernetes._clocks import Clocks
from oarlock_kubernetes._logs import _timestamped
from oarlock_kubernetes._lost_nodes import is_lost
from oarlock_kubernetes._relay import FALSE_END
from oarlock_kubernetes._states import replica_state

NOON = 1_800_000_000


def at(seconds):
    return datetime.fromtimestamp(NOON + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod(state, ready="True", containers_ready="True", started=0, **metadata):
    conditions = {"PodScheduled": "True", "Ready": ready, "ContainersReady": containers_ready}
    status = {
        "phase": "Running",
        "startTime": at(started),
        "conditions": [
            {"type": kind, "status": value, "lastTransitionTime": at(0)}
            for kind, value in conditions.items()
        ],
        "containerStatuses": [{"name": "main", "state": state}],
    }
    return {"metadata": metadata, "spec": {"nodeName": "n"}, "status": status}


@pytest.mark.parametrize(
    ("state", "containers_ready", "lost"),
    [("running", "True", True), ("waiting", "False", True), ("running", "False", False)],
    ids=["on a silent node", "never started", "unkillable on a live node"],
)
def test_a_deleted_pod_that_nothing_evicts(state, containers_ready, lost):
    deleted = pod({state: {}}, "False", containers_ready, deletionTimestamp=at(1))
    assert [is_lost(deleted, NOON + now, 300) for now in (299, 302)] == [False, lost]
    assert not is_lost(pod({state: {}}, "False", containers_ready), NOON + 9999, 300)


@pytest.mark.parametrize("ahead", [-100, 0, 100])
@pytest.mark.parametrize(("ended", "status"), [(12, "succeeded"), (30, "terminated")])
def test_an_exit_counts_if_it_is_certain_to_precede_the_stop(ahead, ended, status):
    clocks, began = Clocks(lambda: 0.0), {"startedAt": at(ahead + 1)}
    clocks.learn(pod({"running": began}, started=ahead, managedFields=[{"time": at(1)}]))
    exited = {"terminated": {**began, "finishedAt": at(ahead + ended), "exitCode": 0}}
    marks = {"annotations": {"oarlock/stopped": "true"}, "managedFields": [{"time": at(60)}]}
    clocks.learn(late := pod(exited, started=ahead, **marks))
    first = clocks.ended_before(late, NOON + 30)
    state = clocks.on_host(replica_state(late, "w", 0, ended_first=first))
    assert (state.status, state.started_at, state.finished_at) == (status, NOON, NOON + ended)


def test_a_node_that_is_slow_to_take_up_a_pod_has_no_wrong_clock():
    clocks = Clocks(lambda: 0.0)
    clocks.learn(slow := pod({"running": {}}, started=240, managedFields=[{"time": at(241)}]))
    assert clocks.on_host(replica_state(slow, "w", 0)).started_at == NOON + 240


def test_a_false_end_is_taken_out_wherever_the_stream_is_cut():
    lines = [b"\rone\x1b[0m" + FALSE_END, b"\rtwo\n", b"\x1b[8;2"]
    stream = b"".join(f"{at(0)} ".encode() + line for line in lines)
    for cut in range(len(stream)):
        pieces = _timestamped([stream[:cut], stream[cut:]])
        text = b"".join(text for chunk in pieces for _, text in chunk)
        assert text == b"\rone\x1b[0m\rtwo\n\x1b[8;2"
