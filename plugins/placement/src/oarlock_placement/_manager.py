"""The scheduler manager: one runtime's line of tasks, from request to hold to completion."""

import contextlib
import json
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from oarlock import GuardedPolicy, Job, QuotaSummary, RuntimeClient, UnavailableError
from oarlock_placement._advisor import node_quota
from oarlock_placement._cache import CandidateCache
from oarlock_placement._candidates import Candidates
from oarlock_placement._ledger import Hold, Ledger, Task
from oarlock_placement._line import Decision, Pass
from oarlock_placement._objects import resources_in
from oarlock_placement._options import PlacementOptions
from oarlock_placement._request import Request

# Policies can change their mind without an event.
_ASK_AGAIN_SECONDS = 2.0
# Jobs that were admitted together ask at nearly the same time, but in any order.
_GATHER_SECONDS = 0.05
# After a new configuration, how long a job waits for those ahead to say what they now ask for.
_CATCH_UP_SECONDS = 2.0
_FORGOTTEN_SECONDS = 300.0
_SECONDS_TO_BIND_ONE = 0.1
# A gang that was withdrawn may only have been slow, as when its volumes are being made.
_MAX_DOUBLINGS = 4
# The cluster's admission rules, which shape a request, can change without an event.
_READ_AGAIN_SECONDS = 300.0


def hold_name(task: str, replica: str) -> str:
    return f"{task}/{replica}"


