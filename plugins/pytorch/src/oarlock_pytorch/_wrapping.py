"""Writes the command line that runs a command once for each of a replica's processes."""

import re
from collections.abc import Mapping, Sequence
from posixpath import basename

from oarlock_pytorch._ranks.protocol import SOURCE_VARIABLE
from oarlock_pytorch._shell import PYTHON, Command, program, simple_commands

# torchrun reads its script's arguments as templates.
_TEMPLATE = r"\$(?=\$|\{?local_rank)"
# A script in the working directory must not stand in for a standard module.
_FROM_VARIABLE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    f'import os; exec(os.environ["{SOURCE_VARIABLE}"])'
)


def under_rank_launcher(
    written: Command, command: Sequence[str], first_rank: Mapping[str, str], file: str | None
) -> tuple[str, ...]:
    """`command` is what the job gave as `written`. The launcher is in `file`, or in a variable."""
    python = _interpreter(written) or ("python3",)
    launcher = (file,) if file else ("-c", _FROM_VARIABLE)
    variables = (f"{name}={value}" for name, value in first_rank.items())
    return (*python, "-S", *launcher, *variables, "--", *command)


def under_torchrun(written: Command, command: Sequence[str]) -> tuple[str, ...]:
    """The command's own interpreter has torch, even where torchrun is not on the PATH."""
    python = _interpreter(written)
    torchrun = (*python, "-m", "torch.distributed.run") if python else ("torchrun",)
    first, *arguments = command
    escaped = (re.sub(_TEMPLATE, "$$", argument) for argument in arguments)
    # Without --, torchrun refuses a script's option that abbreviates two of its own.
    return (*torchrun, "--no-python", "--", first, *escaped)


def _interpreter(command: Command) -> tuple[str, ...]:
    """What runs the Python that the command starts with. Empty if it starts with none."""
    if not isinstance(command, str):
        python = (command or ("",))[0]
        return (python,) if PYTHON.fullmatch(basename(python)) else ()
    python = next(iter(program(next(simple_commands(command), []))), "")
    if not PYTHON.fullmatch(basename(python)):
        return ()
    if re.fullmatch(r"[~$][\w${}./-]*", python):
        expanded = python if python[0] == "~" else f'"{python}"'
        return ("/bin/sh", "-c", f'exec {expanded} "$@"', "python")
    return () if re.search(r"[$`*]", python) else (python,)
