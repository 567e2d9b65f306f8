"""`plugin new` refuses what it should. tests/test_packaging_scaffolds.py runs what it writes."""

import errno
import json
import tomllib
from pathlib import Path

import pytest

from oarlock import InputError
from oarlock._cli import scaffold

OUTSIDER = """
import oarlock

class Trees(oarlock.ReplicatedJob):
    framework = "tall-trees"

@oarlock.hookimpl
def oarlock_jobs():
    return [Trees]
"""

pytestmark = pytest.mark.usefixtures("oarlock")


def new(name, kind="framework"):
    scaffold.new.main(["--kind", kind, "--", name], standalone_mode=False)
    return Path(f"oarlock-{name}")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("kind", scaffold._KINDS)
def test_the_name_is_filled_in_everywhere(kind):
    folder = new("my_own-2", kind)
    assert list(Path().iterdir()) == [folder]
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"oarlock": {"my_own-2": "oarlock_my_own_2"}}
    source = (folder / "src/oarlock_my_own_2/__init__.py").read_text()
    assert f"class MyOwn2{kind.capitalize()}(" in source
    assert (folder / "README.md").read_text().startswith("# oarlock-my_own-2\n")
    assert [path for path, data in contents().items() if data and b"{{" in data] == []


@pytest.mark.parametrize("obstacle", ["plugin", "empty folder", "file", "dangling link"])
def test_nothing_is_overwritten(obstacle):
    path = Path("oarlock-mine")
    {
        "plugin": lambda: new("mine", "policy"),
        "empty folder": path.mkdir,
        "file": lambda: path.write_text("notes"),
        "dangling link": lambda: path.symlink_to("elsewhere"),
    }[obstacle]()
    before = contents()
    with pytest.raises(InputError, match="oarlock-mine already exists"):
        new("mine")
    assert contents() == before


def test_a_folder_that_appears_meanwhile_is_kept(monkeypatch):
    folder = Path("oarlock-mine")
    monkeypatch.setattr(scaffold, "_check_unused", lambda name: folder.mkdir())
    with pytest.raises(InputError, match="already exists"):
        new("mine")
    assert contents() == {folder: False}


@pytest.mark.parametrize("step", ["write_text", "rename"])
def test_a_full_disk_leaves_nothing_behind(monkeypatch, step):
    def fail(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, step, fail)
        with pytest.raises(OSError, match="No space"):
            new("mine")
    assert contents() == {}


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        *(
            (name, "begin with a letter")
            for name in ("", "Jax", "2d", "-a", "a-", "a--b", "a b", "a.b", "a/b", "..", "a\n", "é")
        ),
        ("x" * 31, "at most 30 characters"),
        ("class", "Python keyword"),
        ("oarlock", "leave it out"),
        ("oarlock-jax", "leave it out"),
    ],
)
def test_a_bad_name_is_refused(name, problem):
    with pytest.raises(InputError, match=problem):
        new(name)
    assert contents() == {}


@pytest.mark.parametrize("name", ["pytorch", "local", "none", "volcano", "volcano_gang"])
def test_a_first_party_name_is_refused(name):
    with pytest.raises(InputError, match="already registered, by the plugin"):
        new(name)
    assert contents() == {}


def test_the_simulated_runtimes_name_is_refused_only_for_a_runtime():
    with pytest.raises(InputError, match=r"the runtime of oarlock\.testing"):
        new("memory", "runtime")
    assert new("memory", "policy").is_dir()


@pytest.mark.parametrize("name", ["run", "outputs"])
def test_a_built_in_command_or_verb_is_refused_only_for_a_verb(name):
    with pytest.raises(InputError, match="built-in command or verb"):
        new(name, "verb")
    assert new(name, "policy").is_dir()


def test_the_observers_example_writes_into_its_own_folder(tmp_path, monkeypatch):
    (parent := tmp_path / 'a "b" \\ é').mkdir()
    monkeypatch.chdir(parent)
    config = tomllib.loads((new("mine", "observer") / "examples/config.toml").read_text())
    assert Path(config["options"]["mine"]["file"]).parent == parent / "oarlock-mine/examples"


@pytest.mark.parametrize("name", ["forest", "woods", "tall_trees"])
def test_another_plugins_entry_point_distribution_or_framework_is_refused(oarlock, name):
    env = oarlock.install("forest", OUTSIDER, module="oarlock_woods")
    result = oarlock("plugin", "new", name, env=env, status=2)
    assert "by the plugin forest of oarlock_woods" in result.stderr
    assert (result.stdout, list(Path().glob("*oarlock-*"))) == ("", [])


def test_an_unknown_kind_is_refused_with_the_known_ones(oarlock):
    error = oarlock("plugin", "new", "mine", "--kind", "scheduler", status=2).stderr
    assert all(kind in error for kind in scaffold._KINDS)
    assert contents() == {}


@pytest.mark.parametrize(
    ("folder", "origin", "known"),
    [
        ("a checkout", {}, True),
        ("clone", {"vcs_info": {}}, False),
        ("{braces}", {}, False),
        ("parent", {"subdirectory": "gone"}, False),
    ],
)
def test_tox_is_told_where_oarlock_came_from(tmp_path, monkeypatch, capsys, folder, origin, known):
    (source := tmp_path / folder).mkdir()
    (info := tmp_path / "site/oarlock-0.1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: oarlock\nVersion: 0.1.0\n")
    (info / "direct_url.json").write_text(json.dumps({"url": source.as_uri(), **origin}))
    monkeypatch.syspath_prepend(info.parent)
    tox = (new("mine") / "tox.ini").read_text()
    assert f"{{env:OARLOCK_SOURCE:{source if known else ''}}}" in tox
    assert ("OARLOCK_SOURCE=" in capsys.readouterr().out) != known
