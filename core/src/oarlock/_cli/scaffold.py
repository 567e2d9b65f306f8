"""`plugin new`: a working plugin distribution, from templates/common and templates/KIND."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import click

from oarlock._cli import output
from oarlock._cli.main import _MODULES as BUILT_IN_COMMANDS
from oarlock._cli.parameters import examples
from oarlock._model.errors import InputError, quote
from oarlock._plugins.names import BUILT_IN_VERBS

_KINDS = ("framework", "policy", "gang", "queue", "runtime", "observer", "verb")
# Names go into labels and object names, and generated lines must stay formatted.
_MAX_NAME = 30
_SUFFIX = ".tmpl"


@click.group(epilog=examples("plugin new jax --kind framework"))
def plugin() -> None:
    """Write plugins."""


@plugin.command(epilog=examples("plugin new jax --kind framework", "plugin new cap --kind policy"))
@click.argument("name")
@click.option(
    "--kind",
    type=click.Choice(_KINDS),
    default="framework",
    show_default=True,
    help="The contract that it implements.",
)
def new(name: str, kind: str) -> None:
    """Write the folder oarlock-NAME: a plugin that works, with an example and tests."""
    _check_spelling(name, kind)
    folder = Path(f"oarlock-{name}")
    if os.path.lexists(folder):
        raise _exists(folder)
    _check_unused(name)
    run = "oarlock run examples/job.toml"
    if kind == "verb":
        run += f" && oarlock {name} example"
    elif kind != "framework":
        # A home remembers its configuration, so the example must not run in the user's own.
        run = f"OARLOCK_HOME=$(mktemp -d) {run} --config examples/config.toml"
    source = _oarlock_source()
    tox = "tox" if source else "OARLOCK_SOURCE=/path/to/oarlock tox"
    values = {
        "name": name,
        "kind": kind,
        "module": f"oarlock_{name.replace('-', '_')}",
        "class": "".join(word.capitalize() for word in (*re.split("[-_]", name), kind)),
        "source": source,
        "run": run,
        "example_file": json.dumps(f"{folder.absolute()}/examples/ended.jsonl", ensure_ascii=False),
    }
    _write(folder, _render(kind, values))
    output.say(f"wrote a {kind} plugin. Next:")
    print(f"cd {folder}", "pip install -e .", run, tox, sep="\n")


def _check_spelling(name: str, kind: str) -> None:
    import keyword

    if len(name) > _MAX_NAME:
        problem = f"is too long; use at most {_MAX_NAME} characters"
    elif not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        problem = (
            "cannot name a distribution and a module; begin with a letter, and use lower-case "
            "letters and digits, with single dashes between words"
        )
    elif keyword.iskeyword(name):
        problem = "is a Python keyword; choose another name"
    elif (name, kind) == ("memory", "runtime"):
        problem = "is the runtime of oarlock.testing; choose another name"
    elif kind == "verb" and (name in BUILT_IN_VERBS or name in BUILT_IN_COMMANDS):
        problem = "is a built-in command or verb; choose another name"
    elif re.match("oarlock($|[-_])", name):
        problem = "begins with oarlock, which is added for you; leave it out"
    else:
        return
    raise InputError(f"{quote(name)} {problem}")


def _check_unused(name: str) -> None:
    from oarlock._plugins.loader import Loader

    def canonical(text: str) -> str:
        return re.sub(r"[-_.]+", "-", text).lower()

    for info in Loader().discover().plugins:
        offered = [item.rpartition(" ")[2] for item in info.provides if item != "event observer"]
        taken = (info.name, canonical(info.distribution).removeprefix("oarlock-"), *offered)
        if canonical(name) in map(canonical, taken):
            raise InputError(
                f"{quote(name)} is already registered, by the plugin {info.name} of "
                f"{info.distribution}; choose another name"
            )


def _oarlock_source() -> str:
    """The folder or wheel that this Oarlock came from, if it is still there; else nothing."""
    import importlib.metadata
    from urllib.parse import unquote

    origin = json.loads(
        importlib.metadata.distribution("oarlock").read_text("direct_url.json") or "{}"
    )
    url = origin.get("url", "")
    if not url.startswith("file:///") or "vcs_info" in origin:
        return ""
    path = Path(unquote(url.removeprefix("file://")), origin.get("subdirectory", ""))
    # Other characters mean something to tox or to pip.
    return str(path) if re.fullmatch(r"[\w /.+-]+", str(path)) and path.exists() else ""


def _render(kind: str, values: Mapping[str, str]) -> dict[str, str]:
    """Each file's text, by its path. `{{key}}` stands for a value, and a path's MODULE too."""
    files: dict[str, str] = {}
    for part in ("common", kind):
        root = Path(__file__).with_name("templates") / part
        for template in root.rglob(f"*{_SUFFIX}"):
            path = str(template.relative_to(root)).removesuffix(_SUFFIX)
            text = template.read_text(encoding="utf-8")
            filled = re.sub(r"\{\{(\w+)\}\}", lambda match: values[match[1]], text)
            # A file of both parts, as the README is, has the kind's text first.
            path = path.replace("MODULE", values["module"])
            files[path] = filled + files.get(path, "")
    return files


def _write(folder: Path, files: Mapping[str, str]) -> None:
    """All of the folder or none: it is filled under another name."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix=f".{folder}-", dir=".") as staging:
        filled = Path(staging, folder)
        for path, text in files.items():
            (filled / path).parent.mkdir(parents=True, exist_ok=True)
            (filled / path).write_text(text, encoding="utf-8")
        try:
            folder.mkdir()  # a rename alone would replace an empty folder
        except FileExistsError:
            raise _exists(folder) from None
        try:
            filled.rename(folder)
        except OSError:
            folder.rmdir()
            raise


def _exists(folder: Path) -> InputError:
    return InputError(f"{folder} already exists; move it away, or choose another name")
