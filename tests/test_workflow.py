"""The GitHub workflow and CONTRIBUTING.md restate tox.ini. These fail when they drift."""

import configparser
import re

import yaml

from scratch import ROOT

WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text(encoding="utf-8"))
TOX = configparser.ConfigParser(interpolation=None)
TOX.read(ROOT / "tox.ini", encoding="utf-8")
ENVIRONMENTS = {
    name.removeprefix("testenv:"): keys for name, keys in TOX.items() if name.startswith("testenv:")
}


def test_the_workflow_runs_the_environments_that_ci_runs():
    wanted = set(re.findall(r"[\w.-]+", TOX["tox"]["env_list"]))
    wanted |= {name for name, keys in ENVIRONMENTS.items() if "extra" in keys.get("labels", "")}
    found = set()
    for job in WORKFLOW["jobs"].values():
        assert job["steps"][-1]["run"].endswith(" run -e ${{ matrix.tox }}")
        matrix = job["strategy"]["matrix"]
        found |= {*matrix["tox"], *(one["tox"] for one in matrix.get("include", ()))}
    assert found == wanted
    assert f"'{WORKFLOW['env']['TOX_REQUIREMENT']}'" in (ROOT / ".ci/run").read_text()


def test_the_workflow_may_only_read():
    assert WORKFLOW["permissions"] == {"contents": "read"}
    assert [name for name, job in WORKFLOW["jobs"].items() if "permissions" in job] == []


def test_contributors_are_told_of_every_environment():
    text = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    section = text.split("## The tox environments\n")[1].split("\n## ")[0]
    assert set(re.findall(r"^\| `(.*?)` \|", section, re.MULTILINE)) == ENVIRONMENTS.keys()
