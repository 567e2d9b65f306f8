"""The contract for scheduling rules, and the views that they judge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock._contracts.plugin import Plugin
from oarlock._model.queue import NodeQuota, QueueInfo
from oarlock._model.resources import Resources


@dataclass(frozen=True, kw_only=True)
class JobView:
    """`request` is what its smallest gang needs; `allocated` is what it holds now.

    `max_request` is what an elastic job may grow to without another question; others have none.
    An `admitted` job has been let in, though in Volcano it may not hold anything yet.
    """

    id: str
    name: str
    queue: str
    user: str = ""
    namespace: str = ""
    priority: int = 0
    min_replicas: int = 1
    request: Resources = field(default_factory=Resources)
    max_request: Resources = field(default_factory=Resources)
    allocated: Resources = field(default_factory=Resources)
    admitted: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TaskView:
    """One replica of the job with id `job`."""

    name: str
    job: str
    role: str = ""
    user: str = ""
    namespace: str = ""
    priority: int = 0
    request: Resources = field(default_factory=Resources)
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Session:
    """The state at the start of a pass. Admission does not look at nodes, and gives none.

    With `enqueue_admits`, as in Volcano, passing `job_enqueueable` admits a job, fit or not.
    """

    jobs: Sequence[JobView] = ()
    queues: Sequence[QueueInfo] = ()
    nodes: Sequence[NodeQuota] = ()
    enqueue_admits: bool = False


class Refusal(NamedTuple):
    """A policy's refusal, with the reason that the job's owner will read.

    `final` says that evicting others would not help.
    """

    reason: str
    final: bool = False


class Policy(Plugin):
    """A scheduling rule, turned on by `[policies.NAME]`. Override only the verbs that you need.

    Verbs are called one at a time, outside transactions and with a deadline, so they may keep
    state and do I/O. One that raises or overruns holds the job back and is named in its reason.
    """

    def on_session_open(self, session: Session) -> None:
        """A scheduling pass begins. Called first, with the jobs and queues as they are."""

    def on_session_close(self) -> None:
        """The pass is over. Called last, whatever was decided."""

    def job_enqueueable(self, job: JobView) -> Refusal | None:
        """May the job compete for resources? Asked when its turn comes. None is yes."""
        return None

    def queue_overused(self, queue: QueueInfo) -> bool:
        """Should this queue get no more? `queue.used` includes this pass's admissions."""
        return False

    def job_ready(self, job: JobView) -> Refusal | None:
        """May it start? Asked last, once it fits or others are about to give way. None is yes."""
        return None

    def predicate(self, task: TaskView, node: NodeQuota) -> Refusal | None:
        """May the task run on this node? Asked by schedulers that choose nodes. None is yes."""
        return None

    def prioritize(self, task: TaskView, nodes: Sequence[NodeQuota]) -> Mapping[str, float]:
        """Scores by node name, for the nodes that passed. Higher is better; a missing one is 0."""
        return {}

    def preemptable(
        self, evictor: TaskView, evictees: Sequence[TaskView]
    ) -> Sequence[TaskView] | None:
        """Which tasks of its own queue may be evicted for `evictor`; None to abstain.

        A gang is evicted only if all of its tasks are allowed.
        """
        return None

    def reclaimable(
        self, evictor: TaskView, evictees: Sequence[TaskView]
    ) -> Sequence[TaskView] | None:
        """As `preemptable`, for tasks of other queues that are above their `min`."""
        return None
