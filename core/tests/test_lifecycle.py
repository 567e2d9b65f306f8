"""Transitions of one job, on the in-memory runtime."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from oarlock import (
    InputError,
    NotFoundError,
    OarlockError,
    ReplicatedJob,
    UnavailableError,
    hookimpl,
)

CRASH = "Traceback (most recent call last):\n  File 'x', line 1\n{}\n"


def test_a_failure_ends_the_gang_and_names_its_exception(sim):
    job = sim.submit(replicas=3)
    sim.cluster.print(job, "worker-1", "step 1\n" + CRASH.format("ValueError: bad batch"))
    sim.finish(job, "worker-1", 3)
    assert sim[job].reason == "worker-1 exited with code 3: ValueError: bad batch"
    assert [r.status for r in sim[job].replicas] == ["terminated", "failed", "terminated"]
    assert (sim[job].status, sim.size(job)) == ("failed", 0)


@pytest.mark.parametrize("culprit_exits", [True, False])
def test_a_peer_that_exits_first_of_a_broken_connection_is_not_blamed(sim, culprit_exits):
    job = sim.submit(replicas=2)
    sim.cluster.print(job, "worker-0", CRASH.format("RuntimeError: Connection closed by peer"))
    sim.cluster.print(job, "worker-1", CRASH.format("KeyError: 'label'"))
    sim.finish(job, "worker-0", 1)
    sim.advance(1)
    if culprit_exits:
        sim.finish(job, "worker-1", 7)
    sim.advance(5)
    how = "exited with code 7:" if culprit_exits else "raised"
    assert sim[job].reason == f"worker-1 {how} KeyError: 'label'"


def test_restarts_back_off_keep_their_room_and_run_out(sim):
    job, other = sim.submit(gpu=4, max_restarts=2, restart_backoff=10), sim.submit(gpu=1)
    for attempt, pause in ((1, 10), (2, 20)):
        sim.finish(job, code=1)
        sim.advance(pause - 1)
        assert (sim.statuses(job, other), sim[job].attempt) == (["restarting", "queued"], attempt)
        sim.advance(1)
        assert sim.cluster.pods(job)[0].spec.env["OARLOCK_ATTEMPT"] == str(attempt + 1)
    sim.finish(job, code=1)
    assert sim.statuses(job, other) == ["failed", "running"]
    assert "max_restarts (2) used up" in sim[job].reason


def test_a_fatal_exit_code_is_not_retried(sim):
    job = sim.submit(max_restarts=5, fatal_exit_codes=[42])
    sim.finish(job, code=42)
    assert (sim[job].status, sim[job].attempt) == ("failed", 1)


def test_eviction_has_its_own_budget(sim):
    job = sim.submit(replicas=2, max_restarts=0, max_disruptions=1)
    for expected in ("running", "failed"):
        sim.cluster.evict(job, "worker-1")
        sim.advance(5)
        assert (sim[job].status, sim[job].attempt) == (expected, 2)
    assert sim[job].reason == "worker-1 was evicted [max_disruptions (1) used up]"


def test_the_timeout_counts_running_time_over_attempts_and_is_not_retried(sim):
    job = sim.submit(timeout="100s", max_restarts=5)
    sim.advance(60)
    sim.client.suspend(job)
    sim.advance(1000)
    sim.client.resume(job)
    sim.advance(39)
    assert sim[job].status == "running"
    sim.advance(1)
    assert (sim[job].status, sim[job].attempt) == ("failed", 2)
    assert "timeout of 1m40s" in sim[job].reason


def test_a_late_controller_does_not_call_a_failure_a_timeout(sim):
    job = sim.submit(timeout="1h")
    sim.cluster.exit(job, code=9)
    sim.cluster.clock.now += 7200
    sim.settle()
    assert sim[job].reason == "worker-0 exited with code 9"


def test_a_silent_gang_stalls_but_one_voice_is_enough(sim):
    job = sim.submit(replicas=2, stall_timeout="1m")
    sim.advance(50)
    sim.cluster.print(job, "worker-1", "step\n")
    sim.advance(59)
    assert sim[job].status == "running"
    sim.advance(1)
    assert sim[job].reason == "stalled: no replica printed anything for 1m"


def test_the_pending_timeout_says_what_was_lacking(sim):
    first, second = sim.submit(gpu=4, pending_timeout=10), sim.submit(gpu=2, pending_timeout=10)
    sim.advance(10)
    assert sim.statuses(first, second) == ["running", "failed"]
    assert "pending_timeout of 10s" in sim[second].reason
    assert "needs gpu 2, and 0 of 4 is free" in sim[second].reason


def test_quota_is_held_until_the_replicas_are_seen_gone(sim):
    sim.cluster.ignores_term = True
    first, second = sim.submit(gpu=4, grace_period=30), sim.submit(gpu=4)
    sim.client.stop(first, wait=False)
    sim.advance(29)
    assert sim.statuses(first, second) == ["terminating", "queued"]
    sim.cluster.unreachable = True
    sim.advance(1000)
    assert sim.statuses(first, second) == ["terminating", "queued"]
    assert "unreachable" in sim[first].reason
    sim.cluster.unreachable = False
    sim.settle()
    assert sim.statuses(first, second) == ["terminated", "running"]


def test_a_job_that_finished_just_before_its_stop_has_succeeded(sim):
    job = sim.submit()
    sim.cluster.exit(job)
    assert sim.client.stop(job).status == "succeeded"


def test_a_clean_exit_on_term_is_not_success(sim):
    sim.cluster.ignores_term = True
    job = sim.submit()
    sim.client.suspend(job, wait=False)
    sim.settle()
    sim.finish(job)
    assert sim[job].status == "suspended"


def test_stop_during_back_off_and_before_admission(sim):
    job, queued = sim.submit(gpu=4, max_restarts=1, restart_backoff="1h"), sim.submit(gpu=1)
    sim.finish(job, code=1)
    assert [sim.client.stop(one).status for one in (queued, job)] == ["terminated"] * 2
    assert (sim[job].attempt, sim[queued].attempt) == (1, 0)


def test_suspend_frees_quota_and_costs_no_restart(sim):
    first, second = sim.submit(gpu=4), sim.submit(gpu=4)
    sim.client.suspend(first)
    assert sim.statuses(first, second) == ["suspended", "running"]
    sim.client.resume(first)
    sim.finish(second)
    assert (sim[first].status, sim[first].attempt, sim[first].restarts) == ("running", 2, 0)
    with pytest.raises(OarlockError, match="has ended"):
        sim.client.suspend(second)


def test_update(simulate):
    sim = simulate("capacity = { gpu = 4 }\n[queues.small]\nmax = { gpu = 1 }\n[queues.other]")
    running, early, late = (
        sim.submit(gpu=4, labels={"a": "1"}),
        sim.submit(gpu=4),
        sim.submit(gpu=4),
    )
    sim.client.update(late, priority="high")
    assert (sim[late].place, sim[early].place) == (1, 2)
    with pytest.raises(InputError, match="can never fit"):
        sim.client.update(early, queue="small")
    assert sim.client.update(early, queue="other").queue == "other"
    with pytest.raises(OarlockError, match="only while a job waits"):
        sim.client.update(running, priority=1)
    sim.client.update(running, labels={"a": None, "b": "2"}, annotations={"note": "x"})
    sim.settle()
    assert sim.cluster.pods(running)[0].job.spec.labels == {"b": "2"}
    assert [job.id for job in sim.client.list(labels={"b": "2"})] == [running]


def test_finished_jobs_are_kept_unless_they_have_a_time_to_live(sim, simulate):
    kept, brief = sim.submit(), sim.submit(ttl="1h")
    sim.cluster.exit(kept)
    sim.finish(brief)
    sim.advance(3599)
    assert len(sim.client.list()) == 2
    sim.advance(10**8)
    assert [job.id for job in sim.client.list()] == [kept]

    sim = simulate('ttl = "1m"\n[runtimes.local]\ntype = "memory"')
    sim.finish(job := sim.submit())
    sim.advance(60)
    with pytest.raises(NotFoundError):
        sim[job]


def test_a_service_does_not_count_and_is_stopped_at_the_end(sim):
    roles = {"ps": {"command": "x", "service": True, "ports": ["rpc"]}, "w": {"command": "x"}}
    job = sim.submit(roles=roles)
    server, worker = (pod.spec for pod in sim.cluster.pods(job))
    assert [(e.replica, e.port) for e in worker.wait_for] == [("ps-0", server.ports["rpc"])]
    assert server.wait_for == ()
    sim.finish(job, "w-0")
    assert (sim[job].status, sim.size(job)) == ("succeeded", 0)


def test_a_passing_fault_is_retried_and_any_other_fails_the_start(sim):
    sim.cluster.fail("create_pods", UnavailableError("quota is full"), times=10**4)
    job = sim.submit(pending_timeout="1m")
    assert (sim[job].status, sim[job].reason) == ("pending", "quota is full")
    sim.advance(60)
    assert sim[job].reason.endswith("pending_timeout of 1m: quota is full")
    sim.cluster.fail("allot", KeyError("oops"))
    assert sim[sim.submit()].reason == "could not start: KeyError: 'oops'"


def test_list_pages_newest_first(sim):
    jobs = [sim.submit(name="same") for _ in range(5)]
    first = sim.client.list(limit=3)
    rest = sim.client.list(limit=3, before=first[-1].id)
    assert [job.id for job in first + rest] == jobs[::-1]
    assert sim["same"].id == jobs[-1]


@pytest.mark.parametrize(
    ("log", "code", "error"),
    [
        (" 50%|##" + CRASH.format("OSError: disk"), 1, "exited with code 1: OSError: disk"),
        (
            CRASH.format("Handled") + "1\n2\n3\n4\n",
            137,
            "code 137 (SIGKILL); its last output was: 1 | 2 | 3 | 4",
        ),
        (f"{'#' * 80}\n  1%\x1b[A{CRASH.format('KeyError')}", 1, "code 1: KeyError"),
        ("\x1b[31mred\x1b[0m\n 10%\r 20%", 2, "exited with code 2; its last output was: red | 20%"),
    ],
)
def test_the_error_is_read_as_a_terminal_would_show_it(sim, log, code, error):
    job = sim.submit()
    sim.cluster.print(job, "worker-0", log)
    sim.finish(job, code=code)
    assert sim[job].reason.endswith(error)


@pytest.mark.parametrize(("service_code", "status"), [(None, "succeeded"), (1, "failed")])
def test_a_lenient_success_rule_does_not_hide_a_failed_service(simulate, service_code, status):
    class Lenient(ReplicatedJob):
        framework = "lenient"

        def tolerates(self, job, failed, replicas):
            return failed.role == "w"

        def succeeded(self, job, replicas):
            return not any(replica.live for replica in replicas)

    sim = simulate("", [SimpleNamespace(oarlock_jobs=hookimpl(lambda: [Lenient]))])
    roles = {"ps": {"command": "x", "service": True}, "w": {"command": "x", "replicas": 2}}
    job = sim.submit(framework="lenient", roles=roles)
    sim.finish(job, "w-0")
    if service_code:
        sim.cluster.exit(job, "ps-0", service_code)
    sim.finish(job, "w-1", 1)
    assert sim[job].status == status


def test_a_replica_that_will_not_go_is_named_and_can_be_abandoned(sim):
    stuck, waiting = sim.submit(gpu=4), sim.submit(gpu=4)
    sim.cluster.runtime.stop_pods = lambda *_, **__: None
    sim.client.stop(stuck, wait=False)
    sim.settle()
    with pytest.raises(OarlockError, match="can still be reached"):
        sim.client.abandon(stuck)
    sim.advance(41)
    assert sim[stuck].reason.startswith("worker-0 was killed, but is not yet seen gone")
    sim.client.abandon(stuck)
    assert sim.statuses(stuck, waiting) == ["terminated", "running"]


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_crash_beside_a_machine_that_turns_out_lost_is_a_disruption(sim, max_restarts):
    sim.cluster.ignores_term = True
    job = sim.submit(replicas=2, max_restarts=max_restarts, restart_backoff=0, grace_period=600)
    sim.finish(job, "worker-0", 1)
    assert sim[job].reason.startswith("worker-0 exited with code 1")
    sim.cluster.evict(job, "worker-1")
    sim.advance(1)
    assert (sim[job].status, sim[job].attempt) == ("running", 2)
    assert sim.client.attempts(job)[0].reason.startswith("worker-1 was evicted [max_disruptions: 1")
    sim.cluster.ignores_term = False
    sim.finish(job, code=1)
    assert sim[job].status == ("running" if max_restarts else "failed")


@pytest.mark.parametrize("skew", [-3600, -3, 3, 3600])
def test_a_replica_that_ran_for_the_timeout_by_its_own_clock_has_timed_out(sim, skew):
    job = sim.submit(timeout=100, max_restarts=3)
    [pod] = sim.cluster.pods(job)
    began = sim.cluster.clock() + skew
    sim.advance(99)
    sim.cluster.exit(job, code=143)
    pod.state = replace(pod.state, started_at=began, finished_at=began + 100)
    sim.settle()
    assert sim[job].reason.startswith("timed out")
