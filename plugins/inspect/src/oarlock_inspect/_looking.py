"""The verbs' work: finds the running replicas of a job, and looks inside them."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from oarlock import (
    InputError,
    Job,
    JobInfo,
    NotFoundError,
    OarlockError,
    RuntimeClient,
    UnavailableError,
    VerbContext,
)
from oarlock_inspect import _reports, _scripts, _sessions, _usage
from oarlock_inspect._verdicts import rank_name

_MAX_RECORDED = 2000
_MAX_LISTED = 8


def stacks(context: VerbContext, name: str, attempt: int | None) -> dict[str, Any]:
    """As they are now, or as they were kept at a stall."""
    info = context.client.status(name)
    runtime, job = context.attempt(info.id)
    if attempt and attempt > info.attempt:
        raise InputError(f"{info.id} has no attempt {attempt}; its latest is {info.attempt}")
    if attempt in (None, info.attempt) and _running(info):
        _check_runtime(runtime)
        context.record_event(info.id, "stack", "its stacks were read")
        return {**_reports.take(runtime, job, info.replicas), "kept": False}
    for number in [attempt] if attempt else range(info.attempt, 0, -1):
        if report := _reports.kept(replace(job, attempt=number)):
            context.record_event(info.id, "stack", f"the stacks of attempt {number} were read")
            return {**report, "kept": True}
    what = f"attempt {attempt} of {info.id} is over" if attempt else f"{info.id} is {info.status}"
    raise OarlockError(f"{what}, and stacks are kept only when stall_timeout ends an attempt")


def usage(context: VerbContext, name: str) -> dict[str, Any]:
    info = context.client.status(name)
    replicas = [replica for replica in info.replicas if replica.status == "running"]
    rows = []
    if replicas:
        runtime, job = context.attempt(info.id)
        _check_runtime(runtime)
        rows = _usage.sample(runtime, job, replicas)
    return {"id": info.id, "name": info.name, "reason": info.reason, "replicas": rows}


def enter(
    context: VerbContext,
    *,
    job: str,
    session: str,
    kind: str,
    replica: str | None,
    rank: int | None,
    command: Sequence[str],
    terminal: tuple[int, int] | None,
    term: str,
) -> str:
    """Start a session. Returns the name of what it has reached."""
    info = context.client.status(job)
    runtime, attempt = context.attempt(info.id)
    start = partial(_sessions.start, session, context.user, job)
    if _sessions.exists(session):  # the reply was lost
        return replica or info.name
    if kind == "input":
        if not attempt.stdin:
            raise InputError(f"{info.id} was not started with `run -i`")
        if not attempt.launched:
            raise UnavailableError(f"{info.id} has not started")
        start(partial(runtime.attach_to_pod, attempt, terminal))
        context.record_event(info.id, "exec", f"gave {info.replicas[0].name} its input")
        return info.replicas[0].name
    _check_runtime(runtime)
    candidates = _chosen(info, replica)
    if kind == "debugger":
        name, replica, command = _debugger(runtime, attempt, candidates, rank)
        event = f"attached to the debugger of {name}"
    else:
        name = replica = candidates[0]
        text = shlex.join(command) or "a shell"
        event = f"in {name}: {text[:_MAX_RECORDED]}{' [cut]' * (len(text) > _MAX_RECORDED)}"
        command = _command(command, term if terminal else "")
    context.record_event(info.id, "exec", event.encode(errors="replace").decode())
    start(partial(runtime.exec_in_pod, attempt, replica, command, terminal))
    return name


def _command(words: Sequence[str], term: str) -> Sequence[str]:
    if any("\0" in word for word in words):
        raise InputError("may not hold a NUL character", field="command")
    words = words or ("/bin/sh", "-c", _scripts.SHELL)
    return ("/bin/sh", "-c", 'export TERM="$0"; exec "$@"', term, *words) if term else words


def _running(info: JobInfo) -> list[str]:
    return [replica.name for replica in info.replicas if replica.status == "running"]


def _check_runtime(runtime: RuntimeClient) -> None:
    if "exec" not in runtime.capabilities:
        raise InputError(f"a {runtime.name} runtime cannot look inside its replicas")


def _chosen(info: JobInfo, replica: str | None) -> list[str]:
    states = {one.name: one.status for one in info.replicas}
    if replica is not None and replica not in states:
        known = ", ".join([*states][:_MAX_LISTED]) + " and more" * (len(states) > _MAX_LISTED)
        raise NotFoundError(f"{info.id} has no replica {replica[:60]!r}; it has {known}")
    if not _running(info):
        raise OarlockError(f"{info.id} is {info.status}, so none of its replicas is running")
    if replica and states[replica] != "running":
        raise OarlockError(f"{replica} of {info.id} is {states[replica]}, not running")
    return [replica] if replica else _running(info)


def _debugger(
    runtime: RuntimeClient, job: Job, replicas: Sequence[str], rank: int | None
) -> tuple[str, str, Sequence[str]]:
    """The first that waits: its name, its replica, and the command that joins it."""
    seen = _reports.look(runtime, job, replicas, stacks=False)
    for processes in seen.values():
        for one in () if isinstance(processes, str) else processes:
            if one.debugger and rank in (None, one.rank):
                pipes = (f"/proc/{one.pid}/fd/{fd}" for fd in one.debugger)
                name = one.replica if one.local_rank is None else rank_name(one)
                return name, one.replica, ("/bin/sh", "-c", _scripts.DEBUGGER, "attach", *pipes)
    unreached = [f"; {name}: {why}" for name, why in seen.items() if isinstance(why, str)]
    who = "no process" if rank is None else f"no process with the rank {rank}"
    where = replicas[0] if len(replicas) == 1 else job.id
    raise OarlockError(f"{who} in {where} waits in breakpoint(){''.join(unreached[:1])}")
