"""Jobs that wait for others, and sweeps' limits, on the in-memory runtime."""

import pytest

from oarlock import InputError, NotFoundError, OarlockError
from oarlock._host.admission import turns

ROLES = {"worker": {"command": "train {n}", "resources": {"gpu": 1}}}
TWO_RUNTIMES = 'capacity = { gpu = 4 }\n[runtimes.other]\ntype = "memory"\n'


def sweep(sim, size=3, name="tune", limit=None, **keys):
    table = {"grid": {"n": [*range(size)]}, "max_parallel": limit}
    job = {"name": name, "sweep": table, "roles": ROLES, "snapshot": False, **keys}
    ids = [point.id for point in sim.client.submit_all([job])]
    sim.settle()
    return ids


def test_a_waiting_job_names_its_dependency_holds_nothing_and_blocks_nobody(sim):
    first = sim.submit(1, name="prepare")
    waiting = sim.submit(4, after="prepare", priority="high", pending_timeout=10)
    assert sim[waiting].reason == f"waiting for prepare ({first}) to succeed"
    assert sim[waiting].after == (first,)
    for _ in range(6):  # more than may overtake a job that only lacks resources
        sim.finish(sim.submit(3))
    sim.advance(100)
    assert (sim[waiting].status, sim.client.queues.list()[0].used.gpu) == ("queued", 1)
    sim.finish(first)
    assert sim[waiting].status == "running"


def test_a_failure_ends_the_chain_and_after_any_goes_on(simulate):
    sim = simulate(TWO_RUNTIMES)
    first, slow = sim.submit(name="a"), sim.submit(name="slow")
    second = sim.submit(name="b", after=["slow", "a"], runtime="other")
    third, tidy = sim.submit(after="b"), sim.submit(after_any="b")
    sim.finish(first, code=1)
    assert sim.statuses(slow, tidy) == ["running"] * 2
    assert sim.statuses(second, third) == ["terminated"] * 2
    assert sim[second].reason == f"its dependency a ({first}) failed"
    assert sim[third].reason == f"its dependency b ({second}) was terminated"
    assert sim[sim.submit(after=first)].status == "terminated"


def test_a_dependency_outlives_its_ttl_and_a_deleted_one_is_no_success(sim):
    done, slow, doomed = sim.submit(ttl=0), sim.submit(), sim.submit(name="doomed")
    waiting, orphan = sim.submit(after=[done, slow]), sim.submit(after=doomed, suspend=True)
    sim.finish(done)
    sim.client.delete(doomed)
    sim.client.resume(orphan)
    sim.advance(5)
    assert sim[orphan].reason == f"its dependency doomed ({doomed}) was deleted"
    assert sim[done].status == "succeeded"
    sim.client.delete(done)
    sim.finish(slow)
    [warning] = sim[waiting].warnings
    assert warning == f"its dependency {done} was deleted, so its input may be empty"
    assert sim[waiting].status == "running"


@pytest.mark.parametrize(
    ("links", "words"),
    [
        ({"a": "b", "b": "c", "c": "a"}, "wait for each other, which is a cycle"),
        ({"a": "a"}, "a waits for itself"),
        ({"prepare": [], "b": "prepair"}, "did you mean 'prepare'"),
        ({"a": [], "a ": [], "b": "a"}, "2 of these jobs are named 'a'"),
    ],
)
def test_cycles_and_unknown_names_store_nothing(sim, links, words):
    jobs = [{"name": k.strip(), "after": after, "roles": ROLES} for k, after in links.items()]
    with pytest.raises(InputError, match=words):
        sim.client.submit_all(jobs)
    assert sim.client.list() == []


def test_a_name_means_the_same_submission_first_and_then_the_newest(sim):
    sim.finish(sim.submit(name="a"))
    jobs = [{"name": "b", "after": "a", "roles": ROLES}, {"name": "a", "roles": ROLES}]
    second, first = sim.client.submit_all(jobs)
    assert second.after == (first.id,)
    assert sim[sim.submit(name="b", after="b")].after == (second.id,)


