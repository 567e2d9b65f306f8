"""Queues, fairness, preemption and autoscaling, on the in-memory runtime."""

import pytest

from oarlock import InputError, OarlockError, Resources

TWO_QUEUES = "capacity = { gpu = 4, cpu = 8 }\n[queues.a]\n{a}\n[queues.b]\n{b}\n"


def two_queues(a="", b=""):
    return TWO_QUEUES.replace("{a}", a).replace("{b}", b)


def test_whole_gangs_by_priority_then_age(sim):
    holder = sim.submit(gpu=4)
    old, young, urgent = (sim.submit(gpu=1, replicas=3, priority=p) for p in (0, 0, "high"))
    assert sim[young].reason == (
        "place 3 in queue default: needs gpu 3, and 0 of 4 is free on runtime local"
    )
    for ending, starting in ((holder, urgent), (urgent, old), (old, young)):
        sim.finish(ending)
        assert [pod.job.id for pod in sim.cluster.pods()] == [starting] * 3


def test_a_queue_stays_within_its_max(simulate):
    sim = simulate(two_queues(a="max = { gpu = 2 }"))
    jobs = [sim.submit(gpu=1, queue="a") for _ in range(3)]
    assert sim.statuses(*jobs) == ["running", "running", "queued"]
    assert "0 of 2 is free under the max of queue a" in sim[jobs[2]].reason
    assert sim.statuses(sim.submit(gpu=2, queue="b")) == ["running"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpu": 3, "replicas": 2}, "needs gpu 6 in all, and runtime local has 4"),
        ({"gpu": 3, "queue": "a"}, "needs gpu 3 in all, and the max of queue a is 2"),
    ],
)
def test_a_job_that_can_never_fit_is_refused(simulate, keys, message):
    sim = simulate(two_queues(a="max = { gpu = 2 }"))
    with pytest.raises(InputError, match=message):
        sim.submit(**keys)
    assert sim.client.list() == []


def test_queues_share_by_dominant_resource(simulate):
    sim = simulate(two_queues())
    holder = sim.submit(gpu=4, cpu=8)
    for queue, gpu, cpu in (("a", 1, 1.25), ("b", 0, 2)):
        for _ in range(6):
            sim.submit(gpu=gpu, cpu=cpu, queue=queue)
    sim.finish(holder)
    used = {queue.name: queue.used for queue in sim.client.queues.list()}
    # They take turns in quarters of the machine; by age alone, a would have had four first.
    assert (used["a"].gpu, used["b"].cpu) == (3, 4)


def test_weights_tilt_the_shares(simulate):
    sim = simulate(two_queues(a="weight = 3"))
    holder = sim.submit(gpu=4)
    for queue in "bbbbaaaa":
        sim.submit(gpu=1, queue=queue)
    sim.finish(holder)
    assert [queue.used.gpu for queue in sim.client.queues.list()] == [3, 1, 0]


def test_small_jobs_backfill_but_cannot_starve_a_large_one(sim):
    small = [sim.submit(gpu=1)]
    large = sim.submit(gpu=4)
    small += [sim.submit(gpu=1) for _ in range(3)]
    assert sim.statuses(*small) == ["running"] * 4
    sim.finish(small.pop())
    late = sim.submit(gpu=1)
    assert f"kept for {large}" in sim[late].reason
    assert sim.statuses(sim.submit(cpu=8)) == ["running"], "a blocked GPU job holds up no CPU job"
    sim.restart()
    for job in small:
        sim.finish(job)
    assert sim.statuses(large, late) == ["running", "queued"]


def test_a_large_job_is_not_starved_by_two_resources_in_turn(sim):
    running = sim.submit(gpu=1)
    large = sim.submit(gpu=4, cpu=8)
    for turn in range(10):
        following = sim.submit(cpu=1) if turn % 2 == 0 else sim.submit(gpu=1)
        sim.finish(running)
        if sim[large].status == "running":
            return
        running = following
    pytest.fail("the large job never ran")


def test_preemption_is_off_by_default(sim):
    assert sim.statuses(sim.submit(gpu=4), sim.submit(gpu=4, priority=9)) == ["running", "queued"]


def test_preemption_evicts_the_fewest_gangs_with_grace_and_at_no_cost(simulate):
    sim = simulate(two_queues(a="preemption = true"))
    sim.cluster.ignores_term = True
    pair, one, another = (sim.submit(1, n, queue="a", grace_period=20) for n in (2, 1, 1))
    urgent = sim.submit(gpu=2, queue="a", priority=1)
    sim.advance(19)
    assert sim.statuses(pair, one, another, urgent) == [
        "terminating",
        "running",
        "running",
        "queued",
    ]
    rival = sim.submit(gpu=2, queue="b")
    sim.advance(1)
    assert sim.statuses(pair, urgent, rival) == ["queued", "running", "queued"]
    assert f"preempted by {urgent}" in sim[pair].reason
    sim.client.stop(rival)
    sim.finish(urgent)
    assert (sim[pair].status, sim[pair].attempt, sim[pair].restarts) == ("running", 2, 0)


