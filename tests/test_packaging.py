"""Installs the distributions into empty environments, and runs jobs there."""

import json
import re
import shlex
from pathlib import Path

import pytest

from foreign import kubeflow, replica
from installation import PLUGINS, Installation, names_in
from scratch import ROOT, eventually

pytest_plugins = ["installation"]
pytestmark = pytest.mark.packaging

# A variable that only the framework's plugin sets, and to a different value in each replica.
RANK_VARIABLE = {"command": "OARLOCK_INDEX", "pytorch": "RANK", "paddle": "PADDLE_TRAINER_ID"}


class Site(Installation):
    def __init__(self, folder, wheelhouse, scratch):
        super().__init__(folder, wheelhouse)
        self._scratch = scratch

    def diagnosis(self, status):
        checks = json.loads(self.oarlock("doctor", "--json", status=status).stdout)
        return next(check for check in checks if check["name"] == "installation")

    def check_runs(self, framework):
        code = f"import os; print('rank', os.environ['{RANK_VARIABLE[framework]}'])"
        result = self.oarlock("run", "-f", framework, "-n", "2", "--", self.python, "-c", code)
        assert sorted(re.findall(r"rank (\d+)", result.stdout)) == ["0", "1"]
        # A lingering controller must not run the next job with what pip has since removed.
        eventually(lambda: not self._scratch.processes())

    def check_refuses(self, framework, installed):
        error = self.oarlock("run", "-f", framework, "--", "true", status=2).stderr
        assert "Traceback" not in error
        refusal, _, offer = error.partition(";")
        assert framework in refusal
        assert set(re.search(r"installed: (.*?)[.)]", offer)[1].split(", ")) == installed


@pytest.fixture
def site(tmp_path, wheelhouse, oarlock):
    assert not Path.cwd().is_relative_to(ROOT), "jobs must run outside the checkout"
    return Site(tmp_path / "venv", wheelhouse, oarlock)


@pytest.mark.parametrize("name", ["all-in-one", "core", *PLUGINS])
def test_every_package_in_a_wheel_is_typed(wheels, name):
    files = names_in(wheels[name])
    packages = {top for file in files if not (top := file.split("/")[0]).endswith(".dist-info")}
    assert packages
    if "hydra_plugins" in packages:  # a namespace, which other distributions share
        packages ^= {"hydra_plugins", "hydra_plugins/oarlock_launcher"}
    assert {f"{package}/py.typed" for package in packages} <= files


def test_the_all_in_one_wheel_holds_the_files_of_its_parts(wheels):
    code = {
        name: {file for file in names_in(wheel) if ".dist-info/" not in file}
        for name, wheel in wheels.items()
    }
    whole = code.pop("all-in-one")
    assert sorted(whole) == sorted(file for files in code.values() for file in files)


def test_the_all_in_one_wheel_runs_every_framework(site, wheels):
    site.install(wheels["all-in-one"])
    assert set(site.plugins().values()) == {"oarlock"}
    assert site.diagnosis(status=0)["ok"]
    for framework in RANK_VARIABLE:
        site.check_runs(framework)


def test_the_all_in_one_build_installs_from_a_git_url(site, source):
    site.install(f"git+{source.as_uri()}")
    assert set(site.plugins().values()) == {"oarlock"}
    site.check_runs("pytorch")


def test_the_core_with_one_plugin_runs_only_that_framework(site, source):
    site.install(source / "core", source / "plugins/paddle")
    assert set(site.plugins().values()) == {"oarlock", "oarlock-paddle"}
    site.check_runs("paddle")
    site.check_refuses("pytorch", installed={"command", "paddle"})


def test_manifests_run_without_the_kubernetes_client(site, wheels, oarlock):
    site.install(wheels["core"], wheels["manifests"], wheels["pytorch"])
    assert [file for file in site.files() if file.startswith(("kubernetes", "oarlock_kub"))] == []
    assert set(site.plugins().values()) == {"oarlock", "oarlock-manifests", "oarlock-pytorch"}
    own = {"command": ["sh", "-c", "echo rank $RANK"], "env": [{"name": "RANK", "value": "9"}]}
    roles = {
        "Master": replica(1, {"hostIPC": True}, "Never", **own),
        "Worker": replica(2, {"nodeSelector": {"a": "b"}}, "Never", **own),
    }
    manifest = oarlock.write("job.json", json.dumps(kubeflow(roles=roles)))
    converted = site.oarlock("convert", manifest).stdout
    assert "nodeSelector" in converted
    for file in (manifest, oarlock.write("job.toml", converted)):
        result = site.oarlock("run", file)
        assert sorted(re.findall(r"rank (\d+)", result.stdout)) == ["0", "1", "2"]
        assert "options.kubernetes: is left out" in result.stderr


def test_the_core_alone_says_what_to_install(site, wheels, oarlock):
    def check(folder, *args):
        said = site.oarlock(*args, status=2).stderr
        assert re.search(rf"pip install \./plugins/{folder}\b", said), said

    site.install(wheels["core"])
    check("pytorch", "run", "-f", "pytorch", "--", "true")
    check("pytorch", "run", "--processes", "2", "--", "true")
    check("paddle", "run", "-f", "Paddle", "--", "true")
    check("server", "serve")
    check("manifests", "convert", "job.yaml")
    check("manifests", "run", oarlock.write("job.json", json.dumps(kubeflow())))
    check("placement", "history")
    for folder, config in {
        "kubernetes": 'runtimes.local.type = "kubernetes"',
        "slurm": 'runtimes.local.type = "slurm"',
        "volcano_gang": 'runtimes.local = { type = "local", gang_scheduler = "volcano" }',
        "extender": "policies.gpu-cap.max = 1",
        "placement": 'options.placement.strategy = "pack"',
    }.items():
        oarlock.configure(config)
        check(folder, "run", "--", "true")


def test_uninstalling_a_plugin_removes_only_it(site, wheels):
    site.install(wheels["core"], wheels["pytorch"])
    files, plugins = site.files(), site.plugins()
    site.install(wheels["paddle"])
    site.check_runs("paddle")

    site.pip("uninstall", "-y", "oarlock-paddle")

    assert site.files() == files
    assert site.plugins() == plugins
    site.check_refuses("paddle", installed={"command", "pytorch"})
    site.check_runs("pytorch")


def test_pip_refuses_a_first_party_plugin_over_the_all_in_one_build(site, wheels):
    site.install(wheels["all-in-one"])
    files = site.files()
    # Some plugins require others. With those on offer, only the core can be the cause.
    others = [f"--find-links={wheels[name].parent}" for name in PLUGINS]
    for name in PLUGINS:
        refusal = site.install(*others, wheels[name], status=1).stderr
        assert re.search(r"oarlock==\S+\+core", refusal)
    assert site.files() == files


@pytest.mark.parametrize("choice", [["all-in-one"], ["core", "pytorch"]], ids="+".join)
def test_doctor_repairs_the_all_in_one_build_over_a_thin_install(site, wheels, choice):
    site.install(wheels["core"], wheels["paddle"], wheels["pytorch"])
    assert site.diagnosis(status=0)["ok"]
    site.install(wheels["all-in-one"])

    problem = site.diagnosis(status=1)
    assert not problem["ok"]
    repair = re.search(r"Repair: pip (uninstall [^,]+), then pip install", problem["detail"])
    assert repair, problem["detail"]
    site.pip(*shlex.split(repair[1]))
    assert [file for file in site.files() if file.startswith("oarlock")] == []
    site.install(*(wheels[name] for name in choice))

    assert site.diagnosis(status=0)["ok"]
    site.check_runs("pytorch")
