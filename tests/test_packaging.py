"""Builds the distributions, installs them into empty environments, and runs jobs there.

Oarlock's names are on no index, where a stranger could take them. So one step fetches the
third-party dependencies, and every other pip command sees only the folder that it filled.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from scratch import ROOT, eventually

pytestmark = pytest.mark.packaging

PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
PIP = (sys.executable, "-m", "pip")
# A variable that only the framework's plugin sets, and to a different value in each replica.
RANK_VARIABLE = {"command": "OARLOCK_INDEX", "pytorch": "RANK", "paddle": "PADDLE_TRAINER_ID"}


def run(*command, status=0, env=None):
    result = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=280
    )
    assert result.returncode == status, f"{command}\n{result.stdout}\n{result.stderr}"
    return result


def offline(**variables):
    """This environment, less whatever leads to an index, the checkout or its repository."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "PYTHON", "GIT_"))}
    return kept | {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        **variables,
    }


def names_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


class Installation:
    """An empty virtual environment, whose commands use the scratch home."""

    def __init__(self, folder, wheelhouse, scratch):
        venv.create(folder, symlinks=True)
        self._python = folder / "bin/python"
        (self._site,) = folder.glob("lib/python*/site-packages")
        self._scratch = scratch
        self._env = offline(PIP_FIND_LINKS=wheelhouse.as_uri())

    def pip(self, *args, status=0):
        return run(*PIP, "--python", self._python, *args, status=status, env=self._env)

    def install(self, *sources, status=0):
        return self.pip("install", "--no-compile", *sources, status=status)

    def oarlock(self, *args, status=0):
        return run(self._python.with_name("oarlock"), *args, status=status, env=self._env)

    def files(self):
        paths = (path for path in self._site.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {str(path.relative_to(self._site)) for path in paths}

    def plugins(self):
        """Each plugin's distribution, after checking that all of them loaded."""
        found = json.loads(self.oarlock("plugins", "--json").stdout)
        assert [plugin for plugin in found if plugin["error"]] == []
        return {plugin["name"]: plugin["distribution"] for plugin in found}

    def diagnosis(self, status):
        checks = json.loads(self.oarlock("doctor", "--json", status=status).stdout)
        return next(check for check in checks if check["name"] == "installation")

    def check_runs(self, framework):
        code = f"import os; print('rank', os.environ['{RANK_VARIABLE[framework]}'])"
        result = self.oarlock("run", "-f", framework, "-n", "2", "--", self._python, "-c", code)
        assert sorted(re.findall(r"rank (\d+)", result.stdout)) == ["0", "1"]
        # A lingering driver must not run the next job with what pip has since removed.
        eventually(lambda: not self._scratch.processes())

    def check_refuses(self, framework, installed):
        error = self.oarlock("run", "-f", framework, "--", "true", status=2).stderr
        assert "Traceback" not in error
        refusal, _, offer = error.partition(";")
        assert framework in refusal
        assert {name for name in RANK_VARIABLE if name in offer} == installed


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the working tree, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("source")
    git = ("git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run(*git, "init", env=offline())
    run(*git, "--work-tree", ROOT, "add", "--all", env=offline())
    run(*git, "commit", "--message", "The working tree", env=offline())
    run(*git, "checkout", "--", ".", env=offline())
    return folder


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory, source):
    """Wheels of what the all-in-one build needs, to be built and to run."""
    folder = tmp_path_factory.mktemp("wheelhouse")
    root = tomllib.loads((source / "pyproject.toml").read_text(encoding="utf-8"))
    needed = [*root["build-system"]["requires"], *root["project"]["dependencies"]]
    assert not [line for line in needed if "oarlock" in line.lower()]
    run(*PIP, "wheel", "--wheel-dir", folder, *needed)
    return folder


@pytest.fixture(scope="module")
def wheels(tmp_path_factory, source):
    """By name: `all-in-one`, `core`, and each plugin's folder. None is in the wheelhouse."""
    parts = {"all-in-one": ".", "core": "core", **{name: f"plugins/{name}" for name in PLUGINS}}
    built = {}
    for name, path in parts.items():
        folder = tmp_path_factory.mktemp("wheel")
        flags = ("--no-deps", "--no-build-isolation", "--wheel-dir", folder)
        run(*PIP, "wheel", *flags, source / path, env=offline())
        (built[name],) = folder.iterdir()
    return built


@pytest.fixture
def site(tmp_path, wheelhouse, oarlock):
    assert not Path.cwd().is_relative_to(ROOT), "jobs must run outside the checkout"
    return Installation(tmp_path / "venv", wheelhouse, oarlock)


@pytest.mark.parametrize("name", ["all-in-one", "core", *PLUGINS])
def test_every_package_in_a_wheel_is_typed(wheels, name):
    files = names_in(wheels[name])
    packages = {top for file in files if not (top := file.split("/")[0]).endswith(".dist-info")}
    assert packages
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
    for name in PLUGINS:
        assert re.search(r"oarlock==\S+\+core", site.install(wheels[name], status=1).stderr)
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
