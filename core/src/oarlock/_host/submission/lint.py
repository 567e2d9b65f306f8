"""Finds what is valid in a job, but cannot be what its author meant."""

import os
import re
import shlex
from collections.abc import Callable, Container, Iterator, Mapping
from fractions import Fraction
from pathlib import Path

from oarlock._contracts.commands import inline_code_at, is_shell, python_script, words_of
from oarlock._model.errors import InputError, quote
from oarlock._model.spec import JobSpec, RoleSpec

# Linux starts no program with a longer argument or variable, or with more of them in all.
_MAX_STRING = 128 << 10
_MAX_TOTAL = 2 << 20
_MIN_MEMORY = 1 << 20
_SHELL_VARIABLE = re.compile(r"(?<!\$)\$(?:\{([A-Z][A-Z0-9_]+)(?::?-[^}]*)?\}|([A-Z][A-Z0-9_]+)\b)")
_OWN_REFERENCE = re.compile(r"(?<!\$)\$\((OARLOCK_\w+)\)")
_OPERATORS = ("&&", "||", "|", ">", ">>", "2>&1")


def lint(spec: JobSpec, warn: Callable[[str], None]) -> None:
    """Raises `InputError` for a job that could not even start."""
    check_sizes(spec)
    for warning in _env_warnings(spec, "env", spec.env):
        warn(warning)
    for name, role in spec.roles.items():
        where = f"roles.{name}"
        for warning in (
            *_env_warnings(spec, f"{where}.env", role.env),
            *_command_warnings(spec, role, f"{where}.command"),
            *_line_end_warnings(spec, role, f"{where}.command"),
            *_resource_warnings(role, f"{where}.resources"),
        ):
            warn(warning)


def missing_scripts(spec: JobSpec, further: Container[str]) -> Iterator[str]:
    """For a job whose code is its working directory here, and the `further` files."""
    for name, role in spec.roles.items():
        script = python_script(role.command)
        if not script or os.path.isabs(script) or role.image or spec.image:
            continue
        if not (os.path.exists(Path(spec.working_dir or "", script)) or script in further):
            yield f"roles.{name}.command: there is no {script} in {spec.working_dir}"


def check_sizes(spec: JobSpec) -> None:
    for name, role in spec.roles.items():
        _check_sizes(spec, role, f"roles.{name}")


def _check_sizes(spec: JobSpec, role: RoleSpec, where: str) -> None:
    words = [role.command] if isinstance(role.command, str) else role.command or ()
    strings = [
        *((f"env.{name}", f"{name}={value}") for name, value in spec.env.items()),
        *((f"{where}.env.{name}", f"{name}={value}") for name, value in role.env.items()),
        *((f"{where}.command", word) for word in words),
    ]
    total = 0
    for field, text in strings:
        total += (size := len(text.encode()) + 1)
        if size > _MAX_STRING:
            message = f"is {size >> 10} KiB long, and no program can receive over 128 KiB in one"
            raise InputError(f"{message}; put it in a file", field=field)
    if total > _MAX_TOTAL:
        message = "its command and variables are over 2 MiB in all; put some in a file"
        raise InputError(message, field=where)


def _env_warnings(spec: JobSpec, where: str, env: Mapping[str, str]) -> Iterator[str]:
    for name, value in env.items():
        # A script or a template; or the shell's own value, which may be a secret.
        if "\n" in value or os.environ.get(name) == value:
            continue
        if found := _SHELL_VARIABLE.search(value):
            used = found[1] or found[2]
            fix = f'to use its value, start the command with export {name}="..." &&'
            if used.startswith("OARLOCK_") or used in spec.env.keys() - {name}:
                fix = _expand_hint(spec, used)
            yield f"{where}.{name}: {found[0]} is passed as it is written; {fix}"
        elif not spec.expand and (found := _OWN_REFERENCE.search(value)):
            yield f"{where}.{name}: {found[0]} is passed as it is; {_expand_hint(spec, found[1])}"
        elif value.startswith("~/"):
            yield f"{where}.{name}: ~ is passed as it is written; give the full path"


def _command_warnings(spec: JobSpec, role: RoleSpec, where: str) -> Iterator[str]:
    words = role.command
    if not isinstance(words, tuple):
        return
    if re.search(r"\s", words[0]) and not os.path.exists(Path(spec.working_dir or "", words[0])):
        yield (
            f"{where}: {quote(words[0])} is taken as one program's name; give each word apart, "
            "or the whole command as one string in a job file"
        )
    # A shell or an interpreter that is given its code reads the variables itself.
    if inline_code_at(words) is not None or "ssh" in words:
        return
    if operator := next((word for word in words if word in _OPERATORS), None):
        yield f"{where}: no shell runs it, so {operator} is only an argument; use sh -c '...'"
    for word in words:
        found = _SHELL_VARIABLE.search(word) or (not spec.expand and _OWN_REFERENCE.search(word))
        if found:
            hint = _expand_hint(spec, found[found.lastindex or 0])
            if not (found[found.lastindex or 0] in spec.env | role.env or "OARLOCK_" in found[0]):
                hint = f"for a variable that Oarlock sets, {hint}; for others, use sh -c '...'"
            yield f"{where}: no shell runs it, so {found[0]} arrives as it is written; {hint}"


def _expand_hint(spec: JobSpec, name: str) -> str:
    switch = "" if spec.expand else ", and add --expand (in a file, expand = true)"
    return f"write {shlex.quote(f'$({name})')}{switch}"


def _line_end_warnings(spec: JobSpec, role: RoleSpec, where: str) -> Iterator[str]:
    program, *arguments = words_of(role.command) or [""]
    by_shell = is_shell(program)
    script = next((word for word in arguments if word[:1] != "-"), "") if by_shell else program
    if not (by_shell or "/" in script) or (os.path.isabs(script) and (role.image or spec.image)):
        return
    path = os.path.join(spec.working_dir or "", script)
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return
    with open(path, "rb") as file:
        line = file.readline(4096)
    if not line.endswith(b"\r\n"):
        return
    problem = f"{script} has Windows (CRLF) line ends"
    fix = f"save it with LF, or run: sed -i 's/\\r$//' {shlex.quote(script)}"
    if by_shell:
        yield f"{where}: {problem}, which a shell takes for part of each line; {fix}"
    elif re.fullmatch(rb"#! *\S+\r\n|#! *\S*/env +\S+\r\n", line):
        raise InputError(f"{problem}, so its #! line names no program; {fix}", field=where)


def _resource_warnings(role: RoleSpec, where: str) -> Iterator[str]:
    for name in ("memory", "ephemeral-storage"):
        amount = role.resources.get(name, Fraction(0))
        if 0 < amount < _MIN_MEMORY:
            # 512m and 0.512 are the same amount, and so are 1500m and 1.5.
            size, meant = f"{float(amount):.12g}", f"{amount * 1000}Mi"
            if amount.denominator == 1:
                meant = f"{size}Gi or {size}Mi" if amount <= 512 else f"{size}Mi"
            elif (amount * 4).denominator == 1:
                meant = f"{size}Gi or {meant}"
            yield f"{where}.{name}: this is {size} bytes; you may have meant {meant}"
