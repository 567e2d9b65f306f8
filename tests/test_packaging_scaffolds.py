"""What `oarlock plugin new` writes works untouched, outside the checkout, on the core alone."""

import re
import sys

import pytest

from installation import names_in, run
from oarlock._cli.scaffold import _KINDS as KINDS
from scratch import ROOT

pytest_plugins = ["installation"]
# The fixture gives every command a scratch home, and checks that no process is left.
pytestmark = [pytest.mark.packaging, pytest.mark.usefixtures("oarlock")]


@pytest.fixture(scope="module")
def scaffolds(tmp_path_factory, workbench):
    """By kind, the folder of the installed plugin `my-KIND`, and the commands that it suggests."""
    parent = tmp_path_factory.mktemp("scaffolds")
    assert not parent.is_relative_to(ROOT)
    made = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OARLOCK_HOME", str(parent / "home"))
        for kind in KINDS:
            printed = workbench.oarlock("plugin", "new", f"my-{kind}", "--kind", kind, cwd=parent)
            made[kind] = parent / f"oarlock-my-{kind}", printed.stdout.splitlines()
    workbench.install(*(folder for folder, _ in made.values()))
    return made


@pytest.mark.parametrize("name", ["all-in-one", "core"])
def test_the_templates_ship_in_the_wheel(wheels, name):
    code = ROOT / "core/src"
    templates = {str(path.relative_to(code)) for path in code.rglob("*.tmpl")}
    assert {path.split("/")[3] for path in templates} == {"common", *KINDS}
    assert templates <= names_in(wheels[name])


def test_every_kind_is_listed(workbench, scaffolds):
    expected = {f"my-{kind}": f"oarlock-my-{kind}" for kind in scaffolds}
    assert expected.items() <= workbench.plugins().items()


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_its_tests(workbench, scaffolds, kind):
    folder, _ = scaffolds[kind]
    printed = workbench.run("pytest", "-v", cwd=folder).stdout
    assert kind == "verb" or re.search(r"TestConformance::\S+ PASSED", printed)  # it has no suite
    assert "test_the_example_runs PASSED" in printed


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_ruff_and_strict_mypy(workbench, scaffolds, kind):
    folder, _ = scaffolds[kind]
    workbench.run("ruff", "check", ".", cwd=folder)
    workbench.run("ruff", "format", "--check", ".", cwd=folder)
    workbench.run("mypy", "--strict", cwd=folder)


@pytest.mark.parametrize("letter_count", [1, 30])
def test_it_is_formatted_whatever_the_length_of_its_name(workbench, oarlock, letter_count):
    for letter, kind in zip("tuvwxyz", KINDS, strict=True):
        workbench.oarlock("plugin", "new", letter * letter_count, "--kind", kind)
    workbench.run("ruff", "check", ".")
    workbench.run("ruff", "format", "--check", ".")


@pytest.mark.parametrize("kind", KINDS)
def test_the_suggested_command_runs_the_example(workbench, scaffolds, oarlock, kind):
    folder, suggestions = scaffolds[kind]
    [command] = [line for line in suggestions if "oarlock run" in line]
    assert command in (folder / "README.md").read_text()
    # The same command, in the one home whose processes the fixture watches.
    command = command.removeprefix("OARLOCK_HOME=$(mktemp -d) ")
    printed = run("sh", "-c", command, env=workbench.environment(), cwd=folder).stdout
    assert ("add up to 3" if kind == "framework" else "hello from worker 1") in printed


def test_the_framework_runs_as_a_flag(workbench, scaffolds):
    command = "echo $OARLOCK_ROLE $PROCESS_ID of $NUM_PROCESSES"
    printed = workbench.oarlock("run", "-f", "my-framework", "-n", "2", "--", "sh", "-c", command)
    assert sorted(re.findall(r"worker (\d) of 2", printed.stdout)) == ["0", "1"]


def test_its_tox_takes_oarlock_from_a_wheel_and_never_by_name(workbench, scaffolds, wheels):
    folder, _ = scaffolds["policy"]
    assert str(wheels["core"]) in (folder / "tox.ini").read_text()
    tox, env = (sys.executable, "-m", "tox"), workbench.environment()
    assert re.search(r"\d+ passed", run(*tox, env=env, cwd=folder).stdout)

    refusal = run(*tox, env=env | {"OARLOCK_SOURCE": "oarlock"}, cwd=folder, status=1)
    assert "Set OARLOCK_SOURCE to the full path" in refusal.stderr
    assert "pip install" not in refusal.stdout
