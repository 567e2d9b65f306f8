"""Reads what a command will do from its text, and makes one command wait for another."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from posixpath import basename

from oarlock._model.errors import InputError
from oarlock._model.pod import Pod

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish")
_INTERPRETERS = re.compile(r"i?python[0-9.]*|julia|node|perl|ruby|R")


def words_of(command: str | Sequence[str] | None) -> list[str]:
    """For a string, only roughly as the shell will split it."""
    try:
        return shlex.split(command) if isinstance(command, str) else [*(command or ())]
    except ValueError:  # the shell will say what is wrong with it
        return []


def when_ready(pod: Pod, ready: Sequence[str]) -> Pod:
    """The pod, with its command started only once `ready` has succeeded."""
    if not ready:
        return pod
    if not pod.command:
        message = "is required, as it must wait for others"
        raise InputError(message, field=f"roles.{pod.role}.command")
    # As arguments, because no quoting here would suit the values of its placeholders.
    words = " ".join(f'"${{{n}}}"' for n in range(1, len(ready) + 1))
    script = f'until {words} </dev/null; do sleep 1; done; shift {len(ready)}; exec "$@"'
    prefix = ("/bin/sh", "-c", script, "sh", *ready)
    # A runtime will expand the written one, in which $$ stands for $.
    written = (*(word.replace("$", "$$") for word in prefix), *pod.written_command)
    command = (*prefix, *pod.command)
    return replace(pod, command=command, written_command=pod.written_command and written)


def is_shell(program: str) -> bool:
    return basename(program) in _SHELLS


def inline_code_at(words: Sequence[str]) -> int | None:
    """Which word is the code that a shell or an interpreter is given, as after `bash -lc`."""
    for start, program in enumerate(words):
        if is_shell(program) or _INTERPRETERS.fullmatch(basename(program)):
            flag = r"-[a-zA-Z]*c" if is_shell(program) else r"-[a-zA-Z]*[ce]"
            for at in range(start + 1, len(words) - 1):
                if re.fullmatch(flag, words[at]):
                    return at + 1
                if not (words[at].startswith("-") or re.fullmatch(r"[-+]\w*o", words[at - 1])):
                    break
    return None


def python_script(command: str | Sequence[str] | None) -> str | None:
    """The file in a command that begins like `python -u train.py`."""
    program, *arguments = words_of(command) or [""]
    if not re.fullmatch(r"python[0-9.]*", basename(program)):
        return None
    script = next((word for word in arguments if not re.fullmatch(r"-[BOsu]+", word)), "")
    return script if re.fullmatch(r"\w[\w./-]*\.py|\.?\.?/[\w./-]*\.py", script) else None


def only_reads_input(command: str | Sequence[str] | None) -> bool:
    """Whether it is a shell or an interpreter with nothing to run."""
    program, *arguments = words_of(command) or [""]
    prompts = is_shell(program) or bool(_INTERPRETERS.fullmatch(basename(program)))
    return prompts and all(word in ("-i", "-l", "--login", "-u", "-") for word in arguments)
