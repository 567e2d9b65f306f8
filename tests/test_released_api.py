"""What was released stays: released/api.txt records its names, commands, keys and routes.

That file never changes. Today's surface may add to it, as long as nothing new is required.
"""

import dataclasses
import enum
import importlib
import inspect
import re

import click
import pydantic
import pytest

from oarlock._cli.main import cli
from oarlock._plugins import hookspecs
from scratch import ROOT
from serving import Server

SNAPSHOT = ROOT / "tests/released/api.txt"
PLUGINS = sorted(path.name for path in ROOT.glob("plugins/*/src/oarlock_*") if path.is_dir())


def signature(function):
    """Names, order and what may be left out. Annotations and default values may change."""
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in found.parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def members(name, cls, public):
    if issubclass(cls, enum.Enum):
        yield f"{name}: {', '.join(member.value for member in cls)}"
        return
    bases = [base for base in cls.__mro__[1:] if base in public]
    yield f"class {name}" + (f" extends {bases[0].__name__}" if bases else "")
    is_model = issubclass(cls, pydantic.BaseModel)
    if not is_model and (dataclasses.is_dataclass(cls) or {"__init__", "_fields"} & {*vars(cls)}):
        yield f"{name}{signature(cls)}"
    own = [c for c in cls.__mro__ if c.__module__.startswith("oarlock")]
    keys = {key for c in own for key in (*vars(c), *inspect.get_annotations(c))}
    inherited = {key for base in bases for key in (*dir(base), *inspect.get_annotations(base))}
    for key in sorted(k for k in keys - inherited if not k.startswith(("_", "test_", "model_"))):
        value = getattr(cls, key, None)
        abstract = " (abstract)" if getattr(value, "__isabstractmethod__", False) else ""
        if inspect.isfunction(value) or inspect.ismethod(value):
            yield f"{name}.{key}{signature(value)}{abstract}"
        elif not dataclasses.is_dataclass(cls) or key not in cls.__dataclass_fields__:
            yield f"{name}.{key}{abstract}"


def python_names(client):
    modules = map(importlib.import_module, ["oarlock", "oarlock.testing", *PLUGINS])
    exported = {f"{m.__name__}.{key}": getattr(m, key) for m in modules for key in m.__all__}
    exported |= {f"hook {k}": v for k, v in vars(hookspecs).items() if k.startswith("oarlock_")}
    classes = [value for value in exported.values() if inspect.isclass(value)]
    verbs = vars(type(client.queues)).items()
    exported |= {f"oarlock.Client.queues.{k}": v for k, v in verbs if not k.startswith("_")}
    for name, value in sorted(exported.items()):
        if inspect.isclass(value) and value.__module__.startswith("oarlock"):
            yield from members(name, value, classes)
        else:
            yield name + (signature(value) if inspect.isfunction(value) else "")


def commands(command, context):
    parts = [
        "/".join(p.opts + p.secondary_opts)
        if isinstance(p, click.Option)
        else p.make_metavar(context)
        for p in command.params
    ]
    yield " ".join([context.command_path, *parts])
    for name in sorted(command.list_commands(context)) if isinstance(command, click.Group) else ():
        child = command.get_command(context, name)
        yield from commands(child, click.Context(child, context, name))


def tables(of, definitions):
    for name, schema in sorted(definitions.items()):
        if keys := schema.get("properties"):
            yield f"{of} {name}: {' '.join(sorted(keys))}"


def routes(openapi):
    for path, methods in sorted(openapi["paths"].items()):
        for method, operation in sorted(methods.items()):
            names = sorted(p["name"] for p in operation.get("parameters", ()) if p["in"] != "path")
            yield " ".join([method.upper(), path, *names])
    yield from tables("body", openapi["components"]["schemas"])


