"""The manual's examples work, and its tables are complete."""

import ast
import dataclasses
import inspect
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

import oarlock as api
from oarlock import JobSpec, RoleSpec
from oarlock._cli.main import _MODULES
from oarlock._plugins import hookspecs
from oarlock.testing import _observer_suite
from oarlock_kubernetes import KubernetesRuntime
from oarlock_slurm import SlurmRuntime
from scratch import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")])
PLUGIN_PAGES = sorted(ROOT.glob("docs/plugins*.md"))
CONTRACTS = (
    *("JobInterface", "ReplicatedJob", "RuntimeClient", "GangScheduler", "QueueInterface"),
    *("Policy", "JobReader", "Observer", "Verb", "Remote", "RemoteClient", "Backend"),
    *("ReplicaSupervisor", "PluginStore", "Sweeper", "Inspector", "PodProcess"),
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "toml")], ids=lambda p: p.stem)
def test_toml_examples_load(oarlock, page):
    for text in blocks(page, "toml"):
        keys = tomllib.loads(text)
        if keys.keys() <= JobSpec.model_fields.keys():
            # A fragment of a job file is completed as its page implies.
            framework = page.stem if page.stem in ("pytorch", "paddle") else "command"
            rest = {"framework": framework, "roles": {"worker": {"command": "python x.py"}}}
            oarlock("validate", "-", input=json.dumps(rest | keys))
        elif "jobs" in keys:
            assert oarlock("validate", "-", input=text).stdout.count("valid") == len(keys["jobs"])
        else:
            oarlock.configure(text)
            oarlock("run", "--runtime", "local", "--dry-run", "--", "true")


def test_the_python_example_runs(oarlock):
    [source] = blocks(ROOT / "docs/commands.md", "python")
    printed = subprocess.check_output([sys.executable, "-c", source], text=True)
    assert printed == "rate 0.1\nrate 0.01\n"


def test_the_plugin_examples_pass_their_tests(oarlock):
    source = "\n".join(text for page in PLUGIN_PAGES for text in blocks(page, "python"))
    command = [sys.executable, "-m", "pytest", "-q", oarlock.write("test_it.py", source)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def plugin_pages():
    return "\n".join(page.read_text() for page in PLUGIN_PAGES)


def listed_under(heading):
    """The names in the first column of a section of the plugins' pages."""
    section = plugin_pages().split(f"# {heading}\n")[1].split("\n#")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return set(re.findall(r"`(.*?)`", " ".join(cells)))


def test_every_hook_event_field_and_capability_is_listed():
    assert listed_under("Hooks") == {n for n in vars(hookspecs) if n.startswith("oarlock_")}
    assert listed_under("Event fields") == {f.name for f in dataclasses.fields(api.JobEvent)}
    assert listed_under("Capabilities") == {
        *SlurmRuntime.capabilities,
        *KubernetesRuntime.capabilities,
    }


@pytest.mark.parametrize("name", CONTRACTS)
def test_a_contract_is_introduced_and_its_methods_have_docstrings(name):
    assert f"`{name}`" in plugin_pages()
    contract = getattr(api, name)
    methods = inspect.getmembers(contract, inspect.isroutine)
    own = [(key, method) for key, method in methods if key in vars(contract) and key[0] != "_"]
    assert own
    assert [key for key, method in own if not inspect.getdoc(method)] == []


def texts_of(node, module):
    """Every text that an expression for an event's type can give."""
    match node:
        case ast.Constant(text):
            return {text}
        case ast.Attribute(attr="status"):
            return set(api.JobStatus)
        case ast.IfExp(_, one, other):
            return texts_of(one, module) | texts_of(other, module)
        case ast.FormattedValue(value):
            return texts_of(value, module)
        case ast.JoinedStr(parts):
            return set(map("".join, itertools.product(*(texts_of(p, module) for p in parts))))
        case ast.Name():
            return {text for value in values_of(node, module) for text in texts_of(value, module)}
    pytest.fail(f"cannot tell which event types {ast.unparse(node)} gives")


def values_of(name, module):
    """What its function assigns to a variable, and what the module's calls pass for it."""
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    function = next(one for one in functions if name in ast.walk(one))
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name.id:
            yield node.value
    parameters = [one.arg for one in function.args.args if one.arg != "self"]
    if name.id in parameters:
        yield from (call.args[parameters.index(name.id)] for call in calls(function.name, module))


def calls(name, module):
    found = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    return [call for call in found if ast.unparse(call.func).rpartition(".")[2] == name]


def test_every_event_type_is_listed_and_given_to_observers_under_test():
    types = set()
    for path in (ROOT / "core/src/oarlock").rglob("*.py"):
        if re.search(r"(?<![\w.])Event\(|\.add_for\(", source := path.read_text()):
            module = ast.parse(source)
            # A verb's own are found below, where they are given.
            nodes = [c.args[2] for c in calls("add_for", module) if path.name != "verb.py"]
            nodes += [
                k.value for c in calls("Event", module) for k in c.keywords if k.arg == "type"
            ]
            types.update(*(texts_of(node, module) for node in nodes))
    for path in (ROOT / "plugins").glob("*/src/**/*.py"):
        module = ast.parse(path.read_text())
        types.update(*(texts_of(c.args[1], module) for c in calls("record_event", module)))
    assert listed_under("Event types") == types
    of_jobs = {kind for kind in types if not kind.startswith(("queue-", "waiting"))}
    assert set(_observer_suite._TYPES) == of_jobs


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


def check_references(folder, env=None):
    command = [sys.executable, "-m", "tools.reference", "--check"]
    env = {**os.environ, **(env or {})}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_the_references_are_current_whatever_the_terminal_and_the_other_plugins(oarlock):
    plugin = """
        import click, oarlock

        @oarlock.hookimpl
        def oarlock_commands():
            return [click.Command("stranger", help="Not one of Oarlock's.")]
    """
    env = {**oarlock.install("stranger", plugin), "COLUMNS": "40", "LC_ALL": "C"}
    assert "stranger" in oarlock("--help", env=env).stdout
    result = check_references(ROOT, env)
    assert result.returncode == 0, result.stderr


def test_a_missing_description_and_a_stale_reference_are_named(tmp_path):
    for folder in ("tools", "docs/reference", "core/src"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in ("plugins", "pyproject.toml"):
        (tmp_path / name).symlink_to(ROOT / name)
    for module, addition in {
        "_cli/nodes.py": 'nodes.params.append(click.Option(["--bare"]))',
        "_host/config.py": "class Config(Config):\n    bare: int = 0",
        "_cli/output.py": "def print_json(value): ...",
    }.items():
        with (tmp_path / "core/src/oarlock" / module).open("a") as file:
            file.write(f"\n{addition}\n")
    result = check_references(tmp_path, {"PYTHONPATH": str(tmp_path / "core/src")})
    assert result.returncode == 1
    for what in ("`oarlock nodes --bare`", "`bare` of Config", "print_json"):
        assert f"{what} has no description" in result.stderr
    assert "commands.md is out of date; run `python -m tools.reference`" in result.stderr


def test_links_lead_somewhere():
    links = [(p, t) for p in PAGES for t in re.findall(r"\]\((?!http)([^)#]+)", p.read_text())]
    assert links
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []
