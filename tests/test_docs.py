"""The manual's examples work, and its tables are complete."""

import ast
import dataclasses
import inspect
import itertools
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
from oarlock.testing import _observer_suite
from oarlock_kubernetes import KubernetesRuntime
from oarlock_slurm import SlurmRuntime
from scratch import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")])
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
    source = "\n".join(blocks(ROOT / "docs/plugins.md", "python"))
    command = [sys.executable, "-m", "pytest", "-q", oarlock.write("test_it.py", source)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def listed_under(heading):
    """The names in the first column of a section of the plugins' page."""
    section = (ROOT / "docs/plugins.md").read_text().split(f"# {heading}\n")[1].split("\n#")[0]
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
    assert f"`{name}`" in (ROOT / "docs/plugins.md").read_text()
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


def test_links_lead_somewhere():
    links = [(p, t) for p in PAGES for t in re.findall(r"\]\((?!http)([^)#]+)", p.read_text())]
    assert links
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []
