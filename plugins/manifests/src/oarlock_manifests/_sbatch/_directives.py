"""Finds a script's directives and splits them into options, by sbatch's rules."""

import difflib
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from oarlock import InputError
from oarlock_manifests._sbatch import _flags

_T = TypeVar("_T")
_SPACE = " \t\v\f"
_MARK = re.compile("#SBATCH|#SLURM")
# `# sbatch -N 2 job.sh` is a note on how to submit it, and `##SBATCH` is switched off on purpose.
_MISSPELT = "SBATCH|SBACTH|SBTACH|SABTCH|SBATH|SBACH|SBATC|SBTCH|BATCH"
_LOOKALIKE = re.compile(rf"\s*+#[!$]?(\s++({_MISSPELT})|(?i:{_MISSPELT})):?\s+-")
_PLACEHOLDER = re.compile(r"\{\{|\{\w*\}|<[^<>]*>|^<|%\(\w+\)|@\w+@|__[A-Z_]{2,40}__")
_VARIABLE = re.compile(r"\$[\w{(]|`")
_MAX_NAMED = 5


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def hint_for(text: str) -> str:
    """Why sbatch would not read this text as its author meant, if that can be seen."""
    if _VARIABLE.search(text):
        return "sbatch replaces no variables in directives, so write the value"
    if _PLACEHOLDER.search(text):
        return "fill in the template first"
    return ""


