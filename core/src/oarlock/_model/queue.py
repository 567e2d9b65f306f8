"""Queues, and the nodes whose capacity they share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from oarlock._model.errors import InputError, quote
from oarlock._model.resources import Resources

DEFAULT_QUEUE = "default"
JOBS = "jobs"
QueueState: TypeAlias = Literal["open", "closing", "closed", "unavailable"]
"""Whether a queue takes jobs. A `closing` queue refuses new jobs, and still has live ones."""


def check_name(name: str, where: str) -> None:
    """Queue and runtime names also name files and cluster objects."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        rule = "up to 63 letters, digits, dots, - and _"
        raise InputError(f"{quote(name)} is not a valid name; use {rule}", field=where)


@dataclass(frozen=True, kw_only=True)
class QueueInfo:
    """A queue. `used`, `running` and `waiting` are derived from its jobs when it is read.

    `max_jobs` is how many jobs it may run at once; `max` has only resources. `max_per_user` and
    `max_jobs_per_user` are the same for each user. `private` and `max_priority` bind those who
    use a server.
    """

    name: str
    runtime: str
    state: QueueState = "open"
    max: Resources = field(default_factory=Resources)
    min: Resources = field(default_factory=Resources)
    weight: int = 1
    preemption: bool = False
    source: Literal["default", "config", "command"] = "command"
    reason: str = ""
    used: Resources = field(default_factory=Resources)
    running: int = 0
    waiting: int = 0
    max_jobs: int | None = None
    max_per_user: Resources = field(default_factory=Resources)
    max_jobs_per_user: int | None = None
    max_priority: int | None = None
    private: bool = False


def ceilings(queue: QueueInfo) -> Resources:
    """Its `max` as people write it."""
    return _joined(queue.max, queue.max_jobs)


def share(queue: QueueInfo) -> Resources:
    """Its `max_per_user` as people write it."""
    return _joined(queue.max_per_user, queue.max_jobs_per_user)


def with_ceilings(queue: QueueInfo, limits: Resources) -> QueueInfo:
    resources, jobs = _split(limits)
    return replace(queue, max=resources, max_jobs=jobs)


def with_share(queue: QueueInfo, limits: Resources) -> QueueInfo:
    resources, jobs = _split(limits)
    return replace(queue, max_per_user=resources, max_jobs_per_user=jobs)


def _joined(resources: Resources, jobs: int | None) -> Resources:
    return Resources.from_milli({**resources.milli, **({JOBS: 1000 * jobs} if jobs else {})})


def _split(limits: Resources) -> tuple[Resources, int | None]:
    milli = dict(limits.milli)
    jobs = milli.pop(JOBS, 0) // 1000
    return Resources.from_milli(milli), jobs or None


@dataclass(frozen=True, kw_only=True)
class NodeQuota:
    """A node's resources. `pending` is held for replicas that have not arrived, and is not `idle`.

    A node with a `problem`, such as being cordoned, takes no replicas.
    `held_for` has the part of `pending` that is kept for each job that is about to restart, by
    its id.
    """

    name: str
    total: Resources
    idle: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    pending: Resources = field(default_factory=Resources)
    taints: tuple[str, ...] = ()
    problem: str = ""
    held_for: Mapping[str, Resources] = field(default_factory=dict)


@dataclass(frozen=True)
class QuotaSummary:
    """The `nodes` that can take replicas now; and, if known, those with a problem."""

    nodes: tuple[NodeQuota, ...]
    unusable: tuple[NodeQuota, ...] = ()

    @property
    def total(self) -> Resources:
        return sum((node.total for node in self.nodes), Resources())

    @property
    def idle(self) -> Resources:
        return sum((node.idle for node in self.nodes), Resources())
