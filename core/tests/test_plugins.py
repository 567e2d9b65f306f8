import subprocess
import sys
import threading

import pytest

from oarlock import FrameworkVersion, OarlockError, ReplicatedJob
from oarlock._plugins.loader import Loader
from oarlock._plugins.registry import PluginInfo, Registry
from scratch import eventually

FRAMEWORK = """
import oarlock

class Toy(oarlock.ReplicatedJob):
    framework = "toy"
    roles = {"worker": oarlock.Role(ports=["rpc"])}

    def environment(self, replica, peers):
        return {"TOY_CHIEF": peers["worker"][0].address("rpc")}

@oarlock.hookimpl
def oarlock_jobs():
    return [Toy]
"""
BROKEN = {
    "bad-import": ("import nosuch", "ModuleNotFoundError: No module named 'nosuch'"),
    "exits": ("print('noise'); raise SystemExit(3)", "SystemExit: 3"),
    "misspelt": (FRAMEWORK.replace("_jobs", "_job"), "did you mean 'oarlock_jobs'"),
    "unmarked": (FRAMEWORK.replace("@oarlock.hookimpl", ""), "add @oarlock.hookimpl"),
    "argument": (FRAMEWORK.replace("jobs()", "jobs(host)"), "host"),
    "raises": (FRAMEWORK.replace("[Toy]", "1 / 0"), "ZeroDivisionError"),
    "instance": (FRAMEWORK.replace("[Toy]", "['toy']"), "return JobInterface subclasses"),
    "abstract": (FRAMEWORK.replace("ReplicatedJob", "JobInterface"), "does not implement delete"),
    "repeats": (FRAMEWORK.replace('"toy"', '"command"'), "'command' is already registered"),
    "half": (FRAMEWORK.replace('"toy"', '"half"').replace("[Toy]", "[Toy, 1]"), "returned 1"),
    "newer": (
        FRAMEWORK + "OARLOCK_API = 2",
        "needs plugin API 2, and this Oarlock has 1; upgrade Oarlock",
    ),
    "older": (FRAMEWORK + "OARLOCK_API = 0", "upgrade the plugin"),
    "model": (FRAMEWORK + "Toy.options_model = dict", "options_model must be a subclass"),
    "local": (FRAMEWORK, "already named 'local'"),
}


def test_broken_plugins_are_reported_and_disable_only_themselves(oarlock):
    for number, (name, (source, _)) in enumerate(BROKEN.items()):
        oarlock.install(name, source, f"broken{number}")
    env = oarlock.install("toy", FRAMEWORK)
    errors = {p["name"]: p["error"] for p in oarlock.json("plugins", env=env) if p["error"]}
    assert errors.keys() == BROKEN.keys()
    assert [name for name, (_, cause) in BROKEN.items() if cause not in errors[name]] == []
    assert (
        "127.0.0.1:" in oarlock("run", "-f", "toy", "--", "printenv", "TOY_CHIEF", env=env).stdout
    )
    oarlock("run", "--", "true", env=env)
    refusal = oarlock("run", "-f", "half", "--", "true", env=env, status=2).stderr
    assert all(word in refusal for word in ("installed: command", "toy", "oarlock plugins"))
    assert "bad-import" in oarlock("doctor", env=env, status=1).stdout


def test_threads_that_load_plugins_at_once_leave_stdout_as_it_was(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := sys.stdout)  # so that a failure is undone
    info = PluginInfo(name="slow", distribution="slow", version="1")
    second_began, first_ended = threading.Event(), threading.Event()

    def load_second():
        second_began.set()
        first_ended.wait()

    def load_first():
        second.start()
        second_began.wait(0.5)  # in vain, if they take turns

    second = threading.Thread(target=Loader().add, args=(info, load_second))
    Loader().add(info, load_first)
    first_ended.set()
    second.join()
    assert sys.stdout is stdout


def test_a_disabled_plugin_is_not_even_imported(oarlock):
    env = oarlock.install("toy", "open('imported', 'w')")
    oarlock.configure('[plugins]\ndisabled = ["toy"]')
    assert oarlock.json("plugins", env=env)[-1]["error"] == "disabled in the configuration"
    oarlock("--help", env=env)
    assert not (oarlock.folder / "imported").exists()


