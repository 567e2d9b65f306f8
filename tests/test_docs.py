"""The manual's examples work, and its tables are complete."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

import oarlock as api
from oarlock import JobSpec, RoleSpec
from oarlock._cli.main import _MODULES
from oarlock._plugins import hookspecs
from scratch import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "toml")], ids=lambda p: p.stem)
def test_toml_examples_load(oarlock, page):
    for text in blocks(page, "toml"):
        keys = tomllib.loads(text)
        if keys.keys() <= JobSpec.model_fields.keys():
            # A fragment of a job file is completed as its page implies.
            framework = page.stem if page.stem in ("pytorch", "paddle") else "command"
            rest = {"framework": framework, "roles": {"worker": {"command": "x"}}}
            oarlock("validate", "-", input=json.dumps(rest | keys))
        else:
            oarlock.configure(text)
            oarlock("run", "--runtime", "local", "--dry-run", "--", "true")


def test_the_python_example_runs(oarlock):
    [source] = blocks(ROOT / "docs/commands.md", "python")
    printed = subprocess.check_output([sys.executable, "-c", source], text=True)
    assert printed == "rate 0.1\nrate 0.01\n"


def test_the_testing_example_passes(oarlock):
    [source] = blocks(ROOT / "docs/plugins.md", "python")
    command = [sys.executable, "-m", "pytest", "-q", oarlock.write("test_it.py", source)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_every_hook_and_contract_method_is_documented():
    reference = (ROOT / "docs/plugins.md").read_text()
    contracts = (
        "JobInterface ReplicatedJob RuntimeClient GangScheduler QueueInterface Policy JobReader"
    )
    names = {name for name in vars(hookspecs) if name.startswith("oarlock_")}
    for contract in contracts.split():
        names |= {k for k, v in vars(getattr(api, contract)).items() if callable(v) and k[0] != "_"}
    assert [name for name in sorted(names) if not re.search(rf"`{name}\b", reference)] == []


def test_the_command_example_runs(oarlock):
    printed = oarlock("run", ROOT / "examples/command/job.toml").stdout
    assert sum(map(int, re.findall(r"found (\d+) primes", printed))) == 9592


def test_every_key_and_command_is_documented():
    keys = (ROOT / "docs/job-file.md").read_text()
    assert [
        k for k in {**JobSpec.model_fields, **RoleSpec.model_fields} if f"`{k}" not in keys
    ] == []
    commands = (ROOT / "docs/commands.md").read_text()
    assert [name for name in _MODULES if f"`{name}" not in commands] == []


def test_links_lead_somewhere():
    links = [(p, t) for p in PAGES for t in re.findall(r"\]\((?!http)([^)#]+)", p.read_text())]
    assert links
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []
