"""The released commit itself, from git's history, beside today's code."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

import oarlock as api
from oarlock_server._tokens import Tokens
from release import RELEASE, runs_the_release
from scratch import ROOT, eventually
from serving import Server

pytestmark = [pytest.mark.slow, runs_the_release]


@pytest.fixture(scope="session")
def released_path(tmp_path_factory):
    """A PYTHONPATH under which `oarlock` is the release, with the dependencies of this Python."""
    root = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE])
    subprocess.run(["tar", "-x", "-C", root], input=archive, check=True)
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    info = root / "core/src/oarlock-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: oarlock\nVersion: 0.1.0\n")
    entries = (
        f"{name} = {module}\n" for name, module in project["entry-points"]["oarlock"].items()
    )
    (info / "entry_points.txt").write_text(f"[oarlock]\n{''.join(entries)}")
    return os.pathsep.join(map(str, [root / "core/src", *root.glob("plugins/*/src")]))


@pytest.fixture
def released(oarlock, released_path):
    def run(*args, env=None, **options):
        return oarlock(*args, env={**(env or {}), "PYTHONPATH": released_path}, **options)

    assert "--interactive" not in run("run", "--help").stdout
    return run


def test_today_takes_over_the_releases_running_jobs(oarlock, released):
    done = released("submit", "--", "echo", "done").stdout.strip()
    running = released("submit", "--", "sh", "-c", "echo up; exec sleep 600").stdout.strip()
    eventually(lambda: oarlock.log(running))
    assert "run -i" in oarlock("run", "bash").stderr, "the released controller has given way"
    assert (oarlock.client.wait(done).status, oarlock.log(done)) == ("succeeded", "done\n")
    info = oarlock.client.status(running)
    assert (info.status, info.attempt) == ("running", 1)
    assert oarlock.client.stop(running).replicas[0].signal == "SIGTERM"


def test_the_release_reads_and_runs_what_today_stores(oarlock, released):
    oarlock("queue", "create", "capped", "--max", "jobs=2")
    queues = oarlock.client.queues
    queues.update("capped", private=True, max_per_user={"jobs": 1}, max_priority=1)
    queues.update("capped", private=False, max_per_user={"jobs": None}, max_priority=None)
    oarlock("run", "--queue", "capped", "-i", "true")
    oarlock("run", "bash")
    job = oarlock.submit(oarlock.write("j.toml", 'suspend = true\n[roles.w]\ncommand = "echo hi"'))
    eventually(lambda: not oarlock.processes())
    assert len(json.loads(released("list", "--json").stdout)) == 3
    assert "capped" in released("queue", "list").stdout
    released("resume", job)
    released("wait", job)
    assert oarlock.log(job) == "hi\n"


def test_the_controller_never_moves_to_the_release_but_borrows_its_plugins(oarlock, released_path):
    oarlock("queue", "create", "one", "--max", "jobs=1")
    first, second = (oarlock.submit("--queue", "one", "sleep", 600) for _ in range(2))
    oarlock.until(first, "running")
    source = """
        import oarlock
        toy = type("Toy", (oarlock.ReplicatedJob,), {"framework": "toy"})
        oarlock_jobs = oarlock.hookimpl(lambda: [toy])
        """
    path = os.pathsep.join([released_path, oarlock.install("toy", source)["PYTHONPATH"]])
    oarlock("run", "-f", "toy", "--", "true", env={"PYTHONPATH": path})
    assert oarlock.client.status(second).status == "queued"


def test_the_releases_controller_survives_an_upgrade_in_place(oarlock, released_path, tmp_path):
    core, *plugins = released_path.split(os.pathsep)
    copy = shutil.copytree(core, tmp_path / "site")
    old = {"PYTHONPATH": os.pathsep.join([str(copy), *plugins])}
    oarlock.configure("[runtimes.local]\ncapacity = { cpu = 1 }")
    wait = "until [ -e go ]; do sleep 0.01; done"
    first = oarlock.submit("--cpu", 1, "--", "sh", "-c", wait, env=old)
    second = oarlock.submit("--cpu", 1, "--snapshot", "--", "echo", "ran", env=old)
    oarlock.until(first, "running")
    shutil.rmtree(copy / "oarlock")
    shutil.copytree(Path(api.__file__).parent, copy / "oarlock")
    for launcher in psutil.Process(oarlock.controller()).children():
        launcher.kill()  # so that the old controller starts today's
    oarlock.write("go", "")
    assert (oarlock.client.wait(second).reason, oarlock.log(second)) == ("", "ran\n")


_LATE_IMPORTS = """
import importlib, sys
import oarlock._builtin.local.runtime, oarlock._driver.driver
for package in "extender", "kubernetes", "placement":
    importlib.import_module(f"oarlock_{package}")