def test_a_running_controller_picks_up_a_new_plugin(oarlock):
    sleeper = oarlock.submit("--", "sleep", 600)
    oarlock.until(sleeper, "running")
    oarlock(
        "run", "-f", "toy", "--", "printenv", "TOY_CHIEF", env=oarlock.install("toy", FRAMEWORK)
    )
    assert oarlock.until(sleeper, "running").attempt == 1


def test_a_job_whose_framework_was_uninstalled_can_be_read_and_stopped(oarlock):
    env = oarlock.install("toy", FRAMEWORK)
    job = oarlock.submit("-f", "toy", "--", "sh", "-c", "echo up; sleep 600", env=env)
    eventually(lambda: oarlock.log(job))
    (oarlock.folder / "site/toy.py").unlink()
    [controller] = [
        process for process in oarlock.processes() if process.pid == oarlock.controller()
    ]
    controller.kill()
    assert oarlock.client.stop(job).status == "terminated"


def test_a_hung_framework_stalls_only_its_own_jobs(oarlock):
    # Only in the controller, whose working directory is the root.
    hang = "while os.getcwd() == '/' and not os.path.exists(GO): time.sleep(0.01)"
    source = FRAMEWORK.replace("        return {", f"        {hang}\n        return {{")
    go = oarlock.folder / "go"
    env = oarlock.install("toy", f"import os, time\nGO = {str(go)!r}\n{source}")
    job = oarlock.write("toy.toml", 'framework = "toy"\n[roles.worker]\ncommand = "true"')
    hung = oarlock.submit(*[job] * 6, env=env).split()
    oarlock("run", "--", "true", env=env)
    assert {oarlock.client.status(job).status for job in hung} == {"pending"}
    go.touch()
    oarlock("wait", *hung)


def test_plugins_add_commands_readers_and_observers(oarlock):
    source = f"""
        import click, oarlock

        class Script(oarlock.JobReader):
            name = "script"
            def read(self, source, warn):
                if source.text.startswith("#job"):
                    warn("comments are dropped")
                    return [{{"roles": {{"main": {{"command": source.text}}}}}}]

        @click.command()
        @click.pass_obj
        def count(client):
            print(len(client.list()))

        oarlock_readers = oarlock.hookimpl(lambda: [Script])
        oarlock_commands = oarlock.hookimpl(lambda: [count])

        @oarlock.hookimpl
        def oarlock_job_event(event):
            with open({str(oarlock.folder / "seen")!r}, "a") as seen:
                print(event.type, file=seen)
            raise RuntimeError("which harms nothing")
        """
    env = oarlock.install("extras", source)
    result = oarlock("run", oarlock.write("x.job", "#job\necho read"), env=env)
    assert (result.stdout, "x.job: comments are dropped" in result.stderr) == ("read\n", True)
    assert oarlock("count", env=env).stdout == "1\n"
    eventually(lambda: not oarlock.processes())
    seen = (oarlock.folder / "seen").read_text().split()
    assert seen == [event.type for event in oarlock.client.events("x")]


def test_the_registry_gets_lists_and_cleans_up_by_runtime_type():
    general, special = (type(name, (ReplicatedJob,), {"framework": "x"}) for name in "GS")
    kind, jobs = FrameworkVersion("x"), Registry().jobs
    jobs.register("*", kind, general)
    jobs.register("kubernetes", kind, special)
    assert (jobs.get("local", kind), jobs.list("kubernetes")) == (general, {kind: special})
    with pytest.raises(OarlockError, match="already registered"):
        jobs.register("*", kind, special)
    jobs.cleanup("kubernetes")
    assert jobs.get("kubernetes", kind) is general
    assert Registry().jobs.get("local", kind) is None


def test_local_commands_import_nothing_heavy(oarlock):
    command = [sys.executable, "-X", "importtime", "-m", "oarlock", "run", "--", "true"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in report.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"kubernetes", "urllib3", "torch", "paddle", "rich", "yaml", "psutil"}