def test_max_parallel_holds_and_its_waiting_points_block_nobody(sim):
    points = sweep(sim, 5, limit=2)
    assert sim.statuses(*points) == ["running"] * 2 + ["queued"] * 3
    assert sim[points[2]].reason.endswith("its sweep runs 2 at once, and its max_parallel is 2")
    assert sim[sim.submit(2)].status == "running"
    sim.client.update(points[4], priority="high")
    sim.finish(points[0], code=1)
    sim.restart()
    sim.settle()
    assert sim.statuses(*points) == ["failed", "running", "queued", "queued", "running"]
    [again] = sim.client.rerun([points[0]])
    sim.settle()
    assert sim.client.sweep("tune").counts == {"queued": 3, "running": 2}
    assert [job.id for job in sim.client.jobs("tune")] == [again.id, *points[1:]]


def test_a_job_after_a_sweep_waits_for_reruns_and_counts_deleted_points(sim):
    first, second = sweep(sim, 2)
    last = sim.submit(after="tune")
    sim.finish(first, code=1)
    with pytest.raises(InputError, match="which is a cycle"):
        sim.client.rerun([first], after=[last])
    [again] = sim.client.rerun([first])
    with pytest.raises(InputError, match="has been rerun already"):
        sim.client.rerun([first])
    with pytest.raises(InputError, match="is still running"):
        sim.client.rerun([second])
    sim.finish(second)
    assert sim[last].status == "queued"
    sim.finish(again.id)
    assert sim[last].status == "running"
    with pytest.raises(OarlockError, match=f"{last} needs the outputs"):
        sim.client.delete(second)
    sim.finish(last)
    sim.client.delete(second)
    assert sim[sim.submit(after="tune")].reason.endswith("1 of its points were deleted")
    assert any("it will never run" in warning for warning in sim.warnings)


def test_a_failed_point_counts_after_its_ttl_and_its_deletion(sim):
    first, second = sweep(sim, 2, ttl=1)
    sim.finish(first, code=1)
    sim.advance(5)
    assert sim[first].status == "failed"
    sim.client.delete(first)
    sim.finish(second)
    info = sim.client.sweep("tune")
    assert (info.status, info.counts, info.deleted) == ("failed", {"succeeded": 1}, {"failed": 1})


def test_a_sweep_is_an_input_as_it_was_when_the_last_dependency_was_met(sim):
    [point], gate = sweep(sim, 1), sim.submit(1)
    last = sim.submit(4, after=["tune", gate])
    sim.finish(point)
    [second] = sim.client.rerun([point])
    sim.finish(gate)
    assert sim[last].reason.startswith("waiting for the sweep tune")
    other = sim.submit(1)
    sim.finish(second.id)
    sim.client.rerun([second.id], suspend=True)
    sim.finish(other)
    [(job, status)] = sim.cluster.pods(last)[0].job.dependencies[0].jobs()
    assert (job.id, status) == (second.id, "succeeded")


def test_with_many_jobs_admission_follows_events_and_misses_nothing(sim, monkeypatch):
    monkeypatch.setattr(turns, "_MANY_JOBS", 0)
    monkeypatch.setattr(turns, "_MAX_COMPETING", 2)
    points, last = sweep(sim, 8), sim.submit(after_any="tune")
    assert sim.statuses(*points) == ["running"] * 4 + ["queued"] * 4
    sim.client.delete(points[4])
    sim.client.suspend(points[5])
    sim.client.update(points[7], priority=1)
    sim.finish(points[0])
    assert sim.statuses(*points[5:]) == ["suspended", "queued", "running"]
    sim.client.resume(points[5])
    for point in (*points[1:4], *points[5:]):
        sim.finish(point)
    assert sim[last].status == "running"


def test_a_name_means_its_newest_sweep_or_job(sim):
    old = sim.submit(name="tune")
    older, newer = sweep(sim, 2), sweep(sim, 1)
    assert [job.id for job in sim.client.jobs("tune")] == newer
    assert [job.id for job in sim.client.jobs(sim[older[0]].point.sweep)] == older
    with pytest.raises(NotFoundError, match="is a sweep"):
        sim.client.wait("tune")
    newest = sim.submit(name="tune")
    assert [job.id for job in sim.client.jobs("tune")] == [newest]
    assert [job.id for job in sim.client.list(sweep="")] == [newest, old]


