"""Splits a role's command into words, and adds words to it without disturbing the rest."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import takewhile
from posixpath import basename
from typing import NamedTuple, TypeAlias

Command: TypeAlias = str | tuple[str, ...] | None

PYTHON = re.compile(r"python[0-9.]*t?")
_SHELLS = ("sh", "bash", "dash", "zsh")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SETTERS = ("env", "exec", "export")
_STARTUP_FIRST = '"${OARLOCK_STARTUP_DIR:+$OARLOCK_STARTUP_DIR:}"'
_BEFORE_TILDE = '"${OARLOCK_STARTUP_DIR:-/dev/null}":'  # ~ expands only after a bare colon
_CONTINUATION = "\\\n"
# A word keeps its quotes, and an operator or a newline ends a command.
_TOKEN = re.compile(
    r"""\#.*|(?P<continuation>\\\n)"""
    r"""|(?P<word>(?:\$\([^()]*\)|"(?:\\[\s\S]|[^"\\])*"|'[^']*'|\\[\s\S]|[^\s;&|()])+)"""
    r"""|[;&|()\n]"""
)


class Word(NamedTuple):
    """Where it starts: in which of the arguments, and how far into it if that is shell code."""

    text: str
    argument: int | None  # None if quoting hides where it is
    offset: int | None = None
    written: str = ""


def as_arguments(command: Command) -> tuple[str, ...]:
    return ("/bin/sh", "-c", command) if isinstance(command, str) else command or ()


def simple_commands(command: Command) -> Iterator[list[Word]]:
    """The words of each, including those inside `sh -c`."""
    yield from _unwrapped([Word(text, n) for n, text in enumerate(as_arguments(command))])


def program(words: Sequence[Word]) -> list[str]:
    """A simple command from its program on."""
    texts = [word.text for word in words]
    while texts and (texts[0] == "exec" or _ASSIGNMENT.match(texts[0])):
        del texts[0]
    return texts


def ends_search(word: str) -> bool:
    """Whether what follows this word are only arguments, and never a program to run."""
    return word == "-m" or word.endswith((".py", ".sh")) or word in ("echo", "which", "install")


def insert(command: Command, additions: Sequence[tuple[Word, Sequence[str]]]) -> tuple[str, ...]:
    """With each list of words before its `Word`. They need no quotes, and may be `$NAME`."""
    arguments = list(as_arguments(command))
    for word, added in reversed(additions):
        if word.argument is None or not added:
            continue
        at = word.argument
        if word.offset is not None:
            before, after = arguments[at][: word.offset], arguments[at][word.offset :]
            arguments[at] = f"{before}{' '.join(added)} {after}"
        elif any(text.startswith("$") for text in added):
            # Only a shell expands variables. The job's own words reach it as data.
            before = " ".join(f'"${{{n + 1}}}"' for n in range(at))
            rest = " ".join(f'"${{{n + 1}}}"' for n in range(at, len(arguments)))
            script = f"exec {before} {' '.join(added)} {rest}"
            arguments = ["/bin/sh", "-c", script, "sh", *arguments]
        else:
            arguments[at:at] = added
    return tuple(arguments)


def keeping_startup(command: Command) -> tuple[str, ...]:
    """Where its shell code replaces PYTHONPATH, with the start-up code's folder put back."""
    arguments = as_arguments(command)
    if len(arguments) < 3 or not (
        basename(arguments[0]) in _SHELLS and _is_code_flag(arguments[1])
    ):
        return arguments
    script = arguments[2]
    for words in reversed([*_split(Word(script, 2))]):
        leading = takewhile(lambda w: w.text in _SETTERS or _ASSIGNMENT.match(w.text), words)
        for word in reversed([*leading]):
            name, _, value = word.written.partition("=")
            if name == "PYTHONPATH" and word.text != "PYTHONPATH=" and "PYTHONPATH" not in value:
                at = (word.offset or 0) + len("PYTHONPATH=")
                first = _BEFORE_TILDE if value.startswith("~") else _STARTUP_FIRST
                script = script[:at] + first + script[at:]
    return (*arguments[:2], script, *arguments[3:])


def _is_code_flag(word: str) -> bool:
    return bool(re.match(r"-\w*c$", word))


def _unwrapped(words: list[Word]) -> Iterator[list[Word]]:
    for at, word in enumerate(words):
        if basename(word.text) in _SHELLS:
            for flag, script in zip(words[at + 1 :], words[at + 2 :], strict=False):
                if _is_code_flag(flag.text):
                    if at:
                        yield words[: at + 1]
                    for inner in _split(script):
                        yield from _unwrapped(inner)
                    return
        if ends_search(word.text):
            break
    if words:
        yield words


def _split(script: Word) -> Iterator[list[Word]]:
    words: list[Word] = []
    for token in _TOKEN.finditer(script.text):
        if token["word"]:
            argument, offset = script.argument, token.start()
            if script.offset is not None:
                start = script.written.find(script.text[: token.end()])
                argument, offset = argument if start >= 0 else None, script.offset + start + offset
            words.append(Word(_unquoted(token["word"]), argument, offset, token["word"]))
        elif not token["continuation"]:
            yield words
            words = []
    yield words


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word.replace(_CONTINUATION, "")))
    except ValueError:  # the shell will say what is wrong with it
        return word
