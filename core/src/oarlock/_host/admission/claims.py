"""What admission is given, and what it answers. Amounts are in thousandths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from oarlock._host.store.record import Wait
from oarlock._model.queue import QueueInfo

Amounts: TypeAlias = Mapping[str, int]


@dataclass(frozen=True, kw_only=True, slots=True)
class Claim:
    """A job that waits for resources or holds them.

    `need` is its smallest gang, which has `low` elastic replicas of `unit` each; a fixed job
    has 0. It starts with up to `start` and grows to `high`. `size` is what it holds, and None
    while it waits. `keeps` is what it will hold once its present attempt is gone, and None if
    nothing. `settled` says that its cool-down is over; `asked`, that its owner set `high` and
    that this is yet to be applied.
    """

    id: str
    queue: str
    user: str = ""
    priority: int = 0
    seq: int
    need: Amounts
    unit: Amounts = field(default_factory=dict)
    low: int = 0
    start: int = 0
    high: int = 0
    size: int | None = None
    keeps: int | None = None
    ending: bool = False
    settled: bool = False
    asked: bool = False
    wait: Wait = field(default_factory=Wait)

    @property
    def order(self) -> tuple[int, int]:
        return -self.priority, self.seq

    def demand(self, size: int | None) -> Amounts:
        if size is None:
            return {}
        extra = size - self.low
        return {name: amount + extra * self.unit.get(name, 0) for name, amount in self.need.items()}

    def fulfilment(self, size: int) -> float:
        return (size - self.low) / max(1, self.high - self.low)


@dataclass
class Plan:
    """`evicted` maps each victim to the job that it frees resources for.

    `waits` has only the jobs whose `Wait` changes. `reserved` lists the blocked jobs that
    resources are being kept for.
    """

    admitted: dict[str, int] = field(default_factory=dict)
    evicted: dict[str, str] = field(default_factory=dict)
    resized: dict[str, tuple[int, str]] = field(default_factory=dict)
    waits: dict[str, Wait] = field(default_factory=dict)
    reserved: list[str] = field(default_factory=list)


class Advisor:
    """The questions that policies answer. This one permits everything."""

    def refusal(self, claim: Claim, queue: QueueInfo, used: Amounts) -> str:
        """Why the job may not compete at all; empty if it may."""
        return ""

    def unready(self, claim: Claim) -> str:
        """Why a job that has or will get resources may not start; empty if it may."""
        return ""

    def evictable(self, claim: Claim, candidates: Sequence[Claim]) -> Sequence[Claim]:
        return candidates