def test_nothing_is_evicted_if_that_would_not_make_room(simulate):
    sim = simulate(two_queues(a="preemption = true"))
    jobs = [sim.submit(gpu=gpu, queue="a", priority=p) for gpu, p in ((2, 0), (2, 5), (3, 5))]
    assert sim.statuses(*jobs) == ["running", "running", "queued"]


def test_a_queue_reclaims_its_min_and_no_more(simulate):
    guarantee = "min = { gpu = 2 }\npreemption = true"
    sim = simulate(two_queues(a=guarantee, b=guarantee))
    borrowed = [sim.submit(gpu=1, queue="b", priority=9) for _ in range(4)]
    owed = [sim.submit(gpu=1, queue="a") for _ in range(3)]
    assert sim.statuses(*borrowed) == ["running", "running", "queued", "queued"]
    assert sim.statuses(*owed) == ["running", "running", "queued"]


def test_a_closing_queue_drains_and_one_in_use_stays(sim):
    queues = sim.client.queues
    queues.create("q", max={"gpu": 1})
    first, second = sim.submit(gpu=1, queue="q"), sim.submit(gpu=1, queue="q")
    assert queues.close("q").state == "closing"
    with pytest.raises(InputError, match="q is closed"):
        sim.submit(queue="q")
    with pytest.raises(OarlockError, match="in use: 1 running, 1 waiting"):
        queues.delete("q")
    with pytest.raises(OarlockError, match="is using gpu 1"):
        queues.update("q", max={"gpu": 0})
    sim.finish(first)
    sim.finish(second)
    assert queues.list()[1].state == "closed"
    queues.open("q")
    assert queues.update("q", max={"cpu": 2}).max == Resources(gpu=1, cpu=2)
    queues.delete("q")
    assert [event.type for event in sim.client.events() if not event.job][1:] == [
        f"queue-{change}" for change in ("created", "closed", "opened", "updated", "deleted")
    ]


def test_a_queue_that_leaves_the_configuration_drains_first(simulate):
    sim = simulate(two_queues(a="max = { gpu = 1 }"))
    with pytest.raises(InputError, match=r"defined in .*config\.toml"):
        sim.client.queues.delete("b")
    first, second = sim.submit(gpu=1, queue="a"), sim.submit(gpu=1, queue="a")
    sim.configure("capacity = { gpu = 4 }")
    assert [(q.name, q.state) for q in sim.client.queues.list()][:-1] == [("a", "closing")]
    sim.finish(first)
    sim.finish(second)
    assert [queue.name for queue in sim.client.queues.list()] == ["default"]


def test_a_job_that_no_longer_fits_says_so_and_blocks_nobody(sim):
    holder, large = sim.submit(gpu=1), sim.submit(gpu=4)
    sim.configure("capacity = { gpu = 2 }\n[scheduling]\nbackfill = 0")
    assert sim.statuses(holder, sim.submit(gpu=1)) == ["running"] * 2
    assert "runtime local has 2; it cannot start unless" in sim[large].reason


def test_an_elastic_job_starts_with_what_there_is(sim):
    assert sim.size(sim.submit(gpu=1, replicas=1, low=1, high=4)) == 1
    assert sim.size(sim.submit(gpu=1, replicas=4, low=2, high=8)) == 3


def test_the_autoscaler_grows_shrinks_and_rests(sim):
    job = sim.submit(gpu=1, low=1, high=4)
    sim.advance(29)
    assert sim.size(job) == 1
    sim.advance(1)
    assert sim.size(job) == 4
    waiter = sim.submit(gpu=2)
    assert (sim.size(job), sim[waiter].status) == (4, "queued"), "it is cooling down"
    sim.advance(30)
    assert (sim.size(job), sim[waiter].status) == (2, "running")
    hopeless = sim.submit(gpu=4)
    sim.finish(waiter)
    for _ in range(5):
        sim.advance(60)
    assert (sim.size(job), sim[job].attempt, sim[job].restarts) == (2, 3, 0)
    sim.client.stop(hopeless)
    sim.advance(1)
    assert sim.size(job) == 4


def test_the_least_fulfilled_job_grows_first(sim):
    ahead, behind = sim.submit(gpu=1, replicas=2, low=1, high=4), sim.submit(gpu=1, low=1, high=4)
    sim.advance(30)
    assert (sim.size(ahead), sim.size(behind), sim[ahead].attempt) == (2, 2, 1)


