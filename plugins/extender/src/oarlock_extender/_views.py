"""Turns Volcano's objects into the views that policies judge."""

import contextlib
from dataclasses import dataclass

from oarlock import (
    InputError,
    JobView,
    NodeQuota,
    QueueInfo,
    QueueState,
    Resources,
    Session,
    TaskView,
)
from oarlock_extender import _wire as wire
from oarlock_extender._verbs import GPU_RESOURCE, USER_KEY

_NOTHING = Resources()
_NO_METADATA = wire.Metadata()
_ENDED = (128, 256)  # a task's Succeeded and Failed
_ADMITTED = ("Inqueue", "Running", "Unknown")
_STATES: dict[str, QueueState] = {
    "": "open",
    "Open": "open",
    "Closing": "closing",
    "Closed": "closed",
}
# Volcano's job controller repeats each amount under the names of a ResourceQuota.
_QUOTA_PREFIXES = ("requests.", "limits.", "count/")


@dataclass(frozen=True)
class Views:
    """`user_key` is the label or annotation that names a pod's or a group's user."""

    gpu_resource: str = GPU_RESOURCE
    user_key: str = USER_KEY

    def session(self, request: wire.SessionRequest, *, enqueue_admits: bool) -> Session:
        return Session(
            jobs=[self.job(job) for job in (request.Jobs or {}).values() if job],
            queues=[self.queue(queue) for queue in (request.Queues or {}).values() if queue],
            nodes=[self.node(node) for node in (request.Nodes or {}).values() if node],
            enqueue_admits=enqueue_admits,
        )

    def task(self, task: wire.Task) -> TaskView:
        pod = _metadata(task)
        return TaskView(
            name=task.Name,
            job=task.Job,
            role=task.TaskRole or (pod.annotations or {}).get("volcano.sh/task-spec", ""),
            user=self._user(pod),
            namespace=task.Namespace,
            priority=task.Priority,
            request=self._request(task),
            labels=pod.labels or {},
        )

    def node(self, node: wire.Node) -> NodeQuota:
        manifest = node.Node or wire.NodeObject()
        spec = manifest.spec or wire.NodeSpec()
        problem = "cordoned" if spec.unschedulable else ""
        if node.State and node.State.Phase != 1:
            problem = node.State.Reason or "not ready"
        idle, pending = self._amounts(node.Idle), self._amounts(node.Pipelined)
        return NodeQuota(
            name=node.Name,
            total=self._amounts(node.Allocatable),
            idle=idle - pending if pending else idle,
            pending=pending,
            labels=(manifest.metadata or _NO_METADATA).labels or {},
            taints=tuple(map(_taint, spec.taints or ())),
            problem=problem,
        )

    def job(self, job: wire.Job) -> JobView:
        group = job.PodGroup or wire.Group()
        spec = group.spec or group.Spec or wire.GroupSpec()
        status = group.status or group.Status or wire.GroupStatus()
        tasks = [task for task in (job.Tasks or {}).values() if task]
        # Go's maps have no order, and the same job must give the same view.
        pod = _metadata(min(tasks, key=lambda task: task.Name)) if tasks else _NO_METADATA
        own = group.metadata or group
        over = bool(tasks) and all(task.Status in _ENDED for task in tasks)
        return JobView(
            id=job.UID,
            name=job.Name,
            queue=job.Queue,
            user=self._user(own) or self._user(pod),
            namespace=job.Namespace,
            priority=job.Priority,
            min_replicas=job.MinAvailable,
            request=self._quantities(spec.minResources or spec.MinResources)
            or self._smallest_gang(tasks, job.MinAvailable),
            max_request=self._amounts(job.MaxRequest),
            allocated=self._amounts(job.Allocated),
            admitted=(status.phase or status.Phase) in _ADMITTED and not over,
            labels=(pod.labels or {}) | (own.labels or {}),
        )

    def queue(self, queue: wire.Queue) -> QueueInfo:
        manifest = queue.Queue or wire.QueueObject()
        spec = manifest.spec or manifest.Spec or wire.QueueSpec()
        status = manifest.status or manifest.Status or wire.QueueStatus()
        guaranteed = spec.guarantee.resource if spec.guarantee else None
        return QueueInfo(
            name=queue.Name,
            runtime="volcano",
            state=_STATES.get(status.state or status.State, "unavailable"),
            max=self._quantities(spec.capability or spec.Capability),
            min=self._quantities(spec.deserved or spec.Deserved or guaranteed),
            weight=queue.Weight,
            used=self._quantities(status.allocated or status.Allocated),
            running=status.running or status.Running,
            waiting=status.pending or status.Pending,
        )

    def _user(self, metadata: wire.Metadata) -> str:
        annotated = (metadata.annotations or {}).get(self.user_key)
        return annotated or (metadata.labels or {}).get(self.user_key, "")

    def _request(self, task: wire.Task) -> Resources:
        return self._amounts(task.InitResreq or task.Resreq)

    def _smallest_gang(self, tasks: list[wire.Task], size: int) -> Resources:
        requests = sorted(
            map(self._request, tasks),
            key=lambda request: [request.milli.get(name, 0) for name in ("gpu", "cpu", "memory")],
        )
        return sum(requests[: max(1, size)], _NOTHING)

    def _amounts(self, resource: wire.Resource | None) -> Resources:
        """Scalars are in thousandths already; `pods` is not, and no job asks for it."""
        if resource is None:
            return _NOTHING
        milli = {}
        if resource.MilliCPU > 0:
            milli["cpu"] = round(resource.MilliCPU)
        if resource.Memory > 0:
            milli["memory"] = round(resource.Memory) * 1000
        for name, amount in (resource.ScalarResources or {}).items():
            if amount > 0 and name != "pods":
                milli["gpu" if name == self.gpu_resource else name] = round(amount)
        return Resources.from_milli(milli)

    def _quantities(self, table: wire.Quantities) -> Resources:
        milli = {}
        for name, quantity in (table or {}).items():
            if name == "pods" or name.startswith(_QUOTA_PREFIXES):
                continue
            # One user's odd PodGroup must not cost everybody the session.
            with contextlib.suppress(InputError):
                amount = Resources(cpu=quantity).milli["cpu"]  # cpu may be any quantity
                milli["gpu" if name == self.gpu_resource else name] = amount
        return Resources.from_milli(milli)


def _metadata(task: wire.Task) -> wire.Metadata:
    return (task.Pod.metadata if task.Pod else None) or _NO_METADATA


def _taint(taint: wire.Taint) -> str:
    return f"{taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}"
