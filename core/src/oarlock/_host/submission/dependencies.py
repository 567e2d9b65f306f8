"""Finds the jobs and sweeps that `after` and `after_any` name, and refuses cycles."""

import graphlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from oarlock._host.admission import dependencies
from oarlock._host.host import Host
from oarlock._host.store.record import After
from oarlock._model.errors import InputError, NotFoundError, quote, suggest
from oarlock._model.spec import JobSpec


@dataclass(frozen=True, kw_only=True)
class Newcomer:
    """A job or a sweep of this submission. It `joins` a sweep that is stored already."""

    id: str
    spec: JobSpec
    is_sweep: bool
    joins: str | None
    source: str
    remote: bool
    user: str
    warn: Callable[[str], None]


def resolve(host: Host, newcomers: Sequence[Newcomer], *, offline: bool) -> list[tuple[After, ...]]:
    """Each one's dependencies. A name means a job of this submission, before any stored one."""
    by_name = defaultdict[str, list[Newcomer]](list)
    for new in newcomers:
        by_name[new.spec.name].append(new)
    resolved, judge = [], cache(partial(dependencies.judge, host.store))
    ids = {one for new in newcomers for one in (new.id, new.joins)}
    for new in newcomers:
        found: dict[str, After] = {}
        for key, words in (("after", new.spec.after), ("after_any", new.spec.after_any)):
            for word in words:
                try:
                    after = _find(host, word, new, by_name)
                    found.setdefault(after.id, replace(after, any_verdict=key == "after_any"))
                except InputError as error:
                    if not (offline and isinstance(error, NotFoundError)):
                        raise InputError(error.message, field=key, source=new.source) from None
                    new.warn(f"it could not be submitted alone: {key}: {error.message}")
        resolved.append(tuple(found.values()))
        if failure := judge(tuple(one for one in found.values() if one.id not in ids))[1]:
            new.warn(f"it will never run: {failure}")
    if any(resolved):
        _refuse_cycles(host, newcomers, resolved)
    return resolved


def _find(host: Host, word: str, new: Newcomer, by_name: Mapping[str, list[Newcomer]]) -> After:
    others = [other for other in by_name.get(word, ()) if other is not new]
    if len(others) > 1:
        raise InputError(f"{len(others)} of these jobs are named {quote(word)}; name each apart")
    if others:
        return After(id=others[0].id, name=word, is_sweep=others[0].is_sweep)
    stem, _, index = word.rpartition("-")
    if index.isdecimal() and any(other.is_sweep for other in by_name.get(stem, ())):
        raise InputError(f"{word} is a point of {stem}; wait for the sweep, or submit that first")
    try:
        after, owner = _stored(host, word, new.user)
    except NotFoundError:
        if word == new.spec.name:
            raise InputError(f"{word} waits for itself, which is a cycle") from None
        names = [name for name in by_name if name != new.spec.name][:20]
        hint = suggest(word, names, "submitted with it") if names else "see `oarlock list`"
        raise NotFoundError(f"no job or sweep has the id or name {quote(word)}; {hint}") from None
    if new.remote and owner != new.user:  # it would get that job's output
        raise InputError(f"{after.id} belongs to {owner}; a job can wait only for your own")
    return after


def _stored(host: Host, word: str, user: str) -> tuple[After, str]:
    """With its owner. A name means the submitter's own newest, if they have one."""
    store = host.store
    job = store.get(word, peek=True)
    job = job or next(iter(store.page(name=word, user=user, limit=1)), None)
    sweep = store.sweeps.find(word, job.seq if job else 0, user)
    if sweep := sweep or (None if job else store.find_sweep(word)):
        return After(id=sweep.id, name=sweep.name, is_sweep=True), sweep.user
    job = job or store.find(word, peek=True)
    return After(id=job.id, name=job.spec.name), job.user


def _refuse_cycles(
    host: Host, newcomers: Sequence[Newcomer], resolved: Sequence[Sequence[After]]
) -> None:
    edges = [
        (new.id, new.joins, after.id)
        for new, awaited in zip(newcomers, resolved, strict=True)
        for after in awaited
    ]
    # Stored jobs can close a cycle only by waiting for a sweep that now gains a point.
    edges += host.store.live_dependencies() if any(joins for _, joins, _ in edges) else []
    graph = graphlib.TopologicalSorter[str]()
    for job_id, sweep_id, dependency in edges:
        for waiting in filter(None, (job_id, sweep_id)):
            graph.add(waiting, dependency)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        known = {new.id: new for new in newcomers}
        cycle = [known[one].spec.name if one in known else one for one in reversed(error.args[1])]
        source = next((known[one].source for one in error.args[1] if one in known), "")
        message = f"{' -> '.join(cycle)} wait for each other, which is a cycle; remove one link"
        raise InputError(message, field="after", source=source) from None
