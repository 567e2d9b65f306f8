"""Reads torchrun's command line, and writes one."""

import functools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from posixpath import basename
from typing import TypeAlias

Command: TypeAlias = str | tuple[str, ...] | None

_MODULE = "torch.distributed.run"
_MODULES = (_MODULE, "torch.distributed.launch")
_PYTHON = re.compile(r"python[0-9.]*t?")
_SHELLS = ("sh", "bash", "dash", "zsh")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# A word keeps its quotes, and an operator or a newline ends a command.
_TOKEN = re.compile(
    r"""\#.*|(?P<word>(?:\$\([^()]*\)|"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s;&|()])+)|[;&|()\n]"""
)
# torchrun's options that take no value.
_SWITCHES = ("standalone", "m", "module", "no-python", "run-path", "virtual-local-rank", "use-env")
# torchrun reads its script's arguments as templates.
_TEMPLATE = re.compile(r"\$(?=\$|\{?local_rank)")


@functools.lru_cache(maxsize=64)  # asked again for each replica
def flags(command: Command) -> Mapping[str, str] | None:
    """The options that the command gives torchrun, or None if it does not call it."""
    for words in _commands(command or ()):
        for at, word in enumerate(words):
            rest = words[at + 1 :]
            if rest and (basename(word) == "torchrun" or word.removeprefix("-m") in _MODULES):
                return _options(rest)
            if word == "-m" and rest and rest[0] in _MODULES:
                return _options(rest[1:])
            if basename(word) in _SHELLS:
                scripts = (rest[n + 1] for n, w in enumerate(rest[:-1]) if re.match(r"-\w*c$", w))
                if (found := flags(next(scripts, None))) is not None:
                    return found
            if word == "-m" or word.endswith((".py", ".sh")) or word in ("echo", "which"):
                break  # what follows are only arguments
    return None


def wrap(written: Command, command: Sequence[str]) -> tuple[str, ...]:
    """`command`, which the job gave as `written`, once for each of the replica's processes."""
    program, *arguments = command
    escaped = (_TEMPLATE.sub("$$", argument) for argument in arguments)
    # Without --, torchrun refuses a script's option that abbreviates two of its own.
    return (*_launcher(written or ()), "--no-python", "--", program, *escaped)


def number(text: str) -> int | None:
    """None for a value that is known only later, such as `auto` or `$N`."""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None


def _launcher(command: str | tuple[str, ...]) -> tuple[str, ...]:
    """The command's own interpreter has torch, even where torchrun is not on the PATH."""
    words = next(_commands(command), [])
    program = next((w for w in words if w != "exec" and not _ASSIGNMENT.match(w)), "")
    if not _PYTHON.fullmatch(basename(program)):
        return ("torchrun",)
    if isinstance(command, str) and re.fullmatch(r"[~$][\w${}./-]*", program):
        expanded = program if program[0] == "~" else f'"{program}"'
        return ("/bin/sh", "-c", f'exec {expanded} -m {_MODULE} "$@"', "torchrun")
    if isinstance(command, str) and re.search(r"[$`*]", program):
        return ("torchrun",)
    return (program, "-m", _MODULE)


def _commands(command: str | tuple[str, ...]) -> Iterator[list[str]]:
    """The words of each simple command."""
    if not isinstance(command, str):
        yield list(command)
        return
    words: list[str] = []
    for token in _TOKEN.finditer(command.replace("\\\n", "")):
        if token["word"]:
            words.append(_unquoted(token["word"]))
        elif words:
            yield words
            words = []
    yield words


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:  # the shell will say what is wrong with it
        return word


def _options(words: Sequence[str]) -> dict[str, str]:
    """Those before the script, spelt with dashes."""
    options, rest = {}, iter(words)
    for word in rest:
        if not word.startswith("-") or word == "--":
            break
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("_", "-")
        if name.startswith("nproc"):  # often abbreviated
            name = "nproc-per-node"
        options[name] = value if equals or name in _SWITCHES else next(rest, "")
    return options
