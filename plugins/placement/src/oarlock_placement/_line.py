"""One pass over the waiting tasks, in order: who is placed, and what each of the rest is told."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from oarlock import GuardedPolicy, UnavailableError
from oarlock_placement._advisor import Advisor
from oarlock_placement._cache import CandidateCache
from oarlock_placement._candidates import Candidates
from oarlock_placement._engine import Advice, Placement, occupy, place
from oarlock_placement._explanation import Explanation
from oarlock_placement._ledger import Task
from oarlock_placement._options import PlacementOptions
from oarlock_placement._request import Request

STORED_NODES = 50
NEVER = (
    "no present node would change that by emptying; "
    'a cluster that adds nodes on demand wants gang_scheduler = "none"'
)


@dataclass(frozen=True)
class Decision:
    """With `nodes`, by role, the task is placed ahead of those in `overtakes`."""

    reason: str = ""
    verdicts: Callable[[], str] = lambda: "[]"
    """As JSON. Ask before the pass goes on, as it changes the candidates."""
    nodes: dict[str, list[str]] | None = None
    overtakes: Sequence[str] = ()
    lacks: frozenset[str] = field(default_factory=frozenset)


@dataclass
class _Blocked:
    task: Task
    request: Request
    lacks: frozenset[str]
    overtaken: int


def names_of(candidates: Candidates, placement: Placement) -> dict[str, list[str]]:
    nodes = candidates.fleet.nodes
    return {role: [nodes[index].name for index in chosen] for role, chosen in placement.items()}


class Pass:
    """`candidates` is the cache's present view with the holds added, and is used up."""

    def __init__(
        self,
        cache: CandidateCache,
        candidates: Candidates,
        options: PlacementOptions,
        begin: Callable[[Task], object],
    ) -> None:
        self._cache = cache
        self._candidates = candidates
        self._options = options
        self._begin = begin
        self._blocked: list[_Blocked] = []
        # Many waiting gangs are alike, and get one answer until something is placed.
        self._refused: dict[str, Decision] = {}

    def serve(
        self, tasks: Sequence[Task], policies: Sequence[GuardedPolicy]
    ) -> Iterator[tuple[Task, Decision]]:
        requests = [Request.loads(task.request) for task in tasks]
        with Advisor(policies, requests, self._options.weights.policies) as advisor:
            for task, request in zip(tasks, requests, strict=True):
                decision = self._decide(task, request, advisor)
                if decision.lacks:
                    self._blocked.append(_Blocked(task, request, decision.lacks, task.overtaken))
                yield task, decision

    def _decide(self, task: Task, request: Request, advisor: Advisor) -> Decision:
        candidates, options = self._candidates, self._options
        likeness = request.likeness
        if likeness in self._refused:
            return self._refused[likeness]
        placement = place(candidates, request, options)
        if placement is None:
            return self._refused.setdefault(likeness, self._refuse(request, {}))
        self._begin(task)
        try:
            advice = advisor.advise(candidates, request)
        except UnavailableError as error:
            return Decision(str(error))
        if advice and not (placement := place(candidates, request, options, advice)):
            return self._refuse(request, advice)
        rivals = [rival for rival in self._blocked if self._competes(rival, request, placement)]
        for rival in rivals:
            if rival.overtaken >= options.backfill:
                return Decision(f"it fits, but capacity is reserved for {rival.task.job}")
        for rival in rivals:
            rival.overtaken += 1
        verdicts = Explanation(candidates, request, advice).roles(placement, STORED_NODES)
        occupy(candidates, request, placement)
        self._refused.clear()
        return Decision(
            verdicts=lambda: json.dumps(verdicts),
            nodes=names_of(candidates, placement),
            overtakes=[rival.task.id for rival in rivals],
        )

    def _refuse(self, request: Request, advice: dict[str, Advice]) -> Decision:
        explanation = Explanation(self._candidates, request, advice)
        reasons = explanation.shortfall()
        verdicts = cache(lambda: json.dumps(explanation.roles(None, STORED_NODES)))
        decision = Decision("; ".join(reasons), verdicts)
        # Reserve only what our own gangs will free. Others' pods may stay for ever.
        if place(self._cache.view("drained"), request, self._options, advice):
            return replace(decision, lacks=frozenset(explanation.lacks()))
        if place(self._cache.view("bare"), request, self._options) is None:
            return replace(decision, reason=f"{decision.reason}; {NEVER}")
        return decision

    def _competes(self, rival: _Blocked, request: Request, placement: Placement) -> bool:
        """Whether this takes what the rival lacks, on a node that the rival could use."""
        fleet = self._candidates.fleet
        return any(
            fleet.screen(wanted).allowed[placement[shape.role]].any()
            for shape in request.shapes
            if not rival.lacks.isdisjoint(shape.usage)
            for wanted in rival.request.shapes
        )
