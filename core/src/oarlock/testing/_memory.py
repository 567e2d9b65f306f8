"""A runtime that starts nothing: the test decides what each replica does, and when."""

import builtins
import copy
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from oarlock._contracts.plugin import ListenerType
from oarlock._contracts.runtime import Manifest, RuntimeClient
from oarlock._files.logs import page_of
from oarlock._files.objects import merge_patch
from oarlock._model.attempt import Job
from oarlock._model.errors import NotFoundError, UnavailableError
from oarlock._model.job import FrameworkVersion, ReplicaState
from oarlock._model.log import LogPage, LogRequest
from oarlock._model.options import Options
from oarlock._model.pod import Address, Pod
from oarlock._model.queue import NodeQuota, QuotaSummary
from oarlock._model.resources import Resources


class Clock:
    """Call it for the time. It moves only when told to."""

    def __init__(self, now: float = 1_700_000_000.0) -> None:
        self.now = now

    def __call__(self) -> float:
        return self.now


@dataclass
class MemoryPod:
    """A replica that was started: what it was given, and how it is doing.

    In `spec` the secret is filled in, and the folder of its files is `/files`.
    """

    job: Job
    spec: Pod
    state: ReplicaState
    log: bytearray = field(default_factory=bytearray)
    printed_at: float | None = None
    kill_at: float | None = None


class MemoryCluster:
    """The state behind the runtime type `memory`. It outlasts any host, as a cluster does.

    Set `unreachable` to make every call raise `UnavailableError`, `ignores_term` to make
    replicas use their whole grace period, and `drops_events` to silence the listeners.
    `requests` has the pods of each call of `create_pods`. `runtime` is the client's class.
    """

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.unreachable = False
        self.ignores_term = False
        self.drops_events = False
        self.objects: dict[tuple[FrameworkVersion, str], Manifest] = {}
        self.requests: builtins.list[Sequence[Pod]] = []
        self._pods: dict[tuple[str, int], dict[str, MemoryPod]] = {}
        self._addresses: dict[tuple[str, int], Mapping[str, Address]] = {}
        self._allocated = 0
        self._faults: dict[str, builtins.list[BaseException]] = {}
        self._listening: builtins.list[tuple[RuntimeClient, threading.Event]] = []
        self.runtime: type[RuntimeClient] = type("Memory", (_Memory,), {"_cluster": self})

    def pods(self, job_id: str | None = None, *, live: bool = True) -> builtins.list[MemoryPod]:
        """The live replicas, or with `live=False` all that were ever started."""
        return [
            pod
            for (owner, _), pods in self._pods.items()
            for pod in pods.values()
            if job_id in (None, owner) and (pod.state.live or not live)
        ]

    def print(self, job_id: str, replica: str, text: str) -> None:
        """Add text to a replica's log."""
        for pod in self._named(job_id, replica):
            pod.log += text.encode()
            pod.printed_at = self.clock()

    def exit(self, job_id: str, replica: str | None = None, code: int = 0) -> None:
        """End one replica, or all of the job's."""
        for pod in self._named(job_id, replica):
            status = "terminated" if pod.kill_at else "failed" if code else "succeeded"
            self._end(pod, status=status, exit_code=code)

    def evict(self, job_id: str, replica: str) -> None:
        """End a replica as if the cluster had evicted it."""
        for pod in self._named(job_id, replica):
            self._end(pod, status="failed", disrupted=True, reason="was evicted")

    def fail(self, method: str, error: BaseException | None = None, times: int = 1) -> None:
        """Make the next calls of a `RuntimeClient` method raise, before they have any effect."""
        error = error or UnavailableError(f"an injected fault in {method}")
        self._faults.setdefault(method, []).extend([error] * times)

    def _named(self, job_id: str, replica: str | None) -> builtins.list[MemoryPod]:
        pods = [pod for pod in self.pods(job_id) if replica in (None, pod.spec.name)]
        if not pods:
            raise NotFoundError(f"{job_id} has no live replica {replica or ''}".rstrip())
        return pods

    def _end(self, pod: MemoryPod, **changes: Any) -> None:
        pod.state = replace(pod.state, live=False, finished_at=self.clock(), **changes)
        self._notify(pod.job.id)

    def _notify(self, job_id: str) -> None:
        for runtime, stop in self._listening:
            if not (self.drops_events or stop.is_set()):
                runtime.notify("task", job_id)

    def _enter(self, method: str) -> "MemoryCluster":
        if self.unreachable:
            raise UnavailableError("the memory cluster is unreachable")
        if self._faults.get(method):
            raise self._faults[method].pop(0)
        return self


class _MemoryOptions(Options):
    capacity: Resources | None = None


