import threading
from types import SimpleNamespace

import pytest

from oarlock import InputError, Options, Policy, Refusal, hookimpl
from oarlock._contracts.gang import NoGang


@pytest.fixture
def under(simulate):
    def make(policy, options=""):
        policy.name = "rule"
        config = f"""capacity = {{ gpu = 4 }}
            [scheduling]\npolicy_timeout = "{getattr(policy, "timeout", "1m")}"
            [queues.a]\npreemption = true\nmin = {{ gpu = 2 }}
            [policies.rule]\n{options}"""
        return simulate(config, [SimpleNamespace(oarlock_policies=hookimpl(lambda: [policy]))])

    return make


def test_a_session_brackets_the_verbs_and_sees_each_admission(under):
    calls = []

    class CapOptions(Options):
        most: int

    class Cap(Policy):
        options_model = CapOptions

        def on_session_open(self, session):
            calls.append("open")

        def queue_overused(self, queue):
            calls.append("overused")
            return queue.used.gpu >= self.options.most

        def on_session_close(self):
            calls.append("close")

    sim = under(Cap, "most = 2")
    job = {"roles": {"worker": {"command": "x", "resources": {"gpu": 1}}}}
    jobs = [info.id for info in sim.client.submit_all([job] * 3)]
    sim.settle()
    assert calls[:5] == ["open", "overused", "overused", "overused", "close"]
    assert sim.statuses(*jobs) == ["running", "running", "queued"]
    assert "policy rule: queue default is overused" in sim[jobs[2]].reason
    with pytest.raises(InputError, match=r"policies\.rule\.mots: unknown key"):
        under(Cap, "mots = 2")


@pytest.mark.parametrize("verb", ["job_enqueueable", "job_ready"])
def test_a_refusal_holds_only_that_job(under, verb):
    def answer(self, job):
        return None if "team" in job.labels else Refusal("add a team label")

    sim = under(type("Labelled", (Policy,), {verb: answer}))
    held, free = sim.submit(gpu=4), sim.submit(gpu=1, labels={"team": "x"})
    assert sim.statuses(held, free) == ["queued", "running"]
    assert "policy rule: add a team label" in sim[held].reason
    sim.client.update(held, labels={"team": "y"})
    sim.finish(free)
    assert sim.statuses(held) == ["running"]


@pytest.mark.parametrize(("verb", "queue"), [("preemptable", "a"), ("reclaimable", "default")])
def test_a_gang_is_spared_if_any_of_its_tasks_is(under, verb, queue):
    def answer(self, evictor, evictees):
        return [task for task in evictees if not (task.labels and task.name == "worker-1")]

    sim = under(type("Spare", (Policy,), {verb: answer}))
    plain = sim.submit(1, 2, queue=queue)
    precious = sim.submit(1, 2, queue=queue, labels={"keep": "yes"})
    urgent = sim.submit(gpu=2, queue="a", priority=1)
    assert sim.statuses(plain, precious, urgent) == ["queued", "running", "running"]


@pytest.mark.parametrize(
    "verb", ["on_session_open", "job_enqueueable", "queue_overused", "job_ready"]
)
def test_a_policy_that_raises_is_named_and_asked_again(under, verb):
    faults = [ZeroDivisionError("boom")]

    def answer(self, view):
        if faults:
            raise faults[0]

    sim = under(type("Broken", (Policy,), {verb: answer}))
    job = sim.submit()
    assert f"policy rule failed in {verb}: ZeroDivisionError: boom" in sim[job].reason
    faults.clear()
    sim.settle()
    assert sim.statuses(job) == ["running"]


def test_a_policy_that_raises_evicts_nobody(under):
    sim = under(type("Broken", (Policy,), {"preemptable": lambda *_: 1 / 0}))
    low, high = sim.submit(gpu=4, queue="a"), sim.submit(gpu=4, queue="a", priority=1)
    assert sim.statuses(low, high) == ["running", "queued"]
    assert "policy rule failed in preemptable" in sim[high].reason


def test_a_policy_that_hangs_is_left_behind(under):
    release = threading.Event()
    sim = under(
        type("Hung", (Policy,), {"timeout": "50ms", "job_ready": lambda *_: release.wait()})
    )
    try:
        assert "policy rule did not answer within 50ms" in sim[sim.submit()].reason
    finally:
        release.set()


def test_room_is_made_only_for_a_job_that_is_ready(under):
    refusals = [Refusal("not yet")]
    answer = {"job_ready": lambda _, job: refusals[0] if refusals and job.priority else None}
    sim = under(type("Gate", (Policy,), answer))
    high = sim.submit(gpu=4, queue="a", priority=1)
    low = sim.submit(gpu=1, queue="a")
    assert sim.statuses(high, low) == ["queued", "running"]
    refusals.clear()
    sim.settle()
    assert sim.statuses(high, low) == ["running", "queued"]


@pytest.mark.parametrize("name", ["gpu-kap", "nosuch"])
def test_a_misspelt_policy_is_an_error_even_while_a_plugin_is_disabled(oarlock, name):
    oarlock.configure(f'[plugins]\ndisabled = ["paddle"]\n[policies.{name}]')
    assert f"no policy named '{name}'" in oarlock("run", "true", status=2).stderr


def test_history_from_a_scheduler_that_keeps_none_is_one_sentence(simulate):
    seer = type("Seer", (NoGang,), {"name": "seer", "forecast": lambda *_: []})
    plugin = SimpleNamespace(oarlock_gang_schedulers=hookimpl(lambda: [seer]))
    with pytest.raises(InputError, match="seer keeps no history"):
        simulate('gang_scheduler = "seer"', [plugin]).client.history()
