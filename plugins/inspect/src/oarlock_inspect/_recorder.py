"""Samples running jobs for their history, in the controller."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock import Job, ReplicaState, RuntimeClient
from oarlock_inspect import _history, _usage

_log = logging.getLogger(__name__)
_MAX_REPLICAS = 32
_MAX_GPUS = 64
# With more replicas than this in all jobs together, samples are rarer, and cost no more.
_REPLICAS_AT_FULL_PACE = 4
# Longer than the controller ever goes without looking at a running job.
_UNWATCHED_SECONDS = 150.0
_COUNT_SECONDS = 1.0
# The first sample comes this many times sooner. Not at once: a short job should cost nothing.
_FIRST = 3

Listener = Callable[[Sequence[ReplicaState], Sequence[Mapping[str, Any]]], None]


@dataclass
class _Attempt:
    number: int
    sampled_at: float
    seen_at: float
    replicas: int = 0
    samples: int = 0
    gap: bool = True
    sampling: bool = False


class Recorder:
    def __init__(self, every: float) -> None:
        self._every = every
        self._jobs: dict[str, _Attempt] = {}
        self._counted_at, self._interval = 0.0, every

    def sample_when_due(
        self, runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState], tell: Listener
    ) -> None:
        """Returns at once. `tell` gets the replicas that were sampled, and their rows."""
        if not (self._every and "exec" in runtime.capabilities):
            return
        now, state = runtime.context.clock(), self._jobs.get(job.id)
        if state is None or (state.number != job.attempt and not state.sampling):
            state = self._jobs[job.id] = _Attempt(job.attempt, now, now)
        state.gap |= not 0 <= now - state.seen_at < _UNWATCHED_SECONDS
        state.seen_at, state.sampled_at = now, min(state.sampled_at, now)
        running = [replica for replica in replicas if replica.status == "running"]
        chosen = _chosen(job, running)
        state.replicas = len(chosen)
        wanted = bool(chosen) and not state.sampling
        # Counted again before any sample, or many jobs that started together would all get one.
        if (
            wanted and self._is_due(state, now)
        ) or not 0 <= now - self._counted_at < _COUNT_SECONDS:
            self._set_pace(now)
        if wanted and self._is_due(state, now):
            _history.folder(job).mkdir(exist_ok=True)
            about = {"seconds": self._interval, "replicas": len(chosen), "running": len(running)}
            state.sampled_at, state.sampling = now, True
            arguments = (runtime, job, chosen, state, about, tell)
            threading.Thread(target=self._sample, args=arguments, daemon=True).start()

    def _is_due(self, state: _Attempt, now: float) -> bool:
        return now >= state.sampled_at + self._interval / (1 if state.samples else _FIRST)

    def _set_pace(self, now: float) -> None:
        self._counted_at, states = now, self._jobs.copy()
        for job, state in states.items():
            if now - state.seen_at > _UNWATCHED_SECONDS and not state.sampling:
                self._jobs.pop(job, None)
        # Jobs that ended too soon for a sample do not count, or they would starve a long one.
        watched = sum(
            state.replicas
            for state in states.values()
            if state.samples
            or state.sampling
            or state.seen_at >= state.sampled_at + self._every / _FIRST
        )
        self._interval = self._every * max(1, watched / _REPLICAS_AT_FULL_PACE)

    def _sample(
        self,
        runtime: RuntimeClient,
        job: Job,
        replicas: Sequence[ReplicaState],
        state: _Attempt,
        about: Mapping[str, float],
        tell: Listener,
    ) -> None:
        gap, state.gap, time = state.gap, False, round(state.sampled_at, 1)
        try:
            rows = _usage.sample(runtime, job, replicas)
            tell(replicas, rows)
            if gap or state.samples % _history.THIN_EVERY == 0:
                _history.thin(job)
            _history.append(job, {"time": time, "gap": gap, **about, **_history.measures(rows)})
        except Exception:
            state.gap = True
            _log.debug("%s: cannot record what it uses", job.id, exc_info=True)
        finally:
            state.samples += 1
            state.sampling = False


def _chosen(job: Job, running: Sequence[ReplicaState]) -> list[ReplicaState]:
    """The first few of each role."""
    chosen: list[ReplicaState] = []
    gpus = 0
    for replica in sorted(running, key=lambda replica: replica.index)[:_MAX_REPLICAS]:
        gpus += job.spec.roles[replica.role].resources.gpu
        if chosen and gpus > _MAX_GPUS:
            break
        chosen.append(replica)
    return chosen
