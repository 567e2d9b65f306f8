"""Puts a point's values where its job has `{name}`."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from oarlock import InputError, JobSpec, RoleSpec
from oarlock_experiments._shell import fill_script, script_at
from oarlock_experiments._table import NAME

_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({NAME})\}}", re.ASCII)
_NEARLY = re.compile(rf"(\$?)\{{\s*({NAME})(\s*(?:[:!][^{{}}]*)?)\}}", re.ASCII)
_INLINE_CODE = re.compile(r"\b(python[0-9.]*|perl|node|ruby) +(-\w+ +)*-[ce] |\b[gm]?awk |\bjq ")


def filled(spec: JobSpec, values: Mapping[str, str]) -> JobSpec:
    # With `expand`, a value's own $(NAME) must stay as it is.
    data = {k: v.replace("$", "$$") for k, v in values.items()} if spec.expand else values
    roles = {name: _role(name, role, data) for name, role in spec.roles.items()}
    changes = {
        "roles": roles,
        "env": {name: _text(text, data) for name, text in spec.env.items()},
        "labels": {"sweep": spec.name.rpartition("-")[0]}
        | {name: _text(text, values) for name, text in spec.labels.items()},
    }
    if (outputs := tuple(_text(name, values) for name in spec.outputs)) != spec.outputs:
        changes["outputs"] = _checked_outputs(outputs)
    return spec.model_copy(update=changes)


def _checked_outputs(names: tuple[str, ...]) -> Any:
    try:
        return JobSpec.model_validate({"outputs": names, "roles": {"worker": {}}}).outputs
    except ValueError:
        message = f"would be {', '.join(names)[:200]}, which is not in the working directory"
        raise InputError(message, field="outputs") from None


def _text(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda m: values.get(m[1], m[0]), text) if "{" in text else text


def _role(name: str, role: RoleSpec, values: Mapping[str, str]) -> RoleSpec:
    env, command = {key: _text(text, values) for key, text in role.env.items()}, role.command

    def script(text: str) -> str:
        try:
            text, variables = fill_script(text, _PLACEHOLDER, values)
        except InputError as error:
            raise InputError(error.message, field=f"roles.{name}.command") from None
        env.update(variables)
        return text

    if isinstance(command, str):
        command = script(command)
    elif command:
        at = script_at(command)
        command = tuple(script(w) if n == at else _text(w, values) for n, w in enumerate(command))
    return role.model_copy(update={"command": command, "env": env})


def doubts(spec: JobSpec, names: Mapping[str, str]) -> Iterator[str]:
    """A warning for each placeholder that names no parameter, and each parameter without one."""
    texts = dict(_texts(spec))
    used = {match[1] for text in texts.values() for match in _PLACEHOLDER.finditer(text)}
    unused = [name for name in names if name not in used]
    for where, text in texts.items():
        for match in {match[0]: match for match in _NEARLY.finditer(text)}.values():
            if hint := _hint(match, [*names], unused, bool(_INLINE_CODE.search(text))):
                yield f"{where}: {match[0]} stays as it is; {hint}"
    for name in unused:
        yield f"sweep: nothing uses the parameter {name}; write {{{name}}} in a command or in env"


def _hint(match: re.Match[str], names: list[str], unused: list[str], in_code: bool) -> str:
    dollar, name = match[1], match[2]
    if name in names:
        exact = match[0] == f"{{{name}}}"
        return f"write {{{name}}}" if not exact and (name in unused or not dollar) else ""
    if dollar or match[3].strip():
        return ""
    by_lower = {one.lower(): one for one in names}
    if close := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"did you mean {{{by_lower[close[0]]}}}?"
    # Python's and awk's own braces look the same.
    return "" if in_code and not unused else f"the parameters are {', '.join(names)}"


def _texts(spec: JobSpec) -> Iterator[tuple[str, str]]:
    yield from ((f"env.{name}", text) for name, text in spec.env.items())
    yield from ((f"labels.{name}", text) for name, text in spec.labels.items())
    yield "outputs", " ".join(spec.outputs)
    for name, role in spec.roles.items():
        command = role.command or ()
        yield f"roles.{name}.command", command if isinstance(command, str) else " ".join(command)
        yield from ((f"roles.{name}.env.{key}", text) for key, text in role.env.items())
