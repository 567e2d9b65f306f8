"""`oarlock convert`."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import tomli_w
import yaml
from pydantic import ValidationError

from oarlock import InputError, JobSpec, ReaderContext, Source, print_json
from oarlock_manifests._documents import convert, holds_only_runtimes
from oarlock_manifests._sbatch import convert_script

_WIDTH = 100


def print_jobs(files: Sequence[str], *, as_json: bool) -> None:
    sources = [*map(Source.read, files)]
    further = [each for each in sources if len(sources) > 1 and holds_only_runtimes(each)]
    source, *others = [each for each in sources if each not in further] or sources[:1]
    if others:
        message = "is a second job's file; convert one at a time"
        raise InputError(message, source=others[0].name)

    def warn(message: str) -> None:
        print(f"oarlock: warning: {source.name}: {message}", file=sys.stderr)

    try:
        jobs = convert_script(source, warn) or convert(source, warn, ReaderContext(further=further))
        if jobs is None:
            source.documents()  # a syntax error is the better message
            raise InputError("is missing, so this is not a manifest", field="kind")
        if source.path:
            jobs = [{"name": source.path.stem} | job for job in jobs]
        for job in jobs:
            _check(job)
    except InputError as error:
        error.source = source.name
        raise
    if as_json:
        print_json(jobs[0] if len(jobs) == 1 else jobs)
    elif len(jobs) == 1:
        print(as_toml(jobs[0]), end="")
    else:
        print(f"# {len(jobs)} jobs, as YAML: a TOML file holds only one")
        print(yaml.safe_dump_all(jobs, sort_keys=False, default_flow_style=None), end="")


def _check(job: dict[str, Any]) -> None:
    try:
        JobSpec.model_validate(job)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error", first["msg"])
        raise InputError(str(cause), field=".".join(map(str, first["loc"]))) from None


def as_toml(job: dict[str, Any]) -> str:
    """As a person would write it: tomli-w alone spreads every list and table over many lines."""
    lines = [*_lines({key: value for key, value in job.items() if key != "roles"}, ())]
    for name, role in job["roles"].items():
        lines += ["", f"[roles.{name}]", *_lines(role, ())]
    return "\n".join(lines) + "\n"


def _lines(table: dict[str, Any], path: tuple[str, ...]) -> Iterator[str]:
    for key, value in table.items():
        name = ".".join(map(_key, (*path, key)))
        line = f"{name} = {_inline(value)}"
        fits = len(line) <= _WIDTH
        if isinstance(value, dict) and value and (not fits or key == "options"):
            yield from _lines(value, (*path, key))
        elif isinstance(value, list) and not fits:
            yield from (f"{name} = [", *(f"  {_inline(item)}," for item in value), "]")
        else:
            yield line


def _inline(value: object) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{_key(key)} = {_inline(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    lines = isinstance(value, str) and "\r" not in value
    return tomli_w.dumps({"v": value}, multiline_strings=lines)[len("v = ") : -1]


def _key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")
