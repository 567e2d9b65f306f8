"""What lists find, and what they say of running times and of held resources."""

import pytest

from oarlock import NotFoundError, Resources
from oarlock._host.store import removed


def stored(sim, name, **keys):
    job = {"name": name, "suspend": True, "roles": {"worker": {"command": "train"}}, **keys}
    return sim.client.submit_all([job])


def sweep(sim, name, size, **keys):
    roles = {"worker": {"command": "train {n}"}}
    return stored(sim, name, roles=roles, sweep={"grid": {"n": [*range(size)]}}, **keys)


def names(sim, **filters):
    return [job.name for job in sim.client.list(**filters)]


def rows(sim, size, *, deleting=False, **filters):
    """Every page's names. A point that stands for its sweep has the sweep's, in brackets."""
    found, before = [], None
    while page := sim.client.list(limit=size, before=before, **filters):
        for job in page:
            folded = filters.get("fold") and job.point and job.name != filters.get("search")
            found.append(f"[{job.name.rpartition('-')[0]}]" if folded else job.name)
        before = page[-1].id
        if deleting:
            sim.client.delete(before)
        assert len(found) < 100
    return found


def test_labels_match_by_key_and_users_and_searches_in_any_case(sim):
    sim.submit(name="Été", user="Zoë", labels={"team": "vision"})
    sim.submit(name="Straße", user="pat", labels={"team": ""})
    sim.submit(name="other", user="Pat", labels={"teams": "x"})
    assert names(sim, labels={"team": None}) == ["Straße", "Été"]
    assert names(sim, labels={"team": ""}) == ["Straße"]
    for word in ("é", "É", "ÉTÉ", "e\N{COMBINING ACUTE ACCENT}"):
        assert names(sim, search=word) == ["Été"]
    assert names(sim, search="STRASSE") == ["Straße"]
    assert names(sim, user="ZOË") == ["Été"]
    assert names(sim, user="PAT") == ["other", "Straße"]
    assert (names(sim, user="pat"), names(sim, user="Pat")) == (["Straße"], ["other"])


@pytest.mark.parametrize("deleting", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 50])
def test_exact_matches_come_first_and_no_page_skips_or_repeats(sim, size, deleting):
    for name in ("fît", "fît-a", "FÎT", "refît", "other", "fît", "fît-b"):
        stored(sim, name)
    found = rows(sim, size, search="fît", deleting=deleting)
    assert found == ["fît", "FÎT", "fît", "fît-b", "refît", "fît-a"]


def test_only_the_latest_removals_are_remembered(sim, monkeypatch):
    monkeypatch.setattr(removed, "MAX_REMEMBERED", 2)
    jobs = [stored(sim, f"j{n}")[0].id for n in range(4)]
    for job in jobs[1:]:
        sim.client.delete(job)
    assert names(sim, before=jobs[2]) == ["j0"]
    with pytest.raises(NotFoundError):
        sim.client.list(before=jobs[1])


@pytest.mark.parametrize("size", [1, 2, 50])
def test_a_sweep_is_folded_into_one_row_under_every_filter(sim, size):
    stored(sim, "first")
    tune = sweep(sim, "tune", 12, suspend=False, labels={"kind": "grid"})
    stored(sim, "tune-up", labels={"kind": "one"})
    single = sweep(sim, "tune-more", 1)
    stored(sim, "last")
    sim.settle()
    sim.finish(tune[3].id, code=1)

    def folded(**filters):
        return rows(sim, size, fold=True, **filters)

    everything = ["last", "[tune-more]", "tune-up", "[tune]", "first"]
    assert folded() == everything
    assert folded(statuses=["failed"]) == folded(labels={"kind": "grid"}) == ["[tune]"]
    assert folded(statuses=["suspended"]) == ["last", "[tune-more]", "tune-up", "first"]
    assert folded(labels={"kind": None}) == ["tune-up", "[tune]"]
    assert folded(search="TUNE") == ["[tune]", "[tune-more]", "tune-up"]
    assert folded(search="tune-1") == ["tune-1", "[tune]"]
    assert folded(search="tune-11") == ["tune-11"]
    assert folded(search=single[0].point.sweep) == ["[tune-more]"]
    assert len(sim.client.list(fold=True, sweep=tune[0].point.sweep)) == 12

    sim.client.rerun([tune[3].id])
    assert (folded(), folded(statuses=["failed"])) == (everything, [])
    assert folded(deleting=True) == everything


