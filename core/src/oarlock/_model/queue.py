"""Queues, and the nodes whose capacity they share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from oarlock._model.errors import InputError, quote
from oarlock._model.options import Integer, Options, Text
from oarlock._model.resources import Resources, format_amount

DEFAULT_QUEUE = "default"
JOBS = "jobs"
QueueState: TypeAlias = Literal["open", "closing", "closed", "unavailable"]


def check_name(name: str, where: str) -> None:
    """Queue and runtime names also name files and cluster objects."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        rule = "up to 63 letters, digits, dots, - and _"
        raise InputError(f"{quote(name)} is not a valid name; use {rule}", field=where)


class Ceilings(Resources):
    """A queue's `max`, which may also limit how many `jobs` it runs."""

    __slots__ = ()

    @classmethod
    def _validate(cls, value: object) -> "Ceilings":
        if not isinstance(value, Mapping):
            raise InputError("expected a table such as { gpu = 4, jobs = 2 }")
        milli = dict(Resources({k: amount for k, amount in value.items() if k != JOBS}).milli)
        if JOBS in value:
            if not re.fullmatch(r"[1-9][0-9]{0,8}", count := str(value[JOBS]).strip()):
                raise InputError(f"{quote(value[JOBS])} is not a whole number above 0", field=JOBS)
            milli[JOBS] = 1000 * int(count)
        return cls.from_milli(milli)

    @classmethod
    def __get_pydantic_json_schema__(cls, _schema: object, _handler: object) -> dict[str, Any]:
        schema = super().__get_pydantic_json_schema__(_schema, _handler)
        schema["properties"][JOBS] = {"type": "integer", "minimum": 1}
        return schema


class QueueSpec(Options):
    """A queue's settings."""

    runtime: Text | None = Field(default=None, description="Default: the default runtime.")
    max: Ceilings = Field(default_factory=Ceilings, description="The ceiling.")
    min: Resources = Field(default_factory=Resources, description="Guaranteed; lent while idle.")
    weight: Annotated[Integer, Field(ge=1, le=65535)] = Field(
        default=1, description="Its fair share, relative to other queues."
    )
    preemption: bool = Field(default=False, description="Whether its jobs may evict others.")

    @model_validator(mode="after")
    def _check_min(self) -> Self:
        for name, least in self.min.milli.items():
            most = self.max.milli.get(name, least)
            if least > most:
                amounts = f"{format_amount(name, least)} is above max ({format_amount(name, most)})"
                raise InputError(f"{amounts}; lower it or raise max", field=f"min.{name}")
        return self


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
