"""What a job asks of the engine. It is stored with its task, so any pass can serve it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache

from oarlock import InputError, Job, Manifest, Pod
from oarlock_placement import _constraints
from oarlock_placement._objects import CLAIMS, ONE, Node, Taint, Usage, usage_of
from oarlock_placement._options import Strategy

_PROBE = Node("probe", {}, {}, (Taint("probe", "", "NoSchedule"),))


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A role. Unless it is `pinned`, kube-scheduler picks its nodes; ours only show it fits."""

    role: str
    count: int
    usage: Usage
    constraints: Manifest = field(default_factory=dict)
    pinned: bool = True

    @cached_property
    def key(self) -> str:
        return json.dumps(self.constraints, sort_keys=True)


@dataclass(frozen=True, kw_only=True)
class Request:
    """`avoid` are nodes that would not take an earlier attempt; they are a last resort."""

    shapes: tuple[Shape, ...]
    strategy: Strategy = "pack"
    avoid: tuple[str, ...] = ()
    job: str = ""
    name: str = ""
    queue: str = ""
    user: str = ""
    namespace: str = ""
    priority: int = 0
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def replicas(self) -> int:
        return sum(shape.count for shape in self.shapes)

    @cached_property
    def likeness(self) -> str:
        """Requests with the same one fit in the same places."""
        return json.dumps([self.strategy, [(s.role, s.count, s.usage, s.key) for s in self.shapes]])

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @lru_cache(maxsize=4096)
    def loads(text: str) -> "Request":
        keys = json.loads(text)
        shapes = tuple(Shape(**shape) for shape in keys["shapes"])
        return Request(**keys | {"shapes": shapes, "avoid": tuple(keys["avoid"])})


def request_for(
    job: Job,
    samples: Sequence[Pod],
    render: Callable[[Job, Pod], Manifest],
    gpu_resource: str,
    strategy: Strategy,
    avoid: Sequence[str] = (),
) -> Request:
    """`samples` has a pod of each role, and `render` gives its Kubernetes spec."""
    shapes = []
    for pod in {pod.role: pod for pod in samples}.values():
        try:
            shape = _shape(job, pod, render(job, pod), gpu_resource, refused=bool(avoid))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            message = f"placement cannot read its pod's spec: {type(error).__name__}: {error}"
            raise InputError(message, field=f"roles.{pod.role}") from None
        claim = {CLAIMS: ONE} if strategy == "exclusive" else {}
        shapes.append(replace(shape, usage={**shape.usage, **claim}))
    return Request(
        shapes=tuple(shapes),
        strategy=strategy,
        avoid=tuple(avoid),
        job=job.id,
        name=job.spec.name,
        queue=job.spec.queue or "default",
        user=job.user,
        priority=job.spec.priority,
        labels=dict(job.spec.labels),
    )


def _shape(job: Job, pod: Pod, spec: Manifest, gpu_resource: str, *, refused: bool) -> Shape:
    constraints = _constraints.constraints_of(spec)
    # A malformed rule fails its own job now, and not a later pass over everyone's.
    _constraints.refusals(constraints, _PROBE)
    _constraints.preference(constraints, _PROBE)
    # A volume's zone is the likeliest reason for a refusal, and only kube-scheduler knows it.
    free = _constraints.depends_on_pods(spec) or (refused and _constraints.has_claims(spec))
    return Shape(
        role=pod.role,
        count=job.sizes[pod.role],
        usage=usage_of(spec, gpu_resource),
        constraints=constraints,
        pinned=not free,
    )
