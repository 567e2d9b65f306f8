"""A runtime's jobs that wait or hold resources, and which of them have their turn.

A job is held back by its dependencies, or by its sweep's limit. A pass costs no more for the
points that wait.
"""

import bisect
import heapq
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

from oarlock._host import lifecycle
from oarlock._host.admission import dependencies
from oarlock._host.admission.claims import Claim
from oarlock._host.commit import commit
from oarlock._host.host import Host
from oarlock._host.store.record import After, JobRecord

# With more jobs than this, only those with events are read again, and all of them once a minute.
_MANY_JOBS = 1000
_READ_ALL_SECONDS = 60.0
# A sweep's points are alike, so the rest can wait for a later pass.
_MAX_COMPETING = 256


class _Line(NamedTuple):
    """What waiting jobs have in common if they are held back together."""

    sweep: str | None
    handed_over: bool
    queue: str
    after: tuple[After, ...]


class Turns:
    """`jobs` has those to which `claim_of` gives a claim, as of the last `refresh`."""

    def __init__(
        self, host: Host, runtime: str, claim_of: Callable[[JobRecord], Claim | None]
    ) -> None:
        self._host, self._runtime, self._claim_of = host, runtime, claim_of
        self.jobs: dict[str, JobRecord] = {}
        self._claims: dict[str, Claim] = {}
        self._holders: dict[str, Claim] = {}
        self._lines = defaultdict[_Line, list[tuple[tuple[int, int], str]]](list)
        self._blocked = defaultdict[tuple[After, ...], set[str]](set)
        self._versions: dict[str, int] = {}
        self._committed: set[str] = set()
        self._last_event, self._read_all_at = 0, 0.0

    @property
    def has_dependents(self) -> bool:
        return bool(self._blocked)

    @property
    def all_hold(self) -> bool:
        return not (self._lines or self._blocked)

    def refresh(self) -> None:
        """Parse only the records that have changed. Call it in a transaction."""
        store, known = self._host.store, self._versions
        last_event = store.events.last_id()
        if len(known) <= _MANY_JOBS or time.monotonic() >= self._read_all_at:
            versions = dict(store.active_versions(self._runtime))
            doubtful = versions.keys() | known.keys()
            self._read_all_at = time.monotonic() + _READ_ALL_SECONDS
        else:
            doubtful = {
                *store.events.jobs_since(self._last_event),
                *self._holders,
                *self._committed,
            }
            versions = dict(store.active_versions(self._runtime, doubtful))
        changed = {
            i: i in versions and store.get(i) for i in doubtful if versions.get(i) != known.get(i)
        }
        for job_id, job in changed.items():
            self._forget(job_id)
            if job:
                self._remember(job)
        self._last_event, self._committed = last_event, set()

    def distrust(self) -> None:
        """A decision was stale, so the next `refresh` looks at every job."""
        self._read_all_at = 0.0

    def commit(self, new: JobRecord) -> JobRecord:
        self._committed.add(new.id)
        return commit(self._host, self.jobs[new.id], new)

    def follow_dependencies(self) -> list[JobRecord]:
        """Store what has become of them. Returns the jobs that this has changed."""
        store, now, changes = self._host.store, self._host.clock(), []
        for after, ids in self._blocked.items():
            with store.transaction(write=False):
                judged, failure = dependencies.judge(store, after)
            for job in map(self.jobs.__getitem__, ids) if failure or judged != after else ():
                if (new := lifecycle.follow(job, judged, failure, now)) is not job:
                    changes.append(new)
        if not changes:
            return []
        with store.transaction():
            return [self.commit(new) for new in changes]

    def claims(self) -> list[Claim]:
        """Those that hold resources, or may compete for them. The others then block nobody."""
        store, found = self._host.store, sorted(self._holders.values(), key=attrgetter("seq"))
        launched = cache(partial(dependencies.all_launched, store, runtime=self._runtime))
        most = None if self._host.config.policies else _MAX_COMPETING  # they may tell points apart
        heads = defaultdict[tuple[str | None, bool], list[list[tuple[tuple[int, int], str]]]](list)
        # A runtime cannot keep to the limit of a sweep that it holds only a part of.
        ours = {line.sweep for line in self._lines if not line.handed_over}
        holders = map(self.jobs.__getitem__, self._holders)
        ours |= {job.point.sweep for job in holders if job.point and not job.handed_over}
        for line, waiting in self._lines.items():
            met = all(after.met for after in line.after)
            if met or (line.handed_over and launched(line.after)):
                key = line.sweep, line.sweep not in ours
                heads[key].append(waiting[: most if line.sweep else None])
        for (sweep_id, handed_over), lines in heads.items():
            sweep = store.sweeps.get(sweep_id) if sweep_id else None
            limit = sweep and ((not handed_over and sweep.max_parallel) or sweep.max_submitted)
            free = max(0, limit - store.sweeps.holding(sweep.id)) if sweep and limit else None
            found += (self._claims[i] for _, i in itertools.islice(heapq.merge(*lines), free))
        return found

    def _remember(self, job: JobRecord) -> None:
        self._versions[job.id] = job.version
        if not (claim := self._claim_of(job)):
            return
        self.jobs[job.id], self._claims[job.id] = job, claim
        if claim.size is None:
            bisect.insort(self._lines[_line_of(job)], (claim.order, job.id))
        else:
            self._holders[job.id] = claim
        if job.blocked and not job.needs_newer:
            self._blocked[job.after].add(job.id)

    def _forget(self, job_id: str) -> None:
        self._versions.pop(job_id, None)
        if not (job := self.jobs.pop(job_id, None)):
            return
        claim = self._claims.pop(job_id)
        if not self._holders.pop(job_id, None):
            waiting = self._lines[_line_of(job)]
            del waiting[bisect.bisect_left(waiting, (claim.order, job_id))]
            if not waiting:
                del self._lines[_line_of(job)]
        self._blocked[job.after].discard(job_id)
        if not self._blocked[job.after]:
            del self._blocked[job.after]


def _line_of(job: JobRecord) -> _Line:
    return _Line(job.point.sweep if job.point else None, job.handed_over, job.queue, job.after)
