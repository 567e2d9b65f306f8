"""The keys that are read from Volcano's requests, v1.7 to v1.15. The rest are skipped unparsed.

Go writes an empty map, list or pointer as null. Embedded PodGroups and Queues first had flat
metadata and capitalised keys, and by v1.14 have the usual Kubernetes form.
"""

from typing import TypeAlias

from msgspec import UNSET, Raw, Struct, UnsetType

Strings: TypeAlias = dict[str, str] | None
Quantities: TypeAlias = dict[str, str | float] | None


class Resource(Struct):
    MilliCPU: float = 0
    Memory: float = 0
    ScalarResources: dict[str, float] | None = None


class Metadata(Struct):
    labels: Strings = None
    annotations: Strings = None


class PodObject(Struct):
    metadata: Metadata | None = None


class Task(Struct):
    UID: str = ""
    Job: str = ""
    Name: str = ""
    Namespace: str = ""
    TaskRole: str | UnsetType = UNSET
    Priority: int = 0
    Status: int = 0
    Resreq: Resource | None = None
    InitResreq: Resource | None = None
    Pod: PodObject | None = None


class Taint(Struct):
    key: str = ""
    value: str = ""
    effect: str = ""


class NodeSpec(Struct):
    unschedulable: bool = False
    taints: list[Taint] | None = None


class NodeObject(Struct):
    metadata: Metadata | None = None
    spec: NodeSpec | None = None


class NodeState(Struct):
    Phase: int = 1
    Reason: str = ""


class Node(Struct):
    Name: str = ""
    Node: NodeObject | None = None
    State: NodeState | None = None
    Allocatable: Resource | None = None
    Idle: Resource | None = None
    Pipelined: Resource | None = None
    Capacity: Resource | UnsetType | None = UNSET


class GroupSpec(Struct):
    minResources: Quantities = None
    MinResources: Quantities = None


class GroupStatus(Struct):
    phase: str = ""
    Phase: str = ""


class Group(Metadata):
    metadata: Metadata | None = None
    spec: GroupSpec | None = None
    Spec: GroupSpec | None = None
    status: GroupStatus | None = None
    Status: GroupStatus | None = None


class Job(Struct):
    UID: str = ""
    Name: str = ""
    Namespace: str = ""
    Queue: str = ""
    Priority: int = 0
    MinAvailable: int = 1
    Tasks: dict[str, Task | None] | None = None
    Allocated: Resource | None = None
    MaxRequest: Resource | None = None  # only from Oarlock's client
    PodGroup: Group | None = None


class Guarantee(Struct):
    resource: Quantities = None


class QueueSpec(Struct):
    capability: Quantities = None
    Capability: Quantities = None
    deserved: Quantities = None
    Deserved: Quantities = None
    guarantee: Guarantee | None = None


class QueueStatus(Struct):
    state: str = ""
    State: str = ""
    allocated: Quantities = None
    Allocated: Quantities = None
    running: int = 0
    Running: int = 0
    pending: int = 0
    Pending: int = 0


class QueueObject(Struct):
    spec: QueueSpec | None = None
    Spec: QueueSpec | None = None
    status: QueueStatus | None = None
    Status: QueueStatus | None = None


class Queue(Struct):
    Name: str = ""
    Weight: int = 1
    Queue: QueueObject | None = None


class EmptyMessage(Struct):
    pass


class SessionRequest(Struct):
    Jobs: dict[str, Job | None] | None = None
    Nodes: dict[str, Node | None] | None = None
    Queues: dict[str, Queue | None] | None = None


class JobRequest(Struct):
    job: Job


class QueueRequest(Struct):
    queue: Queue


class PredicateRequest(Struct):
    task: Task
    node: Node


class PrioritizeRequest(Struct):
    task: Task
    nodes: list[Node | None] | None


class EvictionRequest(Struct):
    evictor: Task
    evictees: list[Raw] | None


class Subject(Struct):
    """Tells apart the requests that v1.7.0 posts to one URL."""

    job: EmptyMessage | None = None
    queue: EmptyMessage | None = None