def test_jobs_are_found_by_what_they_come_after(sim):
    (first,), points = stored(sim, "first"), sweep(sim, "tune", 2)
    stored(sim, "both", after=["first"], after_any=["tune"])
    stored(sim, "one", after=["tune"], annotations={"about": first.id})
    assert names(sim, after=first.id) == ["both"]
    assert names(sim, after=points[0].point.sweep) == ["one", "both"]


def test_a_duration_counts_only_running_time(sim):
    holder, job = sim.submit(gpu=4), sim.submit(gpu=1, max_restarts=1, restart_backoff=100)
    sim.advance(1000)
    assert sim[job].ran_for is None
    sim.finish(holder)
    sim.advance(10)
    assert (sim[holder].ran_for, sim[job].ran_for) == (1000, 10)
    sim.client.suspend(job)
    sim.advance(500)
    assert sim[job].ran_for == 10
    sim.client.resume(job)
    sim.advance(5)
    sim.finish(job, code=1)
    sim.advance(50)
    assert (sim[job].status, sim[job].ran_for) == ("restarting", 15)
    sim.advance(50)
    sim.advance(2)
    sim.client.suspend(job)
    sim.advance(500)
    sim.client.stop(job)
    sim.advance(500)
    assert sim[job].ran_for == 17


def test_holders_are_the_jobs_under_the_limit_that_is_reached(simulate):
    sim = simulate(
        """capacity = { gpu = 4, cpu = 100 }
        [queues.narrow]
        max = { cpu = 2 }
        [queues.few]
        max = { jobs = 1 }
        [queues.fair]
        max_per_user = { cpu = 1 }
        """
    )
    small, large, _ = sim.submit(gpu=1), sim.submit(gpu=3), sim.submit(cpu=5)
    narrow, few = sim.submit(cpu=2, queue="narrow"), sim.submit(queue="few")
    ana, _ = (sim.submit(cpu=1, queue="fair", user=user) for user in ("ana", "bo"))
    waiting = {
        sim.submit(cpu=1, queue="narrow"): (narrow,),
        sim.submit(queue="few"): (few,),
        sim.submit(cpu=1, queue="fair", user="ana"): (ana,),
        sim.submit(gpu=2, cpu=1, after=[few]): (),
        sim.submit(gpu=2, cpu=1): (large, small),
    }
    assert {job: sim[job].holders for job in waiting} == waiting
    assert {job.id: job.holders for job in sim.client.list(statuses=["queued"])} == waiting
    assert sim[large].holders == ()


def test_at_most_ten_holders_are_named(sim):
    *small, large = [sim.submit(cpu=cpu) for cpu in [0.5] * 12 + [2]]
    assert sim[sim.submit(cpu=1)].holders == (large, *small[:9])


def test_a_node_shows_what_is_held_during_a_restarts_pause(sim):
    job = sim.submit(gpu=1, replicas=3, max_restarts=1, restart_backoff=60)
    waiting = sim.submit(gpu=2)
    sim.finish(job, code=1)
    (node,) = sim.client.nodes().nodes
    assert (node.idle.gpu, node.pending.gpu, node.held_for) == (1, 3, {job: Resources(gpu=3)})
    assert ("1 of 4 is free" in sim[waiting].reason, sim[waiting].holders) == (True, (job,))
    sim.advance(60)
    (node,) = sim.client.nodes().nodes
    assert (node.idle.gpu, node.pending.gpu, node.held_for) == (1, 0, {})
