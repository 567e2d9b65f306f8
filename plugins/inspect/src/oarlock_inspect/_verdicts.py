"""Decides which rank the others are waiting for, if any is to blame."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oarlock import JobSpec, ReplicaState
from oarlock_inspect import _places
from oarlock_inspect._ranks import identity, ranks_of, script
from oarlock_inspect._stacks import Process, Stack

_MAX_NAMES = 4
_MAX_GROUPS = 3
_NO_PYTHON = "runs no Python"
_NOBODY = "no rank stands out"


@dataclass(frozen=True, kw_only=True)
class Rank:
    """`fault` is what is wrong with it by itself. `unknown` is why it shows no stack."""

    name: str
    role: str = ""
    process: Process | None = None
    fault: str = ""
    unknown: str = ""
    exited: bool = False

    @property
    def stack(self) -> Stack:
        return self.process.stack if self.process else ()

    @property
    def collective(self) -> str:
        return _places.collective(self.stack)

    @property
    def moves(self) -> bool:
        """A loop around a collective can look the same every time, but returns from it."""
        if not self.process:
            return False
        in_library = bool(self.stack) and self.stack[0] != _places.own_frame(self.stack)
        native = in_library and "distributed_c10d" in self.stack[0].file and self.collective
        returns = native or self.collective == "backward"
        return len(set(self.process.samples)) > 1 or bool(returns and self.process.returned)


class Verdict(NamedTuple):
    text: str
    blamed: Sequence[Rank] = ()


def gang(
    spec: JobSpec, replicas: Sequence[ReplicaState], seen: Mapping[str, Sequence[Process] | str]
) -> list[Rank]:
    """`seen` has each running replica's processes, or why they are not known."""
    everyone = (one for found in seen.values() if not isinstance(found, str) for one in found)
    scripts = {script(one) for one in everyone if _places.collective(one.stack)}
    ranks: list[Rank] = []
    for replica in replicas:
        role, processes = spec.roles[replica.role], seen.get(replica.name)
        for rank in _ranks(replica, role.processes, processes, scripts):
            ranks += [replace(rank, role=replica.role)] * bool(rank.fault or not role.service)
    return ranks


def _ranks(
    replica: ReplicaState,
    expected: int,
    processes: Sequence[Process] | str | None,
    scripts: Collection[str],
) -> list[Rank]:
    name = replica.name
    if replica.status == "pending":
        return [Rank(name=name, fault=f"has not started ({replica.reason or 'pending'})")]
    if processes is None:
        return [Rank(name=name, exited=True)]
    if isinstance(processes, str):
        return [Rank(name=name, unknown=f"could not be reached ({processes})")]
    trainers, ranks = ranks_of(processes, scripts), []
    # Those that mp.spawn starts have all inherited the same number, and none of them is it.
    unnumbered = len({*map(identity, trainers)}) < len(trainers)
    for process in trainers:
        own = rank_name(process) if expected > 1 or len(trainers) > 1 else name
        own = f"process {process.pid} of {name}" if unnumbered else own
        unknown = "" if process.stack else no_stack(process)
        fault = _fault(process, processes, trainers)
        ranks.append(Rank(name=own, process=process, fault=fault, unknown=unknown))
    numbered = {
        one.local_rank: one.rank - one.local_rank
        for one in trainers
        if one.rank is not None and one.local_rank is not None
    }
    for local in range(expected if len(numbered) == len(trainers) > 0 else 0):
        if local not in numbered:
            first = next(iter(numbered.values()))
            ranks.append(Rank(name=f"rank {first + local} of {name}", exited=True))
    if stopped := [p for p in processes if p.stopped and not any(r.fault for r in ranks)]:
        return [*ranks, Rank(name=f"{stopped[0].name} in {name}", fault="is stopped")]
    return ranks or [Rank(name=name, unknown=_NO_PYTHON)]


def rank_name(process: Process) -> str:
    number = process.local_rank if process.rank is None else process.rank
    which = f"process {process.pid}" if number is None else f"rank {number}"
    return f"{which} of {process.replica}"


def _fault(process: Process, processes: Sequence[Process], ranks: Sequence[Process]) -> str:
    if process.stopped:
        return "is stopped"
    helpers = [one for one in processes if one.parent == process.pid and one not in ranks]
    for one in (process, *helpers):
        if one.debugger or _places.in_debugger(one.stack):
            where = f" at {_places.place(one.stack)}" if one.stack else ""
            return f"waits in breakpoint(){where}"
        if one.stopped:
            return f"has a child process that is stopped ({one.pid})"
    return ""


def no_stack(process: Process) -> str:
    if process.stopped:
        return "is stopped"
    if process.state == "D":
        return "is blocked in the kernel, as by a disk or a driver"
    if process.ready:
        return "did not answer"
    return "shows no stack, as it runs without Oarlock's PYTHONPATH and py-spy cannot read it"


