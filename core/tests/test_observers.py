"""Observers in a real controller."""

import json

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
