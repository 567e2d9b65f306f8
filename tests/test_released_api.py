"""What is public stays: released/api.txt lists the names, commands, keys and routes.

A line may be added or gain an optional part. Losing anything breaks users' programs.
"""

import dataclasses
import enum
import importlib
import inspect

import click
import pydantic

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


def test_the_public_surface_is_the_released_one(oarlock, tmp_path):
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
    present = tmp_path / "api.txt"
    present.write_text("".join(f"{line}\n" for line in lines))
    released = SNAPSHOT.read_text().splitlines()
    assert lines == released, f"if this only adds, copy {present} over {SNAPSHOT}"
