"""Writes views as the objects of a current Volcano, with older keys beside any that differ."""

from dataclasses import dataclass

from oarlock import JobView, Manifest, NodeQuota, QueueInfo, Resources, Session, TaskView
from oarlock_extender._verbs import USER_KEY

_PENDING, _RUNNING = 1, 32


def task_uid(task: TaskView) -> str:
    return f"{task.job}/{task.name}"


@dataclass(frozen=True)
class Bodies:
    gpu_resource: str

    def session(self, session: Session) -> Manifest:
        return {
            "Jobs": {job.id: self.job(job) for job in session.jobs},
            "Nodes": {node.name: self.node(node) for node in session.nodes},
            "Queues": {queue.name: self.queue(queue) for queue in session.queues},
            "NamespaceInfo": {},
            "RevocableNodes": {},
            "NodeList": None,
        }

    def task(self, task: TaskView, *, running: bool = False) -> Manifest:
        request, amounts = self._resource(task.request), self._quantities(task.request)
        metadata = _metadata(task.name, task)
        metadata["uid"] = task_uid(task)
        metadata["annotations"] |= {
            "scheduling.k8s.io/group-name": task.job,
            "volcano.sh/task-spec": task.role,
        }
        container = {"name": "main", "resources": {"requests": amounts, "limits": amounts}}
        return {
            "UID": task_uid(task),
            "Job": task.job,
            "Name": task.name,
            "Namespace": task.namespace,
            "TaskRole": task.role,
            "Resreq": request,
            "InitResreq": request,
            "NodeName": "",
            "Status": _RUNNING if running else _PENDING,
            "Priority": _int32(task.priority),
            "Preemptable": True,
            "BestEffort": not any(task.request.milli.values()),
            "Pod": {
                "metadata": metadata,
                "spec": {"containers": [container], "priority": _int32(task.priority)},
                "status": {"phase": "Running" if running else "Pending"},
            },
        }

    def node(self, node: NodeQuota) -> Manifest:
        total, amounts = self._resource(node.total), self._quantities(node.total)
        return {
            "Name": node.name,
            "Node": {
                "metadata": {"name": node.name, "labels": dict(node.labels)},
                "spec": {"taints": [_taint(taint) for taint in node.taints]},
                "status": {"capacity": amounts, "allocatable": amounts},
            },
            "State": {"Phase": 2 if node.problem else 1, "Reason": node.problem},
            "Idle": self._resource(node.idle),
            "Used": self._resource(node.total - node.idle),
            "Releasing": self._resource(Resources()),
            "Pipelined": self._resource(Resources()),
            "Allocatable": total,
            "Capacity": total,
            "Capability": total,
            "Tasks": {},
        }

    def job(self, job: JobView) -> Manifest:
        metadata = _metadata(job.name, job)
        spec = {
            "minMember": job.min_replicas,
            "minResources": self._quantities(job.request),
            "queue": job.queue,
        }
        status = {"phase": "Running" if job.admitted else "Pending"}
        return {
            "UID": job.id,
            "Name": job.name,
            "Namespace": job.namespace,
            "Queue": job.queue,
            "Priority": _int32(job.priority),
            "MinAvailable": job.min_replicas,
            "TaskMinAvailable": {},
            "Tasks": {},
            "TaskStatusIndex": {},
            "Allocated": self._resource(job.allocated),
            "TotalRequest": self._resource(job.allocated + (job.request - job.allocated)),
            "MaxRequest": self._resource(job.max_request),
            "PodGroup": {**metadata, "metadata": metadata, "spec": spec, "status": status},
        }

    def queue(self, queue: QueueInfo) -> Manifest:
        spec = {
            "weight": queue.weight,
            "capability": self._quantities(queue.max),
            "deserved": self._quantities(queue.min),
        }
        status = {
            "state": "Unknown" if queue.state == "unavailable" else queue.state.title(),
            "allocated": self._quantities(queue.used),
            "running": queue.running,
            "pending": queue.waiting,
        }
        metadata = {"name": queue.name}
        return {
            "UID": queue.name,
            "Name": queue.name,
            "Weight": queue.weight,
            "Queue": {**metadata, "metadata": metadata, "spec": spec, "status": status},
        }

    def name(self, resource: str) -> str:
        return self.gpu_resource if resource == "gpu" else resource

    def _resource(self, resources: Resources) -> Manifest:
        scalars = {self.name(name): amount for name, amount in resources.milli.items()}
        return {
            "MilliCPU": scalars.pop("cpu", 0),
            "Memory": scalars.pop("memory", 0) // 1000,
            "ScalarResources": scalars,
            "MaxTaskNum": 0,
        }

    def _quantities(self, resources: Resources) -> dict[str, str]:
        return {self.name(name): str(amount) for name, amount in resources.quantities().items()}


def _metadata(name: str, view: JobView | TaskView) -> Manifest:
    return {
        "name": name,
        "namespace": view.namespace,
        "labels": dict(view.labels),
        "annotations": {USER_KEY: view.user} if view.user else {},
    }


def _taint(text: str) -> Manifest:
    pair, _, effect = text.partition(":")
    key, _, value = pair.partition("=")
    return {"key": key, "value": value, "effect": effect}


def _int32(number: int) -> int:
    return max(-(2**31), min(2**31 - 1, number))
