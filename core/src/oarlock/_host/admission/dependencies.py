"""Judges what a job waits for. A sweep is judged once all of its points have ended."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from oarlock._host.store.record import After
from oarlock._host.store.store import Store
from oarlock._model.job import JobStatus
from oarlock._model.sweep import describe_counts, overall_status

_FINAL = [status for status in JobStatus if status.final]
_MAX_NAMED = 5


def judge(store: Store, after: Sequence[After]) -> tuple[tuple[After, ...], str]:
    """The dependencies, with each that is now met marked so; and why they never all will be."""
    if all(dependency.met for dependency in after):
        return tuple(after), ""
    judged, failure = [], ""
    for dependency in after:
        # Until the others are met too, a sweep may get a rerun that is worth waiting for.
        if dependency.met and not (dependency.is_sweep and _changed(store, dependency)):
            judged.append(dependency)
            continue
        ending = _ending(store, dependency)
        met = ending == "succeeded" or (bool(ending) and dependency.any_verdict)
        if ending and not (met or failure):
            failure = f"its dependency {_named(dependency)} {ending}"
        as_of = store.sweeps.last_seq(dependency.id) if met and dependency.is_sweep else 0
        judged.append(replace(dependency, met=met, as_of=as_of))
    return tuple(judged), failure


def _changed(store: Store, sweep: After) -> bool:
    return store.sweeps.last_seq(sweep.id) > sweep.as_of


def _ending(store: Store, dependency: After) -> str:
    """How it ended; empty while it is live."""
    if not dependency.is_sweep:
        status = store.status(dependency.id)
        words = {None: "was deleted", "terminated": "was terminated"}
        return words.get(status) or (str(status) if status in _FINAL else "")
    if (sweep := store.sweeps.get(dependency.id)) is None:
        return "was deleted"
    if store.sweeps.is_live(sweep.id):
        return ""
    counts = Counter(store.sweeps.counts(sweep.id)) + Counter(sweep.deleted)
    if overall_status(counts) != JobStatus.SUCCEEDED:
        return f"did not succeed: {describe_counts(counts)}"
    missing = sum(sweep.deleted.values())
    return f"is not whole: {missing:,} of its points were deleted" if missing else "succeeded"


def all_launched(store: Store, after: Sequence[After], runtime: str) -> bool:
    """Whether that runtime has been given every job that is still awaited."""
    for dependency in after:
        if dependency.met:
            continue
        if dependency.is_sweep:
            launched = store.sweeps.all_launched(dependency.id, runtime)
        else:
            job = store.get(dependency.id, peek=True)
            launched = bool(job and job.runtime == runtime and job.open and job.launched)
        if not launched:
            return False
    return True


def waiting_for(after: Sequence[After]) -> str:
    """Empty if all are met."""
    unmet = [dependency for dependency in after if not dependency.met]
    named = [f"{_named(one)} to {'end' if one.any_verdict else 'succeed'}" for one in unmet]
    more = f", and {len(named) - _MAX_NAMED} more" if len(named) > _MAX_NAMED else ""
    return f"waiting for {', and '.join(named[:_MAX_NAMED])}{more}" if named else ""


def _named(dependency: After) -> str:
    return f"{'the sweep ' * dependency.is_sweep}{dependency.name} ({dependency.id})"
