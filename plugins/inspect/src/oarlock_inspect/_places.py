"""Puts a stack into words: the user's own line, and the collective that it waits in."""

import re
from posixpath import basename

from oarlock_inspect._stacks import Frame, Stack

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[\d.t]*/|^<(frozen |oarlock>)")
_OURS = re.compile(r"/sitecustomize\.py$")
_COMMUNICATION = re.compile(
    r"/(torch/distributed|paddle/distributed|deepspeed/comm|horovod|mpi4py|xgboost/collective)\b"
    r"|/torch/nn/parallel/distributed\.py|/jax/.*/(distributed|multihost_utils)\.py"
)
_COLLECTIVE = re.compile(
    r"_*(all_?(reduce|gather|to_?all)|reduce_?scatter|(monitored_)?barrier)\w*", re.IGNORECASE
)
# These are collectives only in a communication library.
_MEETING = re.compile(
    r"(broadcast|gather|scatter|reduce|i?send|i?recv|sync_global)\w*|init_process_group|new_group"
    r"|init_parallel_env|destroy_process_group|initialize|_sync_\w+|_verify_param\w+"
)


def own_frame(stack: Stack) -> Frame:
    """The innermost that is not a library's."""
    own = (frame for frame in stack if not _is_library(frame))
    return next(own, stack[0])


def place(stack: Stack) -> str:
    frame = own_frame(stack)
    inside = "" if frame.function == "<module>" else f" in {frame.function}"
    return f"{basename(frame.file)}:{frame.line}{inside}"


def collective(stack: Stack) -> str:
    """The call in which it waits for other ranks, if it does."""
    depth = stack.index(own_frame(stack)) if stack else 0
    called = stack[: depth + 1] if stack and not _is_library(stack[depth]) else stack
    for frame in called:
        if _COLLECTIVE.fullmatch(frame.function) or (
            _COMMUNICATION.search(frame.file) and _MEETING.fullmatch(frame.function)
        ):
            return frame.function.strip("_")
    # That is where DistributedDataParallel waits for the others' gradients.
    return "backward" if stack and "/torch/autograd/" in stack[0].file else ""


def in_debugger(stack: Stack) -> bool:
    return any(frame.function == "interaction" and frame.file.endswith("pdb.py") for frame in stack)


def _is_library(frame: Frame) -> bool:
    return bool(_LIBRARY.search(frame.file) or _OURS.search(frame.file))