def parts(line):
    """What the line is about, and what it says of that."""
    if call := re.fullmatch(r"(.*?)\((.*?)\)( \(abstract\))?", line):
        return f"{call[1]}()", [*filter(None, call[2].split(", ")), *filter(None, [call[3]])]
    if command := re.match(r"oarlock(?: [a-z][a-z-]*(?= ))* ", line):
        rest = line[command.end() :]
        flags = re.findall(r"(?<![^ /])--?\w[\w-]*", rest)
        arguments = ["ARGUMENTS"] * (not rest.startswith("-"))
        return command[0], sorted([*flags, *arguments])
    if route := re.match(r"[A-Z]+ \S+", line):
        return route[0], line[route.end() :].split()
    subject, _, items = line.partition(": ")
    return subject, re.findall(r"[^ ,]+", items)


def breaks(released, lines):
    """The released lines that `lines` no longer honour, and new abstract methods."""
    today = dict(map(parts, lines))
    for line in released:
        subject, old = parts(line)
        new = today.get(subject)
        if new is None:
            yield line
        # pluggy gives a hook's implementation only the arguments that it names.
        elif subject.endswith("()") and not subject.startswith("hook "):
            if not accepts_calls(old, new):
                yield line
        elif not set(old) <= set(new):
            yield line
    classes = {line.split()[1] for line in released if line.startswith("class ")}
    for line in set(lines) - set(released):
        if line.endswith("(abstract)") and line.partition("(")[0].rpartition(".")[0] in classes:
            yield line


def accepts_calls(old, new):
    """Whether every call, and every subclass, that the old parameters allowed still works."""

    def positional(parameters):
        names = [p.removesuffix("=...") for p in parameters if p != " (abstract)"]
        return names[: next((n for n, name in enumerate(names) if name[0] == "*"), None)]

    kept = all(p in new or f"{p}=..." in new or p == " (abstract)" for p in old)
    optional = all(p in old or p.endswith("=...") or p[0] == "*" for p in new)
    return kept and optional and positional(new)[: len(positional(old))] == positional(old)


@pytest.mark.parametrize(
    ("released", "today", "broken"),
    [
        ("a.f(x, y=...)", "a.f(x, y=..., *, z=...)", False),
        ("a.f(x) (abstract)", "a.f(x)", False),
        ("a.f(x)", "a.f(x) (abstract)", True),
        ("a.f(x, y)", "a.f(y, x)", True),
        ("a.f(x=...)", "a.f(x)", True),
        ("a.f(*, x)", "a.f(*, x, y)", True),
        ("a.f(x)", "a.g(x)", True),
        ("hook f(x)", "hook f(x, y)", False),
        ("hook f(x, y)", "hook f(x)", True),
        (
            "oarlock stop JOB --force --config",
            "oarlock stop [JOB] -f/--force --config",
            False,
        ),
        ("oarlock stop JOB -f/--force --config", "oarlock stop JOB --force --config", True),
        ("oarlock stop JOB --config", "oarlock stop --config", True),
        ("GET /jobs name", "GET /jobs limit name", False),
        ("GET /jobs name", "GET /jobs limit", True),
        ("body Job: id name", "body Job: id", True),
        ("class a.A", "class a.A\na.A.new() (abstract)", True),
    ],
)
def test_the_comparison_tells_additions_from_breaks(released, today, broken):
    assert bool([*breaks([released], today.splitlines())]) == broken


def test_the_public_surface_contains_the_released_one(oarlock):
    server = Server(oarlock).start()
    try:
        openapi = server.http.get("/api/v1/openapi.json").json()
    finally:
        server.close()
    client = oarlock.client
    lines = [
        *python_names(client),
        *commands(cli, click.Context(cli, info_name="oarlock", obj=client)),
        *tables("job file", client.schema("job")["$defs"]),
        *tables("configuration", client.schema("config")["$defs"]),
        *routes(openapi),
    ]
    assert [*breaks(SNAPSHOT.read_text().splitlines(), lines)] == []
