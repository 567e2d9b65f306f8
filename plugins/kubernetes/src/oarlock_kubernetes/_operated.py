"""The states and logs of pods that an operator has made from Oarlock's templates."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping

from oarlock import Job, LogFile, LogPage, LogRequest, Manifest, OarlockError, ReplicaState
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _states as states
from oarlock_kubernetes._api import Api, Line
from oarlock_kubernetes._followers import LogCopier
from oarlock_kubernetes._informer import Informer
from oarlock_kubernetes._logs import LogCopy
from oarlock_kubernetes._records import attempt_folder, save_notes, save_usage


class ContainerApi(Api):
    """Streams the logs of `container` where Oarlock's own pods would have `main`."""

    container = names.MAIN

    def stream(
        self, path: str, query: Mapping[str, object], silence: float, line: Line | None = None
    ) -> Iterator[bytes]:
        return super().stream(path, {**query, "container": self.container}, silence, line)


class OperatedPods:
    """The pods that an operator makes for a job. `pod_name` names the pod of a role and index."""

    def __init__(
        self,
        api: ContainerApi,
        logs: LogCopier,
        log_limit: int,
        labels: Callable[[Job], dict[str, str]],
        watching: Callable[[], tuple[Informer, threading.Event] | None],
        pod_name: Callable[[Job, str, int], str],
    ) -> None:
        self._api = api
        self._logs = logs
        self._log_limit = log_limit
        self._labels = labels
        self._watching = watching
        self._pod_name = pod_name

    def observe(self, job: Job) -> list[ReplicaState]:
        """The replicas that have a pod. Their logs are copied from now on."""
        watching, found = self._watching(), []
        pods = watching[0].objects(job.id) if watching else self._list(job)
        for role, index in job.members():
            if (pod := pods.get(self._pod_name(job, role, index))) is None:
                continue
            pod, log = self._as_ours(pod), self._log(job, role, index)
            found.append(states.replica_state(pod, role, index))
            if states.has_started(pod) and states.has_exited(pod):
                if not log.complete:
                    save_notes(log.folder, states.output_notes(pod))
                    save_usage(log.folder, states.usage(pod))
                self._logs.finish(self._api, log)
            elif states.has_started(pod):
                self._logs.follow(self._api, log, watching[1] if watching else None)
        return found

    def delete(self, job: Job, *, force: bool) -> None:
        """Delete the job's pods, without waiting for Kubernetes' garbage collector."""
        query = {"labelSelector": names.selector(self._labels(job))}
        # Never 0, which removes the object without waiting for its processes.
        body = {"gracePeriodSeconds": 1} if force else {}
        self._api.request("DELETE", self._api.path(names.POD), body, query)

    def read_log(self, job: Job, request: LogRequest) -> LogPage:
        """The page of a replica's log that `request` asks for."""
        role, _, index = request.replica.rpartition("-")
        log = self._log(job, role, int(index))
        with contextlib.suppress(OarlockError):  # what is saved is still worth reading
            if self._logs.is_stale(log, trust_follower=True):
                self._logs.refresh(self._api, log)
        return LogFile(log.folder).read(request)

    def last_output_at(self, job: Job) -> float | None:
        """When any replica last printed, in seconds since the epoch, or None if none has."""
        times = (LogFile(self._log(job, *member).folder).last_written() for member in job.members())
        return max(filter(None, times), default=None)

    def _list(self, job: Job) -> Mapping[str, Manifest]:
        pods, _ = self._api.list(names.POD, {"labelSelector": names.selector(self._labels(job))})
        return {pod["metadata"]["name"]: pod for pod in pods}

    def _log(self, job: Job, role: str, index: int) -> LogCopy:
        folder = attempt_folder(job) / f"{role}-{index}"
        return LogCopy(folder, self._pod_name(job, role, index), self._log_limit)

    def _as_ours(self, pod: Manifest) -> Manifest:
        status = pod.get("status", {})
        containers = [
            {**container, "name": names.MAIN}
            for container in status.get("containerStatuses", ())
            if container["name"] == self._api.container
        ]
        return {**pod, "status": {**status, "containerStatuses": containers}}
