"""What is sent and when, under a simulated clock. Apprise and the endpoints are real."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from endpoints import SECRET, notify_table
from oarlock import NotFoundError
from oarlock.testing import ObserverConformance, Simulation
from oarlock_notify._notifier import Notifier
from oarlock_notify._options import NotifyOptions
from oarlock_notify._sender import fit
from oarlock_notify._store import open_store
from oarlock_notify._text import Message
from scratch import eventually

EVERYTHING = ["failed", "succeeded", "started", "restarted", "stalled"]


def job(name, replicas=1, **keys):
    return {"name": name, "roles": {"worker": {"command": "true", "replicas": replicas}}, **keys}


def sweep(name, values, table=None, **keys):
    roles = {"worker": {"command": "echo {lr}"}}
    table = {"grid": {"lr": values}, **(table or {})}
    return {"name": name, "roles": roles, "sweep": table, "snapshot": False, **keys}


def drain(folder, step):
    """Until every message has left the outbox."""
    with contextlib.closing(open_store(folder)) as store:
        eventually(lambda: (step(), not store.select("outbox", ["id"]))[1])


@pytest.fixture
def hook(endpoint):
    return endpoint()


@pytest.fixture
def start(oarlock, hook):
    """Gives a simulation whose `sent()` has the new messages, by title."""
    with contextlib.ExitStack() as stack:

        def start(*others, **keys):
            config = notify_table(*others, hook.url, **keys)
            sim = Simulation(oarlock.home, config, observers=["notify"])
            stack.callback(sim.close)

            def sent():
                sim.advance(0.1)
                drain(oarlock.home / "plugins", sim.settle)
                found = {message["title"]: message["message"] for message in hook.messages}
                assert len(found) == len(hook.messages), hook.titles
                assert not sim.errors
                assert not (oarlock.home / "driver.log").exists(), "a real controller was started"
                hook.messages.clear()
                return found

            sim.sent = sent
            return sim

        yield start


class TestConformance(ObserverConformance):
    plugin = Notifier

    @pytest.fixture
    def make(self, hook):
        made = []

        def make():
            made.append(Notifier(NotifyOptions(urls=hook.url)))
            return made[-1]

        yield make
        for observer in made[::-1]:
            eventually(lambda observer=observer: observer.run_pending() is None)


def test_each_verdict_has_its_cause_and_the_lines_of_the_replica_to_blame(start):
    sim = start()
    jobs = [
        job("bad", 2),
        job("good"),
        job("next", after=["bad"]),
        job("stopped"),
        job("quiet", options={"notify": {"on": []}}),
        job("brief", ttl=0),
        job("own", options={"notify": {"on": "Started"}}),
    ]
    bad, good, _, stopped, quiet, brief, own = (one.id for one in sim.client.submit_all(jobs))
    sim.advance(125)
    sim.cluster.print(bad, "worker-0", "innocent\n")
    noise = "".join(f"line {n}\n" for n in range(100)) + "x" * 5000
    sim.cluster.print(bad, "worker-1", f"{noise}\n 5%\r100%\n\x1b[31mValueError: no\x07pe\x1b[0m\n")
    sim.cluster.print(good, "worker-0", "accuracy 0.9\n")
    for ending, replica, code in [(bad, "worker-1", 3), (brief, None, 4), (quiet, None, 1)]:
        sim.cluster.exit(ending, replica, code)
    sim.cluster.exit(good)
    sim.cluster.exit(own)
    sim.client.stop(stopped, wait=False)

    sent = sim.sent()
    assert sent.keys() == {
        *("bad failed", "good succeeded", "next terminated", "brief failed", "own started")
    }
    head, log = sent["bad failed"].split("\n\n")
    assert head.startswith(f"Job bad ({bad}) failed after 2m5s.\nCause: worker-1 exited with")
    assert log.split("\n") == [
        "Last lines of worker-1:",
        *(f"line {n}" for n in range(83, 100)),
        "x" * 237 + "...",
        "100%",
        "ValueError: no pe",
    ]
    assert sent["good succeeded"].endswith("Last lines of worker-0:\naccuracy 0.9")
    assert f"Cause: its dependency bad ({bad}) failed" in sent["next terminated"]
    with pytest.raises(NotFoundError):
        sim.client.status(brief)
    assert f"({brief}) failed after 2m5s.\nCause: worker-0 exited" in sent["brief failed"]
    assert "its log is gone" in sent["brief failed"]


def test_a_job_starts_once_and_tells_of_each_restart_and_stall(start):
    sim = start(on=EVERYTHING)
    train = sim.client.submit(job("train", max_restarts=2, stall_timeout="1h")).id
    assert [*sim.sent()] == ["train started"]
    sim.cluster.print(train, "worker-0", "first try\n")
    sim.cluster.exit(train, code=1)
    assert sim.sent()["train restarted"].endswith("first try")
    sim.restart()
    for title in ("train stalled and restarted", "train stalled and failed"):
        sim.advance(60)
        sim.advance(3601)
        assert [*sim.sent()] == [title]


def test_a_sweep_sends_one_summary_and_another_after_a_rerun(start):
    sim = start(on=EVERYTHING)
    points = sim.client.submit_all([sweep("tune", [*range(12)], max_restarts=1)])
    ids = [point.id for point in points]
    sim.settle()
    for _ in range(2):
        for point in ids[5:]:
            sim.cluster.print(point, "worker-0", "ValueError: diverged\n")
            sim.cluster.exit(point, code=1)
        sim.advance(60)
        sim.restart()
    assert sim.sent().keys() == {"Sweep tune started", "tune-5 restarted"}

    for point in ids[:5]:
        sim.cluster.exit(point)
    assert not sim.sent()  # more points may come
    sim.restart()
    sim.advance(3)
    [(title, body)] = sim.sent().items()
    assert title == "Sweep tune failed: 5 succeeded, 7 failed"
    assert f"tune-5 ({ids[5]}) failed with lr=5: worker-0 exited" in body
    assert body.endswith(
        f"... and 2 more\n\nLast lines of worker-0 in {ids[5]}:\nValueError: diverged"
    )

    again = sim.client.rerun(ids[5:])
    sim.advance(10)
    for point in again:
        sim.cluster.exit(point.id)
    sim.advance(3)
    assert [*sim.sent()] == ["Sweep tune succeeded: 12 succeeded"]
    sim.restart()
    sim.advance(1000)
    assert not sim.sent()


def test_a_summary_counts_points_that_are_gone_or_ended_unobserved(start, hook):
    sim = start()
    sim.configure("")
    early = sim.client.submit_all([sweep("early", [1, 2])])
    sim.settle()
    sim.cluster.exit(early[0].id, code=1)
    sim.settle()
    sim.configure(notify_table(hook.url))
    brief = sim.client.submit_all([sweep("brief", [1, 2, 3], {"max_parallel": 1}, ttl=0)])
    stopped = sim.client.submit_all([sweep("stopped", [1, 2])])
    sim.settle()
    for point in stopped:
        sim.client.stop(point.id, wait=False)
    sim.cluster.exit(early[1].id)
    sim.cluster.exit(brief[0].id, code=1)
    sim.advance(10)
    sim.cluster.exit(brief[1].id)
    sim.client.delete(brief[2].id, wait=False)
    sim.advance(10)

    sent = sim.sent()
    assert sent.keys() == {
        "Sweep early failed: 1 succeeded, 1 failed",
        title := "Sweep brief failed: 1 succeeded, 1 failed, 1 terminated",
    }
    assert f"brief-0 ({brief[0].id}) failed with lr=1: worker-0 exited" in sent[title]


def test_a_sweep_that_grows_waits_longer_for_more(start):
    sim, table = start(), {}

    def call(pause):
        [point] = sim.client.submit_all([sweep("calls", [1], table)])
        table["extends"] = point.point.sweep
        sim.settle()
        sim.cluster.exit(point.id)
        sim.advance(pause)
        return [*sim.sent()]

    assert call(1) == []
    assert call(5) == ["Sweep calls succeeded: 2 succeeded"]
    assert call(20) == call(20) == []
    assert call(31) == ["Sweep calls succeeded: 5 succeeded"]


def test_a_dead_address_is_retried_by_itself_and_its_backlog_is_given_up(
    start, hook, endpoint, caplog, oarlock
):
    dead = endpoint()
    dead.status = lambda message: 503
    sim = start(dead.url)

    def end(*names):
        jobs = sim.client.submit_all(map(job, names))
        for one in jobs:
            sim.settle()
            sim.cluster.exit(one.id)

    def logged(text, seconds=0):
        sim.advance(seconds)
        eventually(lambda: (sim.settle(), text in caplog.text)[1])
        assert SECRET not in caplog.text
        caplog.clear()

    end("a", "b", "c")
    logged("address 1: it answered with status 503; trying again in 1 s")
    logged("trying again in 2 s", 1)
    logged("gave up on 3 message(s), first 'a succeeded'", 600)
    assert [*sim.sent()] == ["a succeeded", "b succeeded", "c succeeded"]
    assert len(dead.tries) == 3

    # It is back, but refuses one message. That holds the next one up only for a while.
    dead.status = lambda message: 400 if message["title"] == "d succeeded" else 200
    end("d", "e")
    for pause in (1, 2, 4, 8):
        logged(f"status 400; trying again in {pause} s", pause // 2)
    assert dead.titles == ["e succeeded"]
    dead.status = lambda message: 200
    sim.restart()
    assert [*sim.sent()] == ["d succeeded", "e succeeded"]
    assert dead.titles == ["e succeeded", "d succeeded"]


def test_a_summary_survives_a_fault_as_it_is_written(start, monkeypatch):
    sim = start()
    [point] = sim.client.submit_all([sweep("tune", [1])])
    sim.settle()
    sim.cluster.exit(point.id)
    with monkeypatch.context() as patch:
        patch.setattr("oarlock.Client.sweep", lambda *_: 1 / 0)
        sim.advance(3)
    assert [type(error) for error in sim.errors] == [ZeroDivisionError]
    sim.errors.clear()
    sim.advance(1)
    assert [*sim.sent()] == ["Sweep tune succeeded: 1 succeeded"]


def test_a_log_stays_text_in_chat_services_and_fits_them(monkeypatch):
    """Their hosts are fixed, so the request is caught before it leaves."""
    import apprise
    import requests

    def send(session, request, **_):
        posts.append(json.loads(request.body))
        return SimpleNamespace(status_code=200, content=b"ok", text="ok", headers={})

    posts = []
    monkeypatch.setattr(requests.Session, "send", send)
    last = "<!channel> @everyone ``` *a* <b>"
    message = Message("failed", "a failed", "Why", "\n".join(["Log:", *["x" * 200] * 19, last]))
    for url in ("slack://T1/B2/C3", f"discord://{'1' * 18}/{'a' * 64}"):
        service = apprise.Apprise.instantiate(url)
        title, body = fit(message, service)
        assert service.notify(body=body, title=title, body_format="text")
    slack, discord = posts
    assert slack["mrkdwn"] is False
    assert slack["attachments"][0]["text"].endswith("&lt;!channel&gt; @everyone ``` *a* &lt;b&gt;")
    content = discord["content"]
    assert len(content) <= 2000
    assert content.count("```") == 2
    assert "@everyone" not in content
    assert content.replace("\u200b", "").endswith(f"{last}\n```")