@dataclass(frozen=True)
class Directive:
    """One option, by its long name. `value` is None if it was given none."""

    name: str
    value: str | None
    line: int

    @property
    def text(self) -> str:
        return self.value or ""

    @property
    def argument(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"

    @property
    def where(self) -> str:
        return f"line {self.line}: --{self.name}"

    def error(self, message: str) -> InputError:
        return InputError(message, field=self.where)

    def parse(self, parser: Callable[[str], _T]) -> _T:
        """A parser's ValueError says what to write instead."""
        try:
            return parser(self.text)
        except ValueError as error:
            advice = hint_for(self.text) or error
            raise self.error(f"{shown(self.text)} is not valid; {advice}") from None


class Directives:
    """Each option is taken once, so that those that are left have not been dealt with."""

    def __init__(self, text: str, warn: Callable[[str], None]) -> None:
        self._given: dict[str, list[Directive]] = {}
        self._warn = warn
        for directive in _options(deque(_words(text, warn))):
            self._given.setdefault(directive.name, []).append(directive)

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def peek(self, name: str) -> Directive | None:
        return self._given[name][-1] if name in self._given else None

    def take_all(self, name: str) -> list[Directive]:
        return self._given.pop(name, [])

    def take(self, name: str) -> Directive | None:
        """The last one, which overrides the others."""
        return [None, *self.take_all(name)][-1]

    def value(self, name: str, parser: Callable[[str], _T]) -> _T | None:
        """sbatch refuses a wrong value even if a later one overrides it."""
        return [None, *(each.parse(parser) for each in self.take_all(name))][-1]

    def rest(self) -> list[Directive]:
        return [given[-1] for given in self._given.values()]

    def warn(self, directive: Directive, message: str) -> None:
        self._warn(f"{directive.where}: {message}")


class _Word(NamedTuple):
    text: str
    line: int


def _words(text: str, warn: Callable[[str], None]) -> Iterator[_Word]:
    first_command, ignored = 0, dict[str, list[str]]()
    for number, line in enumerate(text.split("\n"), 1):
        mark, why = _MARK.match(line), ""
        if first_command:
            if mark and line[mark.end() :].strip().startswith("-"):
                why = f"directives end at the first command, on line {first_command}"
        elif mark:
            if mark[0] == "#SLURM" and not line[mark.end() :].strip().startswith("-"):
                message = "sbatch reads #SLURM as a directive; for a comment, add a space after #"
                if line[mark.end() :].strip():
                    raise InputError(message, field=f"line {number}")
            yield from (_Word(word, number) for word in _split(line[mark.end() :], number))
        elif _LOOKALIKE.match(line):
            why = "a directive starts with exactly #SBATCH, in the first column"
        elif line.strip(_SPACE)[:1] not in ("", "#"):
            first_command = number
        if why:
            ignored.setdefault(why, []).append(f"line {number} ({shown(line.strip())})")
    for why, lines in ignored.items():
        more = f" and {len(lines) - _MAX_NAMED} more" * (len(lines) > _MAX_NAMED)
        warn(f"{', '.join(lines[:_MAX_NAMED])}{more}: ignored, as by sbatch: {why}")


def _split(line: str, number: int) -> Iterator[str]:
    """Not quite as a shell does: \\ escapes inside any quotes, and # also ends a word."""
    word, quote, started = list[str](), "", False
    characters = iter(line)
    for character in characters:
        if character == "\\":
            word += next(characters, "")
        elif quote:
            quote = "" if character == quote else quote
            word += character if quote else ""
        elif character in "\"'":
            quote = character
        elif character == "#":
            break
        elif character not in _SPACE:
            word += character
        elif started and not word:
            return  # an empty word ends the line
        elif word:
            yield "".join(word)
            word, started = [], False
        started = started or character not in _SPACE
    if quote:
        raise InputError(f"has a {quote} that is never closed", field=f"line {number}")
    if word:
        yield "".join(word)


def _options(words: deque[_Word]) -> Iterator[Directive]:
    """As getopt_long, for which all the lines are one command line."""
    while words:
        word, line = words.popleft()
        if word == "--" and not words:
            return
        if word in ("-", "--") or not word.startswith("-"):
            raise InputError(_stray(word), field=f"line {line}")
        for name, attached in _long(word, line) if word[1] == "-" else _short(word, line):
            value, known_as = attached, _flags.ALIASES.get(name, name)
            directive = Directive(known_as, value, line)
            if value is not None and not _flags.ALL[name]:
                raise directive.error("takes no value")
            if value is None and _flags.ALL[name] == "=":
                # sbatch would take the next directive for the value, and so lose it.
                if not words or (words[0].line != line and words[0].text.startswith("-")):
                    raise directive.error("needs a value")
                value = words.popleft().text
            if value in ("", "=") and words and words[0].line == line and words[0].text[0] != "-":
                raise directive.error("has a space beside its =; leave that out")
            yield Directive(known_as, value, line)


def _long(word: str, line: int) -> Iterator[tuple[str, str | None]]:
    name, equals, value = word[2:].partition("=")
    matches = [name] if name in _flags.ALL else [n for n in _flags.SLURMS if n.startswith(name)]
    if len(matches) > 1:
        choices = ", ".join(f"--{match}" for match in matches[:8])
        raise InputError(f"{shown(f'--{name}')} could be any of {choices}", field=f"line {line}")
    if not matches:
        close = difflib.get_close_matches(name[:60], _flags.SLURMS, n=1, cutoff=0.7)
        advice = f"did you mean --{close[0]}?" if close else "remove it"
        advice += "; a site's own options go in the Slurm runtime's `sbatch`" * (not close)
        message = f"{shown(f'--{name}')} is not an option of sbatch; {_retype(name) or advice}"
        raise InputError(message, field=f"line {line}")
    yield matches[0], value if equals else None


def _short(word: str, line: int) -> Iterator[tuple[str, str | None]]:
    for end, letter in enumerate(word[1:], 2):
        if letter not in _flags.SHORT:
            advice = _retype(letter) or "a long option starts with --"
            message = f"{shown(word)} is not an option of sbatch; {advice}"
            raise InputError(message, field=f"line {line}")
        if _flags.ALL[name := _flags.SHORT[letter]]:
            yield name, word[end:] or None
            return
        yield name, None


def _stray(word: str) -> str:
    if word.lower() in ("hetjob", "packjob", ":"):
        return (
            "starts another component of a heterogeneous job, which cannot be run; "
            "write a job file with a role for each component"
        )
    advice = _retype(word) or hint_for(word) or "quote a value with spaces, or put # before a note"
    return f"{shown(word)} is not an option; {advice}"


def _retype(word: str) -> str:
    if re.search("[\u2010-\u2015\u2212\u2018-\u201d\xa0\u200b]", word):
        return "it has a typographic dash, quote or space, so retype it"
    return ""
