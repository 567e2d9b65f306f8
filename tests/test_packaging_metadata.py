"""The all-in-one build restates its parts' metadata by hand. These fail when the two drift."""

import configparser
import importlib
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from oarlock import Options
from oarlock._plugins.names import _PROVIDED

ROOT = Path(__file__).resolve().parents[1]
CORE = ROOT / "core"
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
PARTS = [CORE, *PLUGINS]


def pyproject(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))


def project(folder):
    return pyproject(folder)["project"]


def packages(folder):
    return [
        folder / p
        for p in pyproject(folder)["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    ]


def own_packages(folder):
    """Without the namespace that Hydra looks for its plugins in."""
    return [package for package in packages(folder) if package.name != "hydra_plugins"]


def third_party(lines):
    ours = {canonicalize_name(project(part)["name"]) for part in PARTS}
    return {r for r in map(Requirement, lines) if canonicalize_name(r.name) not in ours}


def dependencies(folder):
    return project(folder).get("dependencies", [])


def extras(folder):
    return project(folder).get("optional-dependencies", {})


def entry_points(folder):
    """Counted, so that two parts with the same entry point do not pass for one."""
    table = project(folder)
    groups = {
        "console_scripts": table.get("scripts", {}),
        "gui_scripts": table.get("gui-scripts", {}),
        **table.get("entry-points", {}),
    }
    return Counter(
        (group, *entry) for group, entries in groups.items() for entry in entries.items()
    )


def test_the_root_has_the_dependencies_of_its_parts():
    wanted = third_party(line for part in PARTS for line in dependencies(part))
    assert set(map(Requirement, dependencies(ROOT))) == wanted


def test_the_root_has_the_extras_of_its_parts():
    wanted = {}
    for part in PARTS:
        for name, lines in extras(part).items():
            wanted.setdefault(name, set()).update(third_party(lines))
    assert {name: set(map(Requirement, lines)) for name, lines in extras(ROOT).items()} == wanted


def test_the_root_has_the_entry_points_and_scripts_of_its_parts():
    assert entry_points(ROOT) == sum(map(entry_points, PARTS), Counter())


def test_the_root_and_its_parts_ship_every_package_in_the_tree():
    in_tree = sorted(
        path
        for pattern in ("core/src/*", "plugins/*/src/*")
        for path in ROOT.glob(pattern)
        if any(path.rglob("__init__.py"))
    )
    assert sorted(packages(ROOT)) == in_tree
    assert sorted(package for part in PARTS for package in packages(part)) == in_tree


def test_hydras_namespace_has_no_file_that_would_hide_or_clash_with_other_plugins():
    [namespace] = ROOT.glob("plugins/*/src/hydra_plugins")
    assert [path.name for path in namespace.iterdir()] == ["oarlock_launcher"]


def test_the_core_is_a_local_version_of_the_root():
    root, core = project(ROOT), project(CORE)
    assert (core["name"], core["version"]) == (root["name"], f"{root['version']}+core")
    assert core["requires-python"] == root["requires-python"]


@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda folder: folder.name)
def test_a_plugin_requires_exactly_the_thin_core(plugin):
    assert Requirement(f"oarlock=={project(CORE)['version']}") in map(
        Requirement, dependencies(plugin)
    )
    for key in ("version", "requires-python"):
        assert project(plugin)[key] == project(ROOT)[key]


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ("importlinter", "root_packages"),
        ("importlinter:contract:circles", "ancestors"),
        ("importlinter:contract:core", "forbidden_modules"),
        ("importlinter:contract:facade", "source_modules"),
        ("importlinter:contract:frameworks", "source_modules"),
        ("importlinter:contract:plugins", "modules"),
    ],
)
def test_the_import_contracts_cover_every_plugin(section, key):
    contracts = configparser.ConfigParser()
    contracts.read(ROOT / ".importlinter", encoding="utf-8")
    listed = {name for name in contracts[section][key].split() if name.startswith("oarlock_")}
    assert listed == {package.name for plugin in PLUGINS for package in own_packages(plugin)}


NOUNS = {
    "oarlock_jobs": "framework",
    "oarlock_queues": "queue plugin",
    "oarlock_gang_schedulers": "gang scheduler",
    "oarlock_runtimes": "runtime type",
    "oarlock_policies": "policy",
    "oarlock_commands": "command",
    "oarlock_readers": "reader",
    "oarlock_sweepers": "sweeper",
}


def test_the_core_knows_what_each_plugin_provides():
    """So that it can say what to install."""
    provided = {}
    for plugin in PLUGINS:
        [package] = own_packages(plugin)
        module, names = importlib.import_module(package.name), set()
        for hook in [name for name in vars(module) if name.startswith("oarlock_")]:
            for item in getattr(module, hook)():
                # A job names a framework, but never its hand-off to an operator.
                if hook in NOUNS and item.name == getattr(item, "framework", item.name):
                    names.add(f"{NOUNS[hook]} {item.name}")
                models = ("options_model", "job_options_model", "role_options_model")
                has_options = any(getattr(item, model, Options) is not Options for model in models)
                if has_options and hook != "oarlock_policies":  # theirs are in [policies]
                    names.add(f"plugin {item.name}")
        provided[plugin.name] = names
    assert {folder: set(names) for folder, names in _PROVIDED.items()} == provided
