"""Observers in a real controller, in a simulation, and under their conformance suite."""

import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from oarlock import InputError, Observer, hookimpl
from oarlock.testing import Simulation
from scratch import eventually

PLUGIN = """
import json, os, time, oarlock

class Where(oarlock.Options):
    file: str

class Mood(oarlock.Options):
    mood: str = ""

class Diary(oarlock.Observer):
    name, max_retries, calls = "diary", 1, 0
    options_model, job_options_model = Where, Mood

    def observe(self, event):
        self.calls += 1
        {before}
        with open(self.options.file, "a") as file:
            print(json.dumps([event.name, event.type, event.labels, event.options]), file=file)

oarlock_observers = oarlock.hookimpl(lambda: [Diary])
"""
STEPS = ["queued", "pending", "succeeded"]


def diary(oarlock, before):
    path = oarlock.folder / "diary"
    oarlock.configure(f'[options.diary]\nfile = "{path}"')

    def entries():
        eventually(lambda: not oarlock.processes())
        return [e for e in map(json.loads, path.read_text().splitlines()) if e[1] in STEPS]

    return oarlock.install("diary", PLUGIN.format(before=before)), entries


def test_the_controller_stays_until_a_slow_observer_has_had_every_event_once(oarlock):
    env, entries = diary(oarlock, "while not os.path.exists(self.options.file): time.sleep(0.01)")
    # With no time allowed for other work, only the observer can keep the controller.
    patch = "\nimport oarlock._controller.controller as c\nc._LINGER_SECONDS = 0\n"
    oarlock.write("site/diary.py", (oarlock.folder / "site/diary.py").read_text() + patch)
    job = 'ttl = 0\nlabels = { a = "b" }\noptions.diary.mood = "calm"\nroles.w.command = "true"'
    oarlock("run", oarlock.write("first.toml", job), env=env)
    oarlock("run", "--name", "second", "true", env=env)
    assert [info.name for info in oarlock.client.list()] == ["second"]
    oarlock.write("diary", "")
    assert entries() == [
        *(["first", step, {"a": "b"}, {"mood": "calm"}] for step in STEPS),
        *(["second", step, {}, {}] for step in STEPS),
    ]


def test_an_event_is_tried_again_and_in_the_end_skipped(oarlock):
    env, entries = diary(oarlock, "assert self.calls > 1 and event.type != 'pending', 'offline'")
    oarlock("run", "true", env=env)
    assert [entry[1] for entry in entries()] == ["queued", "succeeded"]
    log = (oarlock.home / "driver.log").read_text()
    assert (log.count("it will be tried again"), log.count("the event is skipped")) == (2, 1)


def test_one_that_lacks_a_required_option_is_not_tried_again(oarlock):
    oarlock("run", "true", env=oarlock.install("diary", PLUGIN.format(before="")))
    eventually(lambda: not oarlock.processes())
    log = (oarlock.home / "driver.log").read_text()
    assert "the event is skipped" in log
    assert "tried again" not in log


def test_the_hook_alone_has_options_too(oarlock):
    source = """
        import oarlock

        @oarlock.hookimpl
        def oarlock_job_event(event, options):
            with open(options["file"], "w") as file:
                print(event.name, event.type, file=file)
        """
    oarlock.configure(f'[options.hook]\nfile = "{oarlock.folder}/last"')
    oarlock("run", "true", env=oarlock.install("hook", source))
    eventually(lambda: not oarlock.processes())
    assert (oarlock.folder / "last").read_text() == "true succeeded\n"


# In a simulation

JOB = {"name": "train", "labels": {"a": "b"}, "roles": {"w": {"command": "x"}}}


@pytest.fixture
def simulate(oarlock):
    with contextlib.ExitStack() as stack:

        def make(observe, config="", **keywords):
            keys = {"name": "toy", "max_retries": 2, "observe": lambda _, event: observe(event)}
            toy = type("Toy", (Observer,), keys)
            plugin = SimpleNamespace(oarlock_observers=hookimpl(lambda: [toy]))
            simulation = Simulation(oarlock.home, config, [plugin], **keywords)
            return stack.enter_context(contextlib.closing(simulation))

        yield make


def test_a_simulation_delivers_each_event_once_when_it_settles(simulate):
    seen = []
    sim = simulate(seen.append)
    early = sim.client.submit(JOB).id
    sim.client.delete(early, wait=False)
    job = sim.client.submit({**JOB, "ttl": 0}).id
    assert seen == []
    sim.settle()
    sim.restart()
    sim.cluster.exit(job)
    sim.settle()
    types = {one: [event.type for event in seen if event.job == one] for one in (early, job)}
    assert types[early] == ["queued", "delete-requested", "terminated"]
    assert types[job] == ["queued", "pending", "running", "succeeded"]
    assert all((event.name, event.labels) == ("train", {"a": "b"}) for event in seen)
    assert (sim.client.list(), sim.errors) == ([], [])


@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_a_simulation_retries_by_its_own_clock(simulate, error):
    calls = []

    def observe(event):
        calls.append((sim.cluster.clock() - began, event.type))
        if event.type == "queued":
            raise error("offline")

    sim = simulate(observe)
    began, job = sim.cluster.clock(), sim.client.submit(JOB).id
    sim.settle()
    assert sim.client.status(job).status == "running"
    for _ in range(8):
        sim.advance(0.5)
    assert calls == [(0, "queued"), (1, "queued"), (3, "queued"), (3, "pending"), (3, "running")]
    assert ["offline" in str(error) for error in sim.errors] == [True] * 3


@pytest.mark.parametrize("asked", [[], ["diary"]])
def test_a_simulation_runs_an_installed_observer_only_if_asked(
    oarlock, simulate, monkeypatch, asked
):
    oarlock.install("diary", PLUGIN.format(before=""))
    monkeypatch.syspath_prepend(oarlock.folder / "site")
    path, seen = oarlock.folder / "diary", []
    sim = simulate(seen.append, f'[options.diary]\nfile = "{path}"', observers=asked)
    del sys.modules["diary"]
    sim.client.submit(JOB)
    sim.settle()
    assert (len(seen), path.exists()) == (3, bool(asked))


def test_a_simulation_refuses_an_unknown_observer(simulate):
    with pytest.raises(InputError, match="no observer named 'tyo' is installed"):
        simulate(print, observers=["tyo"])


# The conformance suite

SUITE = """
import threading
import pytest
from oarlock import JobStatus, Observer, Options
from oarlock.testing import ObserverConformance

class Required(Options):
    url: str

class Sound(Observer):
    name = "x"
    def __init__(self, options):
        super().__init__(options)
        self.seen = {}
    def observe(self, event):
        self.seen[event.id] = event.message

class Suite(ObserverConformance):
    installed = False
    test_an_entry_point_offers_it = test_discovery_imports_nothing_heavy = None
    @pytest.fixture
    def job_keys(self):
        return {"labels": {"team": "a"}, "options": {"x": {"channel": "b"}}}

class TestSound(Suite):
    plugin = Sound
"""
OBSERVE = "def observe(self, event): "
# By name: what is wrong with it, the check that must fail, and words of the advice.
BROKEN = {
    "Async": (f"async {OBSERVE}pass", "the_controller_can_call_it", "plain method"),
    "Generator": (f"{OBSERVE}yield", "the_controller_can_call_it", "plain method"),
    "Retries": ("max_retries = None", "the_controller_can_call_it", "whole number"),
    "Option": ("options_model = Required", "it_can_be_installed", "give each option a default"),
    "Statuses": (f"{OBSERVE}JobStatus(event.type)", "it_accepts_every", "ignore the others"),
    "Future": (f"{OBSERVE}assert len(event.type) < 20", "it_accepts_every", "new ones are added"),
    "Exits": (f"{OBSERVE}raise SystemExit(1)", "it_accepts_every", "raised SystemExit"),
    "Hangs": (f"{OBSERVE}threading.Event().wait()", "it_accepts_every", "a timeout"),
    "Label": (f"{OBSERVE}event.labels['team']", "it_accepts_any_job", "use defaults"),
    "JobOption": (f"{OBSERVE}event.options['channel']", "it_accepts_any_job", "use defaults"),
    "Empty": (f"{OBSERVE}event.message.splitlines()[0]", "it_accepts_any_job", "may be empty"),
    "Format": (f"{OBSERVE}event.message.format()", "it_accepts_any_job", "pass it on as data"),
    "Once": (
        f"{OBSERVE}assert self.seen.setdefault(event.id, mark := object()) is mark",
        "an_event_can_come_again",
        "accept an id that you know",
    ),
    "Memory": (
        f"{OBSERVE}self.seen[event.job] = event.type == 'queued' or self.seen[event.job]",
        "a_new_controller",
        "do not rely on memory",
    ),
}


def test_each_check_passes_a_sound_observer_and_fails_a_broken_one(oarlock):
    source = SUITE
    for name, (fault, _, _) in BROKEN.items():
        source += f"class {name}(Sound):\n    {fault}\n"
        source += f"class Test{name}(Suite):\n    plugin = {name}\n"
    source += "TestHangs.patience = 0.01\n"
    report, file = oarlock.folder / "report.xml", oarlock.write("test_them.py", source)
    command = [sys.executable, "-m", "pytest", "--tb=no", f"--junitxml={report}", file]
    subprocess.run(command, capture_output=True, timeout=120, check=False)
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.get("classname").rpartition(".Test")[2]
        message = "".join(child.get("message") for child in case)
        outcomes.setdefault(name, {})[case.get("name").removeprefix("test_")] = message
    assert set(outcomes["Sound"].values()) == {""}
    for name, (_, check, words) in BROKEN.items():
        [message] = [text for test, text in outcomes[name].items() if test.startswith(check)]
        assert words in message, name
    # Only the check of options is shared with the other suites, and is proved with them.
    checks = tuple(check for _, check, _ in BROKEN.values())
    assert [test for test in outcomes["Sound"] if not test.startswith(checks)] == [
        "its_options_refuse_unknown_keys_and_have_a_schema"
    ]