def test_scale_sets_a_target_that_outlasts_the_controller(sim):
    other, job = sim.submit(gpu=1), sim.submit(gpu=1, replicas=2, low=1, high=8)
    sim.client.scale(job, 4)
    sim.restart()
    sim.settle()
    assert sim[job].reason.startswith("at 3 of its target of 4: needs gpu 1, and 0 of 4 is free")
    sim.finish(other)
    sim.advance(30)
    assert sim.size(job) == 4
    sim.client.scale(job, 2)
    sim.advance(1000)
    assert sim.size(job) == 2
    for size, message in ((9, "outside the bounds"), (5, "can never fit")):
        with pytest.raises(InputError, match=message):
            sim.client.scale(job, size)
    with pytest.raises(InputError, match="not elastic"):
        sim.client.scale(other, 1)


def test_a_job_that_asks_for_nothing_grows_only_when_asked(sim):
    job = sim.submit(low=1, high=4)
    sim.advance(1000)
    assert sim.size(job) == 1
    sim.client.scale(job, 3)
    sim.settle()
    assert sim.size(job) == 3


def test_guarantees_on_different_resources_do_not_evict_each_other(simulate):
    sim = simulate(
        two_queues("min = { gpu = 4 }\npreemption = true", "min = { cpu = 8 }\npreemption = true")
    )
    first, second = sim.submit(gpu=4, cpu=2, queue="a"), sim.submit(gpu=1, cpu=8, queue="b")
    assert (sim.statuses(first, second), sim[first].attempt) == (["running", "queued"], 1)


def drain(sim, stream, until):
    """Finish the stream's jobs one by one. Returns how many it took for `until` to run."""
    for count, job in enumerate(stream):
        if sim[until].status == "running":
            return count
        sim.finish(job)
    pytest.fail(f"it never ran: {sim[until].reason}")


def test_another_queues_small_jobs_cannot_starve_a_large_one(simulate):
    sim = simulate(two_queues())
    sim.submit(gpu=1, queue="a")
    stream = [sim.submit(gpu=1, queue="b") for _ in range(15)]
    assert drain(sim, stream, until=sim.submit(gpu=3, queue="a")) <= 7


def test_a_min_that_no_job_asks_for_earns_no_turn(simulate):
    sim = simulate(two_queues(a="min = { gpu = 1, cpu = 1 }"))
    stream = [sim.submit(gpu=1, queue="a") for _ in range(8)]
    assert drain(sim, stream, until=sim.submit(gpu=1, queue="b")) == 1


def test_nobody_is_evicted_for_another_queues_reservation(simulate):
    sim = simulate(two_queues(a="preemption = true") + "[scheduling]\nbackfill = 0")
    low = [sim.submit(gpu=1, queue="a") for _ in range(4)]
    sim.submit(gpu=3, queue="b")
    urgent = sim.submit(gpu=1, queue="a", priority=1)
    assert sim.statuses(*low, urgent) == ["running", "running", "running", "queued", "running"]


def test_room_made_for_a_job_goes_to_a_more_urgent_one_of_its_queue(simulate):
    sim = simulate(two_queues(a="preemption = true"))
    sim.cluster.ignores_term = True
    jobs = [sim.submit(gpu=4, queue="a", priority=priority) for priority in (0, 1, 2)]
    sim.advance(10)
    assert [(sim[job].status, sim[job].attempt) for job in jobs[1:]] == [
        ("queued", 0),
        ("running", 1),
    ]


def test_an_elastic_job_is_not_shrunk_below_its_queues_min(simulate):
    sim = simulate(two_queues(a="min = { gpu = 3 }"))
    job = sim.submit(gpu=1, replicas=4, low=1, high=4, queue="a")
    large, small = sim.submit(gpu=2, queue="b"), sim.submit(gpu=1, queue="b")
    sim.advance(30)
    assert (sim.size(job), sim.statuses(large, small)) == (3, ["queued", "running"])


def test_a_scale_during_a_resize_is_not_lost(sim):
    sim.cluster.ignores_term = True
    job = sim.submit(replicas=4, low=2, high=4)
    for size in (2, 4):
        sim.client.scale(job, size)
        sim.settle()
    for _ in range(2):
        sim.advance(10)
    assert (sim[job].status, sim.size(job)) == ("running", 4)


def test_a_queue_can_move_to_another_runtime(simulate):
    config = '[runtimes.other]\ntype = "memory"\n[queues.q]\nruntime = "{}"'
    sim = simulate(config.format("local"))
    sim.configure(config.format("other"))
    assert sim[sim.submit(queue="q")].runtime == "other"