def judge(ranks: Sequence[Rank]) -> Verdict:
    live = [rank for rank in ranks if not rank.exited]
    if faulty := [rank for rank in ranks if rank.fault]:
        return _blame(faulty, [rank for rank in live if not rank.fault])
    shown = [rank for rank in live if rank.stack]
    if not shown:
        unknown = [rank for rank in live if rank.unknown != _NO_PYTHON]
        return Verdict(_describe(unknown))
    groups = sorted(_grouped(shown, _position).values(), key=len, reverse=True)
    # Those that wait for others: in a collective, or else most of the gang at one line.
    waiting = [rank for rank in shown if rank.collective]
    if len(waiting) in (0, len(shown)) and 2 * len(groups[0]) > len(shown):
        waiting = groups[0]
    if any(rank.moves for rank in waiting or shown):
        at = _describe(shown) if len(groups) == 1 else ""
        subject = "the ranks are" if len(shown) > 1 else "it is"
        return Verdict("; ".join(filter(None, [f"{subject} still running", at, _nobody(shown)])))
    if waiting and 2 * len(groups[0]) > len(shown) and groups[0][0] not in waiting:
        # Most may be stuck; or on GPUs, they wait at a later line for the few in a collective.
        return Verdict(_describe(live))
    others = [rank for rank in ranks if rank not in waiting]
    if not any(rank.collective for rank in waiting) and len(others) >= len(waiting):
        others = []  # it may well be the last of several that work apart
    odd = [rank for rank in others if rank.stack] or [rank for rank in others if rank.exited]
    # One that merely cannot be seen is blamed only if it should have answered.
    silent = [r for r in others if r.unknown and (not r.process or r.process.ready)]
    meeting = {rank.role for rank in waiting if rank.collective}
    silent = [rank for rank in silent if rank.unknown != _NO_PYTHON or rank.role in meeting]
    if waiting and (odd := odd or silent):
        return _blame(odd, waiting)
    if len(groups) == 1 and len(shown) == len(ranks) > 1:
        return Verdict(f"all {len(ranks)} {_doing(shown, exact=True)}; {_NOBODY}")
    return Verdict("; ".join(filter(None, [_describe(live), _nobody(live)])))


def _nobody(ranks: Sequence[Rank]) -> str:
    return _NOBODY if len(ranks) > 1 else ""


def _position(rank: Rank) -> Hashable:
    """By the user's own line: rank 0 takes other paths through a library."""
    if not rank.stack:
        return rank.fault, rank.unknown, rank.exited
    frame = _places.own_frame(rank.stack)
    callers = rank.stack[rank.stack.index(frame) :]
    return rank.fault, rank.collective, callers


def _grouped(ranks: Sequence[Rank], key: Callable[[Rank], Hashable]) -> dict[Hashable, list[Rank]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return groups


def _blame(odd: Sequence[Rank], rest: Sequence[Rank]) -> Verdict:
    alike = len(_grouped(rest, lambda rank: rank.collective or _position(rank))) == 1
    if not (rest and alike and rest[0].stack):
        return Verdict(_describe(odd), odd)
    # Where the odd ones are in a collective too, only the line tells them apart.
    doing = _doing(rest, exact=any(rank.collective for rank in odd))
    return Verdict(f"{_describe(odd)}; the other {f'{len(rest)} ' * (len(rest) > 1)}{doing}", odd)


def _describe(ranks: Sequence[Rank]) -> str:
    groups = sorted(_grouped(ranks, _position).values(), key=len)
    parts = [f"{_names(group)} {_doing(group, exact=True)}" for group in groups[:_MAX_GROUPS]]
    left = sum(map(len, groups[_MAX_GROUPS:]))
    return "; ".join([*parts, *[f"{left} more elsewhere"] * bool(left)])


def _names(ranks: Sequence[Rank]) -> str:
    names = [rank.name for rank in ranks]
    if len(names) > _MAX_NAMES:
        names[_MAX_NAMES - 1 :] = [f"{len(names) - _MAX_NAMES + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _doing(ranks: Sequence[Rank], *, exact: bool) -> str:
    rank = ranks[0]
    if rank.exited:
        text = "exited early"
    elif rank.fault or rank.unknown:
        text = rank.fault or rank.unknown
    elif rank.collective:
        text = f"waits in {rank.collective}" + f" at {_places.place(rank.stack)}" * exact
    else:
        text = f"is at {_places.place(rank.stack)}"
    verb, _, rest = text.partition(" ")
    plural = {"is": "are", "has": "have"}.get(verb, verb.removesuffix("s"))
    return f"{plural if len(ranks) > 1 else verb} {rest}"
