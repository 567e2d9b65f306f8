"""Holds back the jobs whose turn has not come: by their dependencies, or their sweep's limit."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial
from operator import attrgetter

from oarlock._host import lifecycle
from oarlock._host.admission import dependencies
from oarlock._host.admission.claims import Claim
from oarlock._host.commit import commit
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord


def follow_dependencies(host: Host, blocked: Collection[JobRecord]) -> list[JobRecord]:
    """Store what has become of their dependencies. Returns the jobs that this has changed."""
    if not blocked:
        return []
    judge, now = cache(partial(dependencies.judge, host.store)), host.clock()
    with host.store.transaction(write=False):
        pairs = [(job, lifecycle.follow(job, *judge(job.after), now)) for job in blocked]
    if not (changes := [(old, new) for old, new in pairs if new is not old]):
        return []
    with host.store.transaction():
        return [commit(host, old, new) for old, new in changes]


def in_turn(host: Host, claims: Iterable[Claim], jobs: Mapping[str, JobRecord]) -> list[Claim]:
    """Those that hold resources, or may compete for them. The others then block nobody."""
    store, found = host.store, []
    launched = cache(partial(dependencies.all_launched, store))
    points: defaultdict[tuple[str, bool], list[Claim]] = defaultdict(list)
    for claim in claims:
        job = jobs[claim.id]
        if claim.size is not None:
            found.append(claim)
        elif (
            job.after and job.blocked and not (job.handed_over and launched(job.after, job.runtime))
        ):
            continue
        elif job.point:
            points[job.point.sweep, job.handed_over].append(claim)
        else:
            found.append(claim)
    for (sweep_id, handed_over), waiting in points.items():
        sweep = store.sweeps.get(sweep_id)
        limit = sweep and (sweep.max_submitted if handed_over else sweep.max_parallel)
        free = limit - store.sweeps.holding(sweep_id) if limit else len(waiting)
        found += heapq.nsmallest(free, waiting, key=attrgetter("order"))
    return sorted(found, key=attrgetter("seq"))