print("loaded", flush=True)
sys.stdin.read()
importlib.invalidate_caches()
from oarlock._builtin.local.survivors import end_survivors
from oarlock._files.snapshot import changed_since, unpack
from oarlock._host.shortfall import Shortfalls
from oarlock_extender._remote import Remote
from oarlock_kubernetes._transport import Transport
try:
    from oarlock_placement._service import Service
except oarlock.UnavailableError as error:
    print(error)
"""


def test_no_late_import_of_the_releases_controller_fails_a_job(released_path, tmp_path):
    def install(sources):
        shutil.rmtree(tmp_path / "site", ignore_errors=True)
        for source in sources:
            shutil.copytree(source, tmp_path / "site", dirs_exist_ok=True)

    install(released_path.split(os.pathsep))
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-B", "-c", _LATE_IMPORTS], env=env, **pipes) as old:
        assert old.stdout.readline() == "loaded\n"
        install([ROOT / "core/src", *ROOT.glob("plugins/*/src")])
        assert old.communicate()[0].startswith("Oarlock was upgraded; placement goes on")


def test_the_releases_command_line_works_against_todays_server(oarlock, released, tmp_path):
    oarlock.configure("[queues.capped]\nmax = { jobs = 2, cpu = 1 }")
    oarlock.client.queues.create("ruled", private=True, max_per_user={"jobs": 1}, max_priority=1)
    server = Server(oarlock).start()
    try:
        env = {**server.env, "OARLOCK_HOME": str(tmp_path / "laptop")}
        oarlock.write("say.sh", "echo shipped")
        assert released("run", "--", "sh", "say.sh", env=env).stdout == "shipped\n"
        warned = released("submit", "--", "bash", env=env).stdout.strip()
        released("wait", warned, env=env)
        for args in (["status", warned], ["list"], ["events"], ["queue", "list"], ["nodes"]):
            assert json.loads(released(*args, "--json", env=env).stdout)
        released("delete", warned, env=env)
    finally:
        server.close()


def test_the_release_never_widens_a_token_that_has_an_account_or_expires(
    oarlock, released, released_path
):
    oarlock.home.mkdir()
    tokens = Tokens(oarlock.home)
    made = [
        tokens.create("plain", "user"),
        tokens.create("ana", "admin", account="ané&a"),
        tokens.create("bo", "admin", expires="1h"),
        tokens.create("revoked", "user", expires="1h"),
    ]
    released("token", "revoke", "revoked")  # which writes the whole file again
    assert [tokens.find(secret.encode()) for _, secret in made] == [*(t for t, _ in made[:3]), None]
    server = Server(oarlock).start(env={"PYTHONPATH": released_path})
    try:
        statuses = [server.http_as(secret).get("/api/v1/whoami").status_code for _, secret in made]
        assert statuses == [200, 401, 401, 401]
        assert server.client.tokens.create(user="cy", account=None, expires=None)[0].user == "cy"
        with pytest.raises(api.InputError, match="expires: unknown key"):
            server.client.tokens.create(user="di", expires="1h")
    finally:
        server.close()


@pytest.mark.packaging
@pytest.mark.parametrize("kind", ["framework", "policy", "gang", "queue", "runtime"])
def test_plugins_that_the_release_wrote_pass_their_own_tests(oarlock, released, kind):
    released("plugin", "new", "old", "--kind", kind)
    folder = oarlock.folder / "oarlock-old"
    site = oarlock.install("old", "", module="unused")["PYTHONPATH"]
    oarlock.write(f"{site}/unused-1.0.dist-info/entry_points.txt", "[oarlock]\nold = oarlock_old\n")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([site, str(folder / "src")])}
    command = [sys.executable, "-m", "pytest", "-q"]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 3