def test_a_sweep_can_grow_within_its_limit_or_be_rerun_under_a_new_name(sim):
    [first] = sweep(sim, 1, limit=2)
    table = {"grid": {"n": [7, 8]}, "extends": sim[first].point.sweep}
    added = sim.client.submit_all([{"sweep": table, "roles": ROLES, "snapshot": False}])
    sim.settle()
    assert [job.name for job in added] == ["tune-1", "tune-2"]
    info = sim.client.sweep("tune")
    assert (info.size, info.counts) == (3, {"running": 2, "queued": 1})
    ids = [sim.client.stop(job.id).id for job in sim.client.jobs("tune")]
    again = sim.client.rerun(ids, name="again", sweep={"max_parallel": "1"}, arguments=["{n}"])
    assert (again[2].labels, again[2].commands) == ({"sweep": "again"}, {"worker": "train 8 '8'"})
    with pytest.raises(NotFoundError, match="absent is not one of your sweeps"):
        sim.client.submit_all([{"sweep": {**table, "extends": "absent"}, "roles": ROLES}])
    sim.settle()
    assert [job.name for job in again] == ["again-0", "again-1", "again-2"]
    assert [(one.size, one.counts) for one in sim.client.sweeps()] == [
        (3, {"running": 1, "queued": 2}),
        (3, {"terminated": 3}),
    ]


def test_a_rerun_follows_a_dependency_that_was_rerun(sim):
    first = sim.submit(name="a")
    second = sim.submit(name="b", after=first)
    sim.finish(first, code=1)
    new_first, new_second = sim.client.rerun([first, second])
    assert new_second.after == (new_first.id,)
    sim.settle()
    sim.finish(new_first.id)
    sim.submit(name="a")
    assert sim.client.rerun([new_second.id])[0].after == (new_first.id,)
    sim.client.delete(new_first.id)
    with pytest.raises(InputError, match="which is gone"):
        sim.client.rerun([new_second.id])


def test_a_runtime_that_holds_jobs_gets_them_at_once_unless_a_limit_applies(simulate):
    sim = simulate("[queues.narrow]\nmax = { jobs = 9 }")
    sim.cluster.runtime.capabilities = ("dependencies",)
    sim.cluster.runtime.max_submitted = lambda _: 3
    first, points = sim.submit(name="a"), sweep(sim, 4, limit=1, after="a")
    assert sim.statuses(*points) == ["pending"] * 3 + ["queued"]
    assert sim[points[0]].reason == f"waiting for a ({first}) to succeed"
    assert any("it takes 3 points at once" in warning for warning in sim.warnings)
    job = sim.cluster.pods(points[0])[0].job
    [dependency] = job.dependencies
    assert (job.max_parallel, dependency.met, dependency.jobs()[0][0].id) == (1, False, first)
    held = sim.submit(after="a", queue="narrow")
    assert sim[held].status == "queued"
    assert any("keep a laptop open: queue narrow has a max" in said for said in sim.warnings)
    sim.finish(first, code=1)
    assert (set(sim.statuses(*points, held)), sim.cluster.pods()) == ({"terminated"}, [])


def test_max_parallel_holds_when_a_runtime_has_only_some_of_the_points(simulate):
    sim = simulate("[queues.narrow]\nmax = { jobs = 9 }")
    sim.cluster.runtime.capabilities = ("dependencies",)
    sim.cluster.runtime.max_submitted = lambda _: 9
    [first] = sweep(sim, 1, limit=1, queue="narrow")
    table = {"grid": {"n": [7]}, "extends": sim[first].point.sweep}
    [second] = sim.client.submit_all([{"sweep": table, "roles": ROLES, "snapshot": False}])
    sim.settle()
    assert sim.statuses(first, second.id) == ["running", "queued"]
    sim.finish(first)
    assert sim[second.id].status == "running"


def test_a_job_whose_outputs_are_lost_has_not_succeeded(sim):
    with pytest.raises(InputError, match="a memory runtime cannot keep them"):
        sim.submit(outputs="out")

    def keep_outputs(runtime, job):
        raise OarlockError("they are over the limit")

    sim.cluster.runtime.keep_outputs = keep_outputs
    job = sim.submit()
    waiting = sim.submit(after=job)
    sim.finish(job)
    assert sim[job].reason == "its outputs were not kept: they are over the limit"
    assert sim.statuses(job, waiting) == ["failed", "terminated"]


def test_a_job_that_will_wait_without_a_snapshot_says_so_once(sim):
    def notes(*jobs):
        sim.warnings.clear()
        sim.client.submit_all([{"roles": ROLES, **job} for job in jobs])
        sim.settle()
        return sum("without a snapshot" in warning for warning in sim.warnings)

    assert notes({"name": "a"}, {}) == 0
    assert notes({"after": "a"}) == 1
    assert notes({}, {}, {}, {}) == 1
    assert notes({}) == 1
