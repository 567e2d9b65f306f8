"""Notices, in the controller, that a running job is silent or leaves its GPUs idle."""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from oarlock import Job, ReplicaState, RuntimeClient
from oarlock_inspect import _usage
from oarlock_inspect._recorder import Recorder

_log = logging.getLogger(__name__)
# A silence is unusual once it is this many times the longest before it.
_UNUSUAL = 3
_SAMPLES = 5
_MAX_SAMPLED_REPLICAS = 32
_FORGOTTEN_SECONDS = 3600


@dataclass
class _Attempt:
    """`idle_since` has a time for each GPU, by replica and index, that was idle when last seen."""

    printed_at: float
    sampled_at: float
    seen_at: float = 0.0
    silent_for: float = 0.0
    longest_silence: float = 0.0
    sampling: bool = False
    idle_since: dict[tuple[str, int], float] = field(default_factory=dict)
    idle: str = ""


class Remarks:
    def __init__(self, min_silence: float, idle_after: float, recorder: Recorder) -> None:
        self._recorder = recorder
        self._min_silence, self._idle_after = min_silence, idle_after
        self._attempts: dict[tuple[str, int], _Attempt] = {}
        self._tidied_at = 0.0

    def about(self, runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState]) -> str:
        now = runtime.context.clock()
        self._tidy(now)
        started = max((replica.started_at or 0 for replica in replicas), default=0) or now
        state = self._attempts.setdefault((job.id, job.attempt), _Attempt(started, now))
        state.seen_at = now
        self._sample_when_due(runtime, job, replicas, state)
        reuse = partial(self._reuse, runtime, job, replicas, state)
        self._recorder.sample_when_due(runtime, job, replicas, reuse)
        return "; ".join(filter(None, [self._silence(runtime, job, state), state.idle]))

    def _tidy(self, now: float) -> None:
        if now > self._tidied_at + _FORGOTTEN_SECONDS:
            old, self._tidied_at = self._tidied_at, now
            self._attempts = {k: v for k, v in [*self._attempts.items()] if v.seen_at >= old}

    def _silence(self, runtime: RuntimeClient, job: Job, state: _Attempt) -> str:
        if job.stdin or "exec" not in runtime.capabilities:
            return ""
        printed_at = runtime.last_output_at(job) or 0
        if printed_at > state.printed_at:
            # Only as far as it was seen: it may have printed all the time since the last look.
            state.longest_silence = max(state.longest_silence, state.silent_for)
            state.printed_at = printed_at
        state.silent_for = state.seen_at - state.printed_at
        limit = max(self._min_silence, _UNUSUAL * state.longest_silence)
        if state.silent_for < limit:
            return ""
        return f"silent for over {_roughly(limit)}; `oarlock stack {job.id}` shows where it is"

    def _sample_when_due(
        self, runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState], state: _Attempt
    ) -> None:
        due = state.seen_at >= state.sampled_at + self._idle_after / _SAMPLES
        if not (due and self._idle_after and "exec" in runtime.capabilities) or state.sampling:
            return
        state.sampled_at = state.seen_at
        if holders := _holders(job, replicas):
            state.sampling = True
            arguments = (runtime, job, holders, state)
            threading.Thread(target=self._sample, args=arguments, daemon=True).start()

    def _sample(
        self, runtime: RuntimeClient, job: Job, replicas: Sequence[ReplicaState], state: _Attempt
    ) -> None:
        try:
            rows = _usage.sample(runtime, job, replicas, only_gpus=True)
            self._judge(runtime, job, rows, state)
        except Exception:
            _log.debug("%s: cannot sample its GPUs", job.id, exc_info=True)
        finally:
            state.sampling = False

    def _reuse(
        self,
        runtime: RuntimeClient,
        job: Job,
        replicas: Sequence[ReplicaState],
        state: _Attempt,
        sampled: Sequence[ReplicaState],
        rows: Sequence[Mapping[str, Any]],
    ) -> None:
        """A sample for the history that has every GPU saves one of our own."""
        holders = {replica.name for replica in _holders(job, replicas)}
        if self._idle_after and holders and holders <= {replica.name for replica in sampled}:
            state.sampled_at = runtime.context.clock()
            self._judge(runtime, job, rows, state)

    def _judge(
        self, runtime: RuntimeClient, job: Job, rows: Sequence[Mapping[str, Any]], state: _Attempt
    ) -> None:
        gpus = {
            (f"{row['role']}-{row['index']}", gpu["index"]): gpu["utilization"]
            for row in rows
            for gpu in row["gpus"]
        }
        now, before = runtime.context.clock(), state.idle_since
        state.idle_since = {key: before.get(key, now) for key in gpus if gpus[key] == 0}
        idle = sum(now - since >= self._idle_after for since in state.idle_since.values())
        held = sum(job.spec.roles[role].resources.gpu * n for role, n in job.sizes.items())
        which = "its GPU" if held == 1 else f"{idle} of its {held} GPUs"
        have = "has" if idle == 1 else "have"
        remark = f"{which} {have} been idle for over {_roughly(self._idle_after)}"
        state.idle = remark if idle else ""


def _holders(job: Job, replicas: Sequence[ReplicaState]) -> list[ReplicaState]:
    roles = job.spec.roles
    found = [r for r in replicas if r.status == "running" and roles[r.role].resources.gpu]
    return found[:_MAX_SAMPLED_REPLICAS]


def _roughly(seconds: float) -> str:
    unit, name = (3600, "h") if seconds >= 7200 else (60, "m") if seconds >= 120 else (1, "s")
    return f"{int(seconds // unit)}{name}"
