"""Fixtures that build the distributions once, and install them into empty environments.

Oarlock's names are on no index, where a stranger could take them. So one step fetches the
third-party dependencies, and every other pip command sees only the folder that it filled.

PYTEST_DONT_REWRITE: tests import this module before they name it in `pytest_plugins`.
"""

import configparser
import json
import os
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest

from scratch import ROOT

PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
PIP = (sys.executable, "-m", "pip")


def run(*command, status=0, env=None, cwd=None):
    result = subprocess.run(
        command,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=280,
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
    """An empty virtual environment. Its commands use the home of the `oarlock` fixture."""

    def __init__(self, folder, wheelhouse):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin/python"
        (self._site,) = folder.glob("lib/python*/site-packages")
        self._wheelhouse = wheelhouse

    def environment(self):
        """As in a shell that has activated it."""
        return offline(
            PIP_FIND_LINKS=self._wheelhouse.as_uri(),
            PATH=f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            # Most of a first run goes on pydantic and pytest, which every plugin shares.
            MYPY_CACHE_DIR=str(self.python.parents[1] / "mypy-cache"),
        )

    def run(self, program, *args, **options):
        return run(self.python.with_name(program), *args, env=self.environment(), **options)

    def pip(self, *args, status=0):
        return run(*PIP, "--python", self.python, *args, status=status, env=self.environment())

    def install(self, *sources, status=0):
        return self.pip("install", "--no-compile", *sources, status=status)

    def oarlock(self, *args, **options):
        return self.run("oarlock", *args, **options)

    def files(self):
        paths = (path for path in self._site.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {str(path.relative_to(self._site)) for path in paths}

    def plugins(self):
        """Each plugin's distribution, after checking that all of them loaded."""
        found = json.loads(self.oarlock("plugins", "--json").stdout)
        assert [plugin for plugin in found if plugin["error"]] == [], found
        return {plugin["name"]: plugin["distribution"] for plugin in found}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A repository that holds the working tree, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("source")
    git = ("git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run(*git, "init", env=offline())
    run(*git, "--work-tree", ROOT, "add", "--all", env=offline())
    run(*git, "commit", "--message", "The working tree", env=offline())
    run(*git, "checkout", "--", ".", env=offline())
    return folder


@pytest.fixture(scope="session")
def wheelhouse(tmp_path_factory, source):
    """Wheels of what the distributions need, and of a plugin author's tools."""
    folder = tmp_path_factory.mktemp("wheelhouse")
    paths = [source / "pyproject.toml", *source.glob("plugins/*/pyproject.toml")]
    root, *_ = parts = [tomllib.loads(path.read_text(encoding="utf-8")) for path in paths]
    required = {line for part in parts for line in part["project"]["dependencies"]}
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(source / "tox.ini", encoding="utf-8")
    needed = [
        *root["build-system"]["requires"],
        *sorted(line for line in required if not line.startswith("oarlock")),
        *root["project"]["optional-dependencies"]["testing"],
        *(pin for pin in tox["testenv:lint"]["deps"].split() if pin.startswith(("mypy", "ruff"))),
        "editables",  # hatchling asks for it in an editable install
        "pip",
    ]
    assert not [line for line in needed if "oarlock" in line.lower()], needed
    run(*PIP, "wheel", "--wheel-dir", folder, *needed)
    return folder


@pytest.fixture(scope="session")
def wheels(tmp_path_factory, source):
    """By name: `all-in-one`, `core`, and each plugin's folder. None is in the wheelhouse."""
    parts = {"all-in-one": ".", "core": "core", **{name: f"plugins/{name}" for name in PLUGINS}}
    built = {}
    for name, path in parts.items():
        folder = tmp_path_factory.mktemp("wheel")
        # What pip would call, without its second or so of start-up for each part.
        build = (sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder)
        run(*build, env=offline(), cwd=source / path)
        (built[name],) = folder.iterdir()
    return built


@pytest.fixture(scope="session")
def workbench(tmp_path_factory, wheelhouse, wheels):
    """A plugin author's environment: the core alone, and tools. Tests add plugins to it."""
    installation = Installation(tmp_path_factory.mktemp("workbench"), wheelhouse)
    installation.install(f"{wheels['core']}[testing]", "mypy", "pip", "ruff")
    return installation