class Manager:
    """`refresh` brings the cache up to date. Only the controller places; any process may look."""

    def __init__(
        self,
        runtime: RuntimeClient,
        ledger: Ledger,
        options: PlacementOptions,
        refresh: Callable[[], CandidateCache],
        policies: Sequence[GuardedPolicy] = (),
    ) -> None:
        self._runtime = runtime
        self._ledger = ledger
        self._options = options
        self._refresh = refresh
        self._clock = runtime.context.clock
        self._line = f"{runtime.context.name} {runtime.cluster_id()}"
        self._turn = threading.RLock()
        # The cluster's version and the count of holds at the last pass, and when that was.
        self._served: tuple[object, float] = (None, 0.0)
        self._changed = False
        # By waiting job: when its request was made. A new configuration gets a new manager.
        self._read_at: dict[str, float] = {}
        self._heard: set[str] = set()
        self._hearing = threading.Condition()
        self._catch_up_until = time.monotonic() + _CATCH_UP_SECONDS
        self._first_waiting: str | None = None
        self._silent: dict[str, float] = {}
        self._policies = policies

    def task(self, job: Job) -> Task | None:
        return next(iter(self._ledger.open_tasks(job.id)), None)

    def refused_nodes(self, job: Job) -> list[str]:
        withdrawn = self._ledger.withdrawn(job.id)
        return sorted({node for task in withdrawn for node in json.loads(task.refused)})

    def schedule(self, job: Job, request: Callable[[], Request]) -> Task:
        """The attempt's task, after the line has been served."""
        task = self._standing_task(job)
        if task is None:
            self._add(job, request())
            time.sleep(_GATHER_SECONDS)
        elif task.state == "success":  # its pods are about to be created, perhaps again
            self._ledger.change(task.id, expires_at=self._expiry(task))
        else:
            self._update(task, job, request)
        if task is None or task.state != "success":
            self._await_those_ahead(job.id)
            with self._turn, self._ledger.exclusive(self._line):
                self._serve()
        if task := self.task(job):
            return task
        raise UnavailableError("its placement task was killed")

    def _await_those_ahead(self, job_id: str) -> None:
        """A request from before the configuration changed may not fit, and would lose its turn."""
        left = self._catch_up_until - time.monotonic()
        if left <= 0:
            return
        line = (task.job for task in self._ledger.waiting(self._line))
        ahead = set(takewhile(lambda other: other != job_id, line))
        with self._hearing:
            self._heard.add(job_id)
            self._hearing.notify_all()
            self._hearing.wait_for(lambda: ahead <= self._heard, left)

    def _add(self, job: Job, request: Request) -> None:
        self._read_at[job.id] = now = self._clock()
        self._ledger.add(
            line=self._line,
            runtime=self._runtime.context.name,
            job=job.id,
            attempt=job.attempt,
            open=True,
            forecast=False,
            state="waiting",
            priority=job.spec.priority,
            submitted_at=job.submitted_at,
            created_at=now,
            asked_at=now,
            request=request.dumps(),
        )
        self._changed = True

    def _update(self, task: Task, job: Job, request: Callable[[], Request]) -> None:
        now, priority = self._clock(), job.spec.priority
        self._ledger.change(task.id, asked_at=now)
        recent = 0 <= now - self._read_at.get(job.id, -math.inf) < _READ_AGAIN_SECONDS
        if recent and priority == Request.loads(task.request).priority:
            return
        try:
            fresh = request()
        except UnavailableError:
            fresh = replace(Request.loads(task.request), priority=priority)
        else:
            self._read_at[job.id] = now
        if fresh.dumps() != task.request:
            # Not during a pass, nor after one that has placed what it used to be.
            with self._turn, self._ledger.exclusive(self._line):
                if (latest := self.task(job)) and latest.state != "success":
                    self._ledger.change(task.id, request=fresh.dumps(), priority=priority)
                    self._changed = True

    def _standing_task(self, job: Job) -> Task | None:
        task = self.task(job)
        if task is None:
            return None
        if task.attempt == job.attempt and task.state != "failed":
            if not (lapse := self._lapse(task)) or self._runtime.list_pods(job):
                return task
            self.fail(task, lapse)
        self.complete(job.id)
        return None

    def _lapse(self, task: Task) -> str | None:
        """Why a placed gang that has no pods can no longer count on its nodes."""
        if self.overdue(task):
            return "its hold expired before its pods were created"
        replicas = Request.loads(task.request).replicas
        if task.state == "success" and self._ledger.held(task.id) < replicas:
            return "its first pods were taken back, as the rest could not be created"
        return None

    def overdue(self, task: Task) -> bool:
        return task.state == "success" and self._clock() >= (task.expires_at or 0)

    def fail(self, task: Task, reason: str, refused: Sequence[str] = ()) -> None:
        with self._ledger.transaction():
            self._ledger.change(task.id, state="failed", reason=reason, refused=json.dumps(refused))
            self._ledger.release(task=task.id)

    def complete(self, job_id: str, why: str = "its job was stopped while it waited") -> None:
        """Release the job's holds, or kill its task if that still waits."""
        with self._ledger.transaction():
            if not (tasks := self._ledger.open_tasks(job_id)):
                return
            for task in tasks:
                if task.state in ("waiting", "running"):
                    reason = f"{why}: {task.reason}" if task.reason else why
                    now = self._clock()
                    self._ledger.change(task.id, state="killed", reason=reason, decided_at=now)
                self._ledger.change(task.id, open=False)
                self._ledger.release(task=task.id)
            self._ledger.prune(self._options.history)
        self._read_at.pop(job_id, None)
        self._changed = True
        self._first_waiting = self._ledger.first_waiting(self._line)
        self.expire()

    def expire(self) -> None:
        """The cluster has changed, so what the waiting tasks were told may no longer hold."""
        if job := self._first_waiting:
            self._runtime.notify("job", job)

    @contextlib.contextmanager
    def candidates(self) -> Iterator[tuple[CandidateCache, Candidates]]:
        """The cache, and a scratch copy of its present view with the holds added."""
        with self._turn:
            cache = self._refresh()
            candidates = cache.view("now").copy()
            for hold in self._pending(cache):
                candidates.add(candidates.fleet.index[hold.node], json.loads(hold.usage))
            yield cache, candidates

    def nodes(self) -> QuotaSummary:
        with self.candidates() as (cache, candidates):
            pending = defaultdict[str, Counter[str]](Counter)
            for hold in self._pending(cache):
                pending[hold.node].update(json.loads(hold.usage))
            nodes = [
                replace(node_quota(candidates, index), pending=resources_in(pending[name]))
                for name, index in candidates.fleet.index.items()
            ]
        usable = tuple(node for node in nodes if not node.problem)
        return QuotaSummary(usable, tuple(node for node in nodes if node.problem))

    def _pending(self, cache: CandidateCache) -> list[Hold]:
        known = cache.view("now").fleet.index
        holds = self._ledger.holds(self._line, self._clock())
        return [hold for hold in holds if hold.node in known and not cache.has_arrived(hold.name)]

    def settle(self) -> CandidateCache:
        """Drop the holds whose pods have been seen, so that none comes back when its pod ends."""
        with self._turn:
            cache = self._refresh()
            with self._ledger.transaction():
                for hold in self._ledger.holds(self._line, self._clock()):
                    if cache.has_arrived(hold.name):
                        self._ledger.release(name=hold.name)
            return cache

    def _serve(self) -> None:
        version, now = self.settle().version, self._clock()
        state = (version, len(self._ledger.holds(self._line, now)))
        recent = state == self._served[0] and 0 <= now - self._served[1] < _ASK_AGAIN_SECONDS
        if recent and not self._changed:
            return
        self._changed, self._served = False, (None, now)
        tasks = self._clean_up(self._ledger.waiting(self._line), now)
        self._first_waiting = tasks[0].job if tasks else None
        running: set[str] = set()

        def begin(task: Task) -> None:
            running.add(task.id)
            self._ledger.change(task.id, state="running")

        waiting = []
        with self.candidates() as (cache, candidates):
            for task, decision in Pass(cache, candidates, self._options, begin).serve(
                tasks, self._policies
            ):
                if decision.nodes:
                    self._hold(task, decision)
                    continue
                waiting.append(task)
                if task.id in running or (task.state, task.reason) != ("waiting", decision.reason):
                    verdicts = decision.verdicts()
                    self._ledger.change(
                        task.id, state="waiting", reason=decision.reason, verdicts=verdicts
                    )
        self._served = (state, now)
        self._first_waiting = waiting[0].job if waiting else None

    def _clean_up(self, tasks: Sequence[Task], now: float) -> list[Task]:
        """A job that was abandoned never says so; its task must not reserve capacity for ever."""
        # Seen silent twice, so that a controller that has been away gives every job time to ask.
        silent = [task for task in tasks if task.asked_at < now - _FORGOTTEN_SECONDS]
        self._silent = {task.job: self._silent.get(task.job, now) for task in silent}
        forgotten = {job for job, since in self._silent.items() if since < now - _FORGOTTEN_SECONDS}
        for job in forgotten:
            self.complete(job, "its job stopped asking")
        return [task for task in tasks if task.job not in forgotten]

    def _hold(self, task: Task, decision: Decision) -> None:
        nodes = decision.nodes or {}
        holds = [
            Hold(hold_name(task.id, f"{shape.role}-{index}"), node, json.dumps(shape.usage))
            for shape in Request.loads(task.request).shapes
            for index, node in enumerate(nodes[shape.role])
        ]
        with self._ledger.transaction():
            if self._ledger.change(
                task.id,
                state="success",
                reason="",
                nodes=json.dumps(nodes),
                verdicts=decision.verdicts(),
                decided_at=self._clock(),
                expires_at=self._expiry(task),
            ):
                self._ledger.hold(self._line, task.id, holds)
                for rival in decision.overtakes:
                    self._ledger.overtake(rival)
        self._runtime.notify("job", task.job)

    def _expiry(self, task: Task) -> float:
        replicas = Request.loads(task.request).replicas
        patience: int = 2 ** min(len(self._ledger.withdrawn(task.job)), _MAX_DOUBLINGS)
        return self._clock() + (self._options.hold + _SECONDS_TO_BIND_ONE * replicas) * patience
