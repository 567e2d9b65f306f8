"""Writes torchrun's command line."""

import re
from collections.abc import Sequence
from posixpath import basename

from oarlock_pytorch._shell import PYTHON, Command, program, simple_commands

_MODULE = "torch.distributed.run"
# torchrun reads its script's arguments as templates.
_TEMPLATE = re.compile(r"\$(?=\$|\{?local_rank)")


def wrap(written: Command, command: Sequence[str]) -> tuple[str, ...]:
    """`command`, which the job gave as `written`, once for each of the replica's processes."""
    first, *arguments = command
    escaped = (_TEMPLATE.sub("$$", argument) for argument in arguments)
    # Without --, torchrun refuses a script's option that abbreviates two of its own.
    return (*_launcher(written), "--no-python", "--", first, *escaped)


def _launcher(command: Command) -> tuple[str, ...]:
    """The command's own interpreter has torch, even where torchrun is not on the PATH."""
    if not isinstance(command, str):
        python = (command or ("",))[0]
        return (python, "-m", _MODULE) if PYTHON.fullmatch(basename(python)) else ("torchrun",)
    python = next(iter(program(next(simple_commands(command), []))), "")
    if not PYTHON.fullmatch(basename(python)):
        return ("torchrun",)
    if re.fullmatch(r"[~$][\w${}./-]*", python):
        expanded = python if python[0] == "~" else f'"{python}"'
        return ("/bin/sh", "-c", f'exec {expanded} -m {_MODULE} "$@"', "torchrun")
    return ("torchrun",) if re.search(r"[$`*]", python) else (python, "-m", _MODULE)
