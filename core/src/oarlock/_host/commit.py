"""Stores a change to a job, together with its events."""

import logging
from collections.abc import Sequence

from oarlock._host import accounting
from oarlock._host.host import Host
from oarlock._host.store.record import AttemptRecord, JobRecord, replace
from oarlock._model.job import ReplicaState

_log = logging.getLogger(__name__)


def commit(
    host: Host, old: JobRecord, new: JobRecord, gone: Sequence[ReplicaState] = ()
) -> JobRecord:
    """Store a decision with its event. Raises `StaleError` if the job has changed meanwhile.

    If it closes an attempt, `gone` has that attempt's replicas as they were last seen.
    """
    if new == old:
        return old
    now = host.clock()
    if new.status.final and not old.status.final and new.expires_at is None:
        ttl = host.config.ttl
        new = replace(new, expires_at=None if ttl is None else now + ttl)
    with host.store.transaction():
        new = host.store.save(new)
        if old.open and (not new.open or new.attempt != old.attempt):
            replicas = new.replicas if new.attempt == old.attempt else old.replicas
            attempt = AttemptRecord(
                number=old.attempt, sizes=old.sizes, reason=old.reason, replicas=replicas
            )
            host.store.add_attempt(old.id, attempt)
        accounting.record(host.store, old, new, gone, now)
        if new.status != old.status or (new.reason and new.reason != old.reason):
            _log.debug("%s, attempt %d: %s %s", new.id, new.attempt, new.status, new.reason)
            host.store.events.add_for(new, now, new.status, new.reason, host.actor)
        for warning in new.warnings:
            if warning not in old.warnings:
                host.store.events.add_for(new, now, "warning", warning, host.actor)
        if new.problem and not old.problem:
            host.store.events.add_for(new, now, "problem", new.problem, host.actor)
    return new
