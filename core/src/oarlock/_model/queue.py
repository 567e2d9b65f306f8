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


def check_name(name: str, where: str) -> None:
    """Queue and runtime names also name files and cluster objects."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        rule = "up to 63 letters, digits, dots, - and _"
        raise InputError(f"{quote(name)} is not a valid name; use {rule}", field=where)


@dataclass(frozen=True, kw_only=True)
class QueueInfo:
    """A queue. `used`, `running` and `waiting` are derived from its jobs when it is read.

    `max_jobs` is how many jobs it may run at once; `max` has only resources.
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


def ceilings(queue: QueueInfo) -> Resources:
    """Its `max` as people write it."""
    jobs = {JOBS: 1000 * queue.max_jobs} if queue.max_jobs else {}
    return Resources.from_milli({**queue.max.milli, **jobs})


def with_ceilings(queue: QueueInfo, limits: Resources) -> QueueInfo:
    milli = dict(limits.milli)
    jobs = milli.pop(JOBS, 0) // 1000
    return replace(queue, max=Resources.from_milli(milli), max_jobs=jobs or None)


@dataclass(frozen=True, kw_only=True)
class NodeQuota:
    """`pending` is held for replicas that have not arrived, and is not `idle`.

    A node with a `problem`, such as being cordoned, takes no replicas.
    """

    name: str
    total: Resources
    idle: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    pending: Resources = field(default_factory=Resources)
    taints: tuple[str, ...] = ()
    problem: str = ""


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