class _Memory(RuntimeClient):
    name = "memory"
    capabilities = ("files", "secret", "grace_period")
    options_model = _MemoryOptions
    options: _MemoryOptions
    _cluster: ClassVar[MemoryCluster]

    def capacity(self) -> Resources | None:
        return self.options.capacity

    def list_node_quota(self) -> QuotaSummary:
        pods = self._cluster._enter("list_node_quota").pods()
        total = self.options.capacity or Resources(cpu=64, memory="256Gi", gpu=8)
        idle = total - sum((pod.spec.resources for pod in pods), Resources())
        return QuotaSummary((NodeQuota(name="node-0", total=total, idle=idle),))

    def get(self, kind: FrameworkVersion, name: str) -> Manifest | None:
        return copy.deepcopy(self._cluster._enter("get").objects.get((kind, name)))

    def list(
        self, kind: FrameworkVersion, labels: Mapping[str, str] | None = None
    ) -> builtins.list[Manifest]:
        return [
            copy.deepcopy(manifest)
            for key, manifest in self._cluster._enter("list").objects.items()
            if key[0] == kind
            and (labels or {}).items() <= manifest["metadata"].get("labels", {}).items()
        ]

    def create(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        name = manifest["metadata"]["name"]
        return self._put(kind, self._cluster._enter("create").objects.get((kind, name), manifest))

    def update(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        self._existing("update", kind, manifest["metadata"]["name"])
        return self._put(kind, manifest)

    def patch(self, kind: FrameworkVersion, name: str, changes: Manifest) -> Manifest:
        return self._put(kind, merge_patch(self._existing("patch", kind, name), changes))

    def delete(self, kind: FrameworkVersion, name: str) -> None:
        self._cluster._enter("delete").objects.pop((kind, name), None)

    def _existing(self, method: str, kind: FrameworkVersion, name: str) -> Manifest:
        if (kind, name) not in self._cluster._enter(method).objects:
            raise NotFoundError(f"no {kind.framework} is named {name!r}")
        return self._cluster.objects[kind, name]

    def _put(self, kind: FrameworkVersion, manifest: Manifest) -> Manifest:
        self._cluster.objects[kind, manifest["metadata"]["name"]] = copy.deepcopy(manifest)
        return copy.deepcopy(manifest)

    def start_listener(self, listener_type: ListenerType, stop: threading.Event) -> None:
        if listener_type == "task":
            self._cluster._listening.append((self, stop))

    def output_dir(self, job: Job) -> str:
        return f"/outputs/{job.id}"

    def allot(
        self, job: Job, ports: Mapping[str, Sequence[str]], *, dry_run: bool = False
    ) -> Mapping[str, Address]:
        cluster = self._cluster if dry_run else self._cluster._enter("allot")
        if not dry_run and _key(job) in cluster._addresses:
            return cluster._addresses[_key(job)]
        addresses = {}
        # No host or port is ever repeated, so a plugin that assumes one is found out.
        for role, index in job.members():
            numbers = {}
            for port in ports[role]:
                cluster._allocated += 1
                numbers[port] = 41000 + cluster._allocated % 20000
            addresses[f"{role}-{index}"] = Address(f"host{cluster._allocated}.test", numbers)
        if not dry_run:
            cluster._addresses[_key(job)] = addresses
        return addresses

    def create_pods(self, job: Job, pods: Sequence[Pod]) -> None:
        cluster = self._cluster._enter("create_pods")
        cluster.requests.append(pods)
        started = cluster._pods.setdefault(_key(job), {})
        for pod in pods:
            state = ReplicaState(
                role=pod.role,
                index=pod.index,
                status="running",
                live=True,
                started_at=cluster.clock(),
            )
            started.setdefault(pod.name, MemoryPod(job, self._filled(job, pod), state))
        cluster._notify(job.id)

    def _filled(self, job: Job, pod: Pod) -> Pod:
        values = {job.placeholder("files"): "/files"} if pod.files else {}
        if pod.mentions(secret := job.placeholder("secret")):
            values[secret] = self.attempt_secret(job)
        return pod.fill(values) if values else pod

    def _started(self, method: str, job: Job) -> Mapping[str, MemoryPod]:
        return self._cluster._enter(method)._pods.get(_key(job), {})

    def list_pods(self, job: Job) -> Sequence[ReplicaState]:
        return [pod.state for pod in self._started("list_pods", job).values()]

    def update_pods(self, job: Job) -> None:
        for pod in self._started("update_pods", job).values():
            pod.job = job

    def stop_pods(self, job: Job, *, force: bool = False) -> None:
        cluster = self._cluster
        for pod in self._started("stop_pods", job).values():
            if pod.state.live:
                own = pod.spec.grace_period
                grace_period = job.spec.grace_period if own is None else own
                pod.kill_at = pod.kill_at or cluster.clock() + grace_period
                if force or cluster.clock() >= pod.kill_at:
                    cluster._end(pod, status="terminated", exit_code=137, signal="SIGKILL")
                elif not cluster.ignores_term:
                    cluster._end(pod, status="terminated", exit_code=143, signal="SIGTERM")

    def release(self, job: Job) -> None:
        self._cluster._enter("release")._addresses.pop(_key(job), None)

    def read_log(self, job: Job, request: LogRequest) -> LogPage:
        pod = self._started("read_log", job).get(request.replica)
        return page_of(bytes(pod.log) if pod else b"", request)

    def last_output_at(self, job: Job) -> float | None:
        times = (pod.printed_at for pod in self._started("last_output_at", job).values())
        return max(filter(None, times), default=None)


def _key(job: Job) -> tuple[str, int]:
    return job.id, job.attempt