def test_a_limit_is_changed_or_removed_only_by_a_real_name(sim):
    sim.client.queues.create("q", max={"gpu": 1})
    assert sim.client.queues.update("q", max={"nvidia.com/gpu": 2}).max == Resources(gpu=2)
    with pytest.raises(InputError, match=r"max\.gpus: unknown resource"):
        sim.client.queues.update("q", max={"gpus": None})


# Each user's share


def test_a_user_stays_within_their_share_and_is_told_the_amounts(simulate):
    sim = simulate(two_queues(a="max_per_user = { gpu = 2, jobs = 3 }"))
    with pytest.raises(InputError, match="gpu 3 in all, and each user's share of queue a is 2"):
        sim.submit(gpu=3, queue="a")
    first, second, third = (sim.submit(gpu=1, queue="a", user="ana") for _ in range(3))
    assert sim[third].reason == (
        "place 1 in queue a: needs gpu 1, and 0 of 2 is free under ana's share of queue a"
    )
    others = [sim.submit(gpu=1, queue="a", user="bo"), sim.submit(gpu=1, queue="b", user="ana")]
    small, extra = (sim.submit(queue="a", user="ana") for _ in range(2))
    assert sim.statuses(first, second, *others, small) == ["running"] * 5
    assert sim[extra].reason.endswith(": ana runs 3 of 3 jobs under ana's share of queue a")
    sim.finish(first)
    assert sim.statuses(third, extra) == ["running", "queued"]
    with pytest.raises(InputError, match="each user's share of queue a is 2"):
        sim.client.update(sim.submit(gpu=3, suspend=True), queue="a")


def test_a_job_beyond_its_users_share_blocks_reserves_and_evicts_nothing(simulate):
    sim = simulate(two_queues(a="max_per_user = { gpu = 3 }\npreemption = true"))
    own = sim.submit(gpu=1, queue="a", user="ana")
    urgent = sim.submit(gpu=3, queue="a", user="ana", priority="high")
    for _ in range(6):  # more often than `backfill` would allow
        other = sim.submit(gpu=3, queue="a", user="bo")
        assert sim.statuses(own, urgent, other) == ["running", "queued", "running"]
        sim.finish(other)
    other = sim.submit(gpu=3, queue="a", user="bo")
    sim.finish(own)
    assert sim.statuses(urgent, other) == ["running", "queued"], "within its share, it may evict"


def test_nobody_is_evicted_for_more_than_a_users_share(simulate):
    sim = simulate(two_queues(a="preemption = true\nmax_per_user = { gpu = 2 }"))
    victims = [sim.submit(gpu=2, queue="a", user=user) for user in ("bo", "cy")]
    sim.cluster.ignores_term = True
    urgent = [sim.submit(gpu=2, queue="a", user="ana", priority=1) for _ in range(2)]
    assert sim.statuses(*victims) == ["running", "terminating"]
    sim.advance(40)
    assert sim.statuses(*victims, *urgent) == ["running", "queued", "running", "queued"]


def test_an_elastic_job_starts_grows_and_scales_within_its_users_share(simulate):
    sim = simulate(two_queues(a="max_per_user = { gpu = 3 }"))
    fixed = sim.submit(gpu=1, queue="a", user="ana")
    job = sim.submit(gpu=1, replicas=4, low=1, high=4, queue="a", user="ana")
    sim.advance(100)
    assert sim.size(job) == 2
    with pytest.raises(InputError, match="each user's share of queue a is 3"):
        sim.client.scale(job, 4)
    sim.client.scale(job, 3)
    sim.advance(100)
    assert sim[job].reason == (
        "at 2 of its target of 3: needs gpu 1, and 0 of 3 is free under ana's share of queue a"
    )
    sim.client.scale(job, None)
    sim.finish(fixed)
    sim.advance(100)
    assert sim.size(job) == 3


def test_later_settings_of_a_queue_are_stored_only_while_they_are_set(sim):
    def stored():
        store = sim.client._connection.host.store
        return store.query("SELECT record FROM queues WHERE name = 'q'")

    queues = sim.client.queues
    queues.create("q")
    plain = stored()
    queues.update("q", private=True, max_priority=0, max_per_user={"gpu": 1, "jobs": 2})
    kept = queues.update("q", weight=1, max_per_user={"gpu": None, "cpu": 1})
    assert (kept.private, kept.max_priority) == (True, 0)
    assert (kept.max_per_user, kept.max_jobs_per_user) == (Resources(cpu=1), 2)
    queues.update("q", private=False, max_priority=None, max_per_user={"cpu": None, "jobs": None})
    assert stored() == plain
