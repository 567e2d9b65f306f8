"""Splits the arguments of `run` and `submit` into flags, job files and a command."""

import os
import re
import shlex
import shutil
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import click

from oarlock._cli import output, spellings
from oarlock._client.client import Client
from oarlock._files.batch_scripts import batch_script_text
from oarlock._host.submission.job_files import is_job_file
from oarlock._model.errors import InputError

_KEY = "oarlock.command"
_FILE_TYPES = (".toml", ".yaml", ".yml", ".json")
_SCRIPT_TYPES = (".py", ".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_BINARIES = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_READS_ARGUMENTS = re.compile(r"\$\{?[@*1-9]|\b(getopts|argv|argparse)\b")


@dataclass
class _Split:
    own: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)


class JobCommand(click.Command):
    """Everything after `--`, a script or a program is the job's own."""

    takes_program = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            split = self._split(ctx, deque(args))
        except (click.UsageError, InputError) as error:
            if not ctx.resilient_parsing:
                vars(error).update(ctx=ctx)
                raise
            split = _Split(args)
        ctx.meta[_KEY] = split.command
        return super().parse_args(ctx, split.own)

    def _split(self, ctx: click.Context, words: deque[str]) -> _Split:
        options = [p for p in self.get_params(ctx) if isinstance(p, click.Option)]
        known = {name: not o.is_flag for o in options for name in (*o.opts, *o.secondary_opts)}
        split, after_file = _Split(), False
        while words:
            word = words.popleft()
            if word == "--":
                split.command = [*words]
                break
            if word.startswith("-") and word != "-":
                split.own += _flag(word, words, known)
            elif self.takes_program and not after_file and (script := _batch_script(word)):
                split.own.append(script)
                _after_batch_script(ctx, script, words, known, split)
                break
            elif after_file or not (self.takes_program and (program := _program(ctx, word))):
                split.own.append(word)
                after_file = True
            else:
                split.command = [*program, *words]
                break
        return split


def given_command() -> list[str]:
    return list(click.get_current_context().meta[_KEY])


def _flag(word: str, rest: deque[str], known: dict[str, bool]) -> list[str]:
    """In our spelling, with its value. `known` says of each of ours whether it takes one."""
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        name, attached = name.replace("_", "-"), [value] if equals else []
    else:
        name, attached = word[:2], [word[2:]] if word[2:] else []
    switch = spellings.SWITCHES.get(word if word in spellings.SWITCHES else name)
    if switch is not None and all(flag in known for flag in switch):
        return switch
    if name == "-v" and re.fullmatch(r"[^:]+:/.*", "".join(attached or [*rest][:1])):
        raise spellings.unknown_flag(name, [])  # Docker's volume
    if name not in known and name not in spellings.FLAGS_WITH_VALUES:
        raise spellings.unknown_flag(name, [*known])
    if not known.get(name, True):
        return [word if attached else name]
    if not (attached or rest):
        raise click.UsageError(f"{name} needs a value")
    value = attached[0] if attached else rest.popleft()
    return [name, value] if name in known else spellings.FLAGS_WITH_VALUES[name](value)


def _batch_script(word: str) -> str:
    """Its path, if it is one. As sbatch does, this also looks on the PATH."""
    path = word if os.path.isfile(word) else shutil.which(word)
    if word == "-" or not path or Path(path).suffix.lower() in _FILE_TYPES:
        return ""
    with suppress(OSError), open(path, "rb") as file:
        if not file.read(4).startswith(_BINARIES) and batch_script_text(Path(path)):
            return path
    return ""


def _after_batch_script(
    ctx: click.Context, script: str, words: deque[str], known: dict[str, bool], split: _Split
) -> None:
    """Our flags and further job files may follow, as after any job file. The rest is its own."""
    ours = []
    while words:
        word = words.popleft()
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if name in known or name in spellings.FLAGS_WITH_VALUES:
            split.own += _flag(word, words, known)
            ours.append(name)
        elif _is_another_job(ctx, word):
            split.own.append(word)
        else:
            split.command = [*words] if word == "--" else [word, *words]
            if word == "--":
                return
            for other in filter(_batch_script, words):
                raise click.UsageError(
                    f"{word} is no job file, so it and {other} would be arguments of {script}; "
                    "leave it out, or put -- before the arguments"
                )
            break
    told = ours and not ctx.resilient_parsing
    if told and _READS_ARGUMENTS.search(batch_script_text(Path(script))):
        output.warn(f"{', '.join(ours)}: taken as Oarlock's; {script} gets what follows --")


def _is_another_job(ctx: click.Context, word: str) -> bool:
    """So that `submit *.sh` submits them all."""
    if not os.path.isfile(word):
        return False
    if Path(word).suffix.lower() in _FILE_TYPES:
        return is_job_file(word, ctx.ensure_object(Client)._connection.load_plugins)
    return bool(_batch_script(word))


def _program(ctx: click.Context, word: str) -> list[str]:
    """The words that run it; none if it is a job file."""
    path = Path(word)
    if word == "-" or path.suffix.lower() in _FILE_TYPES:
        return []
    if not os.path.isfile(path):
        if shutil.which(word):
            return [word]
        if os.path.exists(path):
            return []
        if re.match(r"\w+_VISIBLE_DEVICES=", word):
            raise InputError(
                "is not a program; put it before oarlock, and add --gpu N", source=word
            )
        if re.match(r"\w+=", word):
            raise InputError(f"is not a program; write -e {shlex.quote(word)}", source=word)
        if re.search(r"\s", word) and shutil.which(word.split()[0]):
            message = f"is one word; leave out the quotes, or write: sh -c {shlex.quote(word)}"
            raise InputError(message, source=word)
        if "/" in word or path.suffix in _SCRIPT_TYPES:
            raise InputError("cannot be read: No such file or directory", source=word)
        raise InputError(
            "is neither a job file nor a program on the PATH; if it exists only where the job "
            f"will run, put it after --, as in: -- {shlex.quote(word)}",
            source=word,
        )
    if not os.access(path, os.R_OK):
        return []
    with path.open("rb") as file:
        first = file.readline(4096)
    runnable = [word if "/" in word else f"./{word}"]
    if first.startswith(_BINARIES):
        return runnable
    if not (first.startswith(b"#!") or path.suffix in _SCRIPT_TYPES or os.access(path, os.X_OK)):
        return []
    if is_job_file(word, ctx.ensure_object(Client)._connection.load_plugins):
        return []
    if path.suffix == ".py":
        return ["python" if shutil.which("python") else "python3", word]
    if not first.startswith(b"#!"):
        return ["bash" if shutil.which("bash") else "sh", *runnable]
    if os.access(path, os.X_OK) or first.endswith(b"\r\n"):  # which is then refused
        return runnable
    return [*os.fsdecode(first[2:]).strip().split(None, 1), *runnable]
