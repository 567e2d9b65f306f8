"""A ceiling on the GPUs of each user or namespace."""

from collections import defaultdict
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from oarlock import Integer, JobView, Options, Policy, Refusal, Resources, Session

_Count = Annotated[Integer, Field(ge=0)]


class CapOptions(Options):
    """Holds a job back while its owner would have too many GPUs on the runtime."""

    max: _Count = Field(description="The most GPUs that each owner may have.")
    per: Literal["user", "namespace"] = Field(
        default="user", description="Whether a job's owner is its user or its namespace."
    )
    overrides: dict[str, _Count] = Field(
        default_factory=dict, description="Other limits for particular owners, by name."
    )


class _Owner(NamedTuple):
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" if self.name else "this runtime"


class _Tally:
    """Thousandths of a GPU by job, so that a repeated question counts once."""

    def __init__(self) -> None:
        self._jobs: dict[str, int] = {}
        self._total = 0

    def without(self, job: JobView) -> int:
        return self._total - self._jobs.get(job.id, 0)

    def put(self, job: JobView, amount: int) -> None:
        self._total = self.without(job) + amount
        self._jobs[job.id] = amount


class GpuCap(Policy):
    """Admits a job against what its owner has been promised, and starts it against what is held.

    Volcano admits some groups unasked. If promises counted at the start too, two of those
    could block each other for ever.
    """

    name = "gpu-cap"
    options_model = CapOptions
    options: CapOptions

    def __init__(self, options: CapOptions | None = None) -> None:
        super().__init__(options)
        self._promised: defaultdict[_Owner, _Tally] = defaultdict(_Tally)
        self._held: defaultdict[_Owner, _Tally] = defaultdict(_Tally)
        self._enqueue_admits = False

    def on_session_open(self, session: Session) -> None:
        self._promised.clear()
        self._held.clear()
        self._enqueue_admits = session.enqueue_admits
        for job in session.jobs:
            owner, held = self._owner(job), _gpus(job.allocated)
            # A job that can never start is promised nothing.
            promised = job.admitted and (held or _largest(job) <= self._cap(owner))
            self._promised[owner].put(job, _largest(job) if promised else held)
            self._held[owner].put(job, held)

    def job_enqueueable(self, job: JobView) -> Refusal | None:
        owner = self._owner(job)
        refusal = self._check(job, _largest(job), self._promised[owner])
        if self._enqueue_admits and not refusal:
            self._promised[owner].put(job, _largest(job))
        return refusal

    def job_ready(self, job: JobView) -> Refusal | None:
        owner, needed = self._owner(job), _gpus(job.request, job.allocated)
        refusal = self._check(job, needed, self._held[owner])
        if not refusal:
            self._promised[owner].put(job, _largest(job))
            self._held[owner].put(job, needed)
        return refusal

    def _check(self, job: JobView, needed: int, tally: _Tally) -> Refusal | None:
        owner = self._owner(job)
        cap, others = self._cap(owner), tally.without(job)
        if not needed or others + needed <= cap:
            return None
        verb = "may grow to" if needed > _gpus(job.request, job.allocated) else "needs"
        amounts = f"the job {verb} gpu {needed / 1000:g}, and {owner}"
        if needed > cap:
            return Refusal(f"{amounts} may have only {cap // 1000}", final=True)
        return Refusal(f"{amounts} already has {others / 1000:g} of at most {cap // 1000}")

    def _owner(self, job: JobView) -> _Owner:
        # Pods need not name a user, and that must be no way round the cap.
        if self.options.per == "user" and job.user:
            return _Owner("user", job.user)
        return _Owner("namespace", job.namespace)

    def _cap(self, owner: _Owner) -> int:
        overrides = self.options.overrides if owner.kind == self.options.per else {}
        return overrides.get(owner.name, self.options.max) * 1000


def _gpus(*amounts: Resources) -> int:
    return max(resources.milli.get("gpu", 0) for resources in amounts)


def _largest(job: JobView) -> int:
    return _gpus(job.request, job.max_request, job.allocated)
