"""Tells whether a command calls mpirun, also from shell text or a shell script."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence

from oarlock_mpi._replica.processes import SHELLS

_MAX_SCRIPTS = 32
_MAX_SCRIPT_BYTES = 1 << 20
_MPIRUN = re.compile(r"(mpirun|mpiexec)([.-]\w+)?(?<!\.sh)(?<!\.py)|orterun|prterun|horovodrun")
# These run the command that follows their own arguments.
_PREFIXES = (
    *("exec", "time", "env", "nohup", "timeout", "nice", "stdbuf", "taskset", "numactl", "eval"),
    *("conda", "mamba", "micromamba", "pixi", "uv", "poetry", "source", ".", "setsid", *SHELLS),
)
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "!", "{", "export", "local")
_QUOTED = r""" '([^']*)' | "((?:\\.|[^"\\])*)" """
_TOKEN = re.compile(
    rf"""\#[^\n]* | (?P<end>[;&|()`\n]) | (?P<word>(?: {_QUOTED} | \\. | [^\s;&|()`'"\\] )+)""",
    re.VERBOSE | re.DOTALL,
)


def shell_texts(command: "Sequence[str]") -> "tuple[bool, list[str]]":
    """Whether it calls mpirun, and its words with the text of the scripts that were read."""
    texts = list(command)
    for word, script in _walk(command):
        if _MPIRUN.fullmatch(os.path.basename(word)) and len(word.split()) == 1:
            return True, texts
        texts += [script] if script else []
    return False, texts


def programs(command: "Sequence[str]") -> "list[str]":
    """What it may run, also from behind a shell."""
    return [word for word, _ in _walk(command)]


def _walk(command: "Sequence[str]") -> "Iterator[tuple[str, str]]":
    """Each word that may be run, with its text if it is a shell script."""
    commands, seen, scripts = [list(command)], set(), 0
    for words in commands:
        for word in _programs(words):
            script = ""
            if word not in seen and scripts < _MAX_SCRIPTS:
                seen.add(word)
                script = _script(word)
                scripts += bool(script)
                commands += _commands(script or word)
            yield word, script


def _programs(words: "Sequence[str]") -> "list[str]":
    """The words that may be run, or be shell text. A variable may hold either."""
    values, found = [], []
    for word in words:
        if re.match(r"\w+=", word):
            values.append(word.partition("=")[2])
        elif word not in _KEYWORDS:
            found.append(word)
            if os.path.basename(found[0]) not in _PREFIXES or re.search(r"python[\d.]*$", word):
                break
    return [re.sub(r"\$\{\w+:?-(.*)\}", r"\1", word) for word in values + found]


def _commands(text: str) -> "list[list[str]]":
    commands: list[list[str]] = [[]]
    for token in _TOKEN.finditer(re.sub(r"\\\r?\n", " ", text)):
        if token.group("end"):
            commands.append([])
        elif token.group("word"):
            unquoted = re.sub(_QUOTED, r"\1\2", token.group(), flags=re.VERBOSE | re.DOTALL)
            commands[-1].append(unquoted)
    return commands


def _script(word: str) -> str:
    """Other languages are not read: their comments so often say how to call mpirun."""
    path = os.path.expandvars(os.path.expanduser(word))
    try:
        path = path if os.path.isfile(path) else shutil.which(path) or ""
        with open(path, "rb") as file:
            text = file.read(_MAX_SCRIPT_BYTES).decode("utf-8-sig", "replace")
    except (OSError, ValueError):
        return ""
    if text.startswith("#!"):
        return text if re.match(r"#!.*\b(ba|da|z|k|a)?sh\b", text) else ""
    return text if re.search(r"(^|/)[^./]*$|\.(ba)?sh$", path) and "\0" not in text else ""
